"""Runs reorders, and elementwise ops on blocked data, as generated CPU kernels."""
