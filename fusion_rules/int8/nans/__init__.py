"""Keeps the NaNs that 8-bit tensors cannot hold."""
