"""Resize kernels for NVIDIA GPUs, generated as PTX and launched through the driver alone."""
