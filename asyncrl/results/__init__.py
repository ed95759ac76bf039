"""Reading what runs have written, live or ended, and comparing them. Nothing here writes to a run's directory."""
