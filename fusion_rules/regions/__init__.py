"""Runs connected regions of a network on generated kernels, each in one memory layout."""
