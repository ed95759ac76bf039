"""Playing whole episodes with a checkpoint, and keeping the best one."""
