"""Inside a worker: carrying out the requests for its envs, in one way for each kind of env."""
