"""Convolutions, matmuls and pools on any layout, each as one equation with its post-ops."""
