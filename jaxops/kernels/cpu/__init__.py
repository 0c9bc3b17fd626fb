"""Kernels for x86 and Arm, and the code that lets XLA call them."""
