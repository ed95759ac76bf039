"""Env workers on a Ray cluster. The supervisor's `pool` talks, through its child `link`, to a `host` on each node."""
