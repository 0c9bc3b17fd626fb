"""Measures a function on batches, and chooses the layers that run in 8 bits."""
