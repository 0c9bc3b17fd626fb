"""Benchmarks. Run them all with `python -m benchmarks`, or some with `python -m benchmarks resize`."""
