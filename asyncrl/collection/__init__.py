"""Turning env steps into batches: the workers, their slots, and where the policy runs."""
