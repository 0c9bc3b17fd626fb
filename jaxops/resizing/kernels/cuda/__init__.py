"""The resize kernel for NVIDIA GPUs."""
