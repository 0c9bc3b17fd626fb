"""Resize: tap tables, the plain JAX definition, and the primitive that carries them."""
