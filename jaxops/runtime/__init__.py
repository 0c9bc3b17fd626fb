"""Chooses between an op's kernel and its definition, and lets XLA call the kernel."""
