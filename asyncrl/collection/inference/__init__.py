"""The inference server: one policy that acts for many workers."""
