"""One env worker. `handle` is the supervisor's side, and `service` runs in the worker's process."""
