"""Benchmarks. Run each from the repository root, as `python -m benchmarks.NAME`, on an otherwise idle machine."""
