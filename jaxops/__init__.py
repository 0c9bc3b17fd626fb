"""Fast, exact ops for JAX."""

from jaxops.backends import backend
from jaxops.resizing.resize import resize

__all__ = ["backend", "resize"]
