"""One loop for each kind of env. A driver decides when to step; the rollout writer stores what happens."""
