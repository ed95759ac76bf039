"""Env workers on Ray. The supervisor's `pool` talks, through its child `ray_driver`, to each `node`."""
