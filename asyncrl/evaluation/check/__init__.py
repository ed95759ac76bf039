"""`asyncrl check`: trying an env with random actions."""
