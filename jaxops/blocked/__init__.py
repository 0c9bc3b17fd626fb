"""Runs reorders and elementwise ops as generated CPU kernels, where XLA is slow: above all on blocks."""
