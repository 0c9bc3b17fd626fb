"""Arithmetic, comparisons and activations on plain, blocked and quantized data."""
