"""Runs kernels on NVIDIA GPUs."""
