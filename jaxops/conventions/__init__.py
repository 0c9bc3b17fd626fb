"""One resize per library, with that library's arguments, axis order and results."""

from jaxops.conventions.jax_image import jax_resize

__all__ = ["jax_resize"]
