"""What the resize kernels of all platforms share."""
