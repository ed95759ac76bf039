"""Networks and distributions. They know spaces and settings, and nothing of processes."""
