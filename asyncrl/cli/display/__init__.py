"""Showing a run on stderr."""
