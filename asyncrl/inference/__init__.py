"""The inference server process."""
