"""Generators of machine code. JAX runs them when it lowers an equation."""
