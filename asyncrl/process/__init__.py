"""Supervised child processes: spawning, calls, deadlines and clean-up. Knows nothing of learning."""
