"""Benchmarks of egowatch, and of peer libraries: `python -m benchmarks [NAME...]`."""
