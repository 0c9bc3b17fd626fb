"""Runs kernels on XLA's threads."""
