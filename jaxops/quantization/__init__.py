"""Quantized tensors, their parameters, and conversions to and from real values."""
