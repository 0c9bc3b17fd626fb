"""The switch between generated kernels and the plain JAX definitions."""

import os
from contextlib import AbstractContextManager

from jaxops.core.arguments import choice
from layouts.backends import setting

_BACKENDS = ("auto", "xla")
choice("JAXOPS_BACKEND", os.getenv("JAXOPS_BACKEND") or "auto", _BACKENDS)


def backend(name: str) -> AbstractContextManager[None]:
    """Chooses how ops that are traced inside the `with` block run.

    The environment variable `JAXOPS_BACKEND` sets the default. The choice is part of jit's cache key.

    Args:
      name: "auto" uses a generated kernel wherever one applies, and "xla" only the plain JAX definitions.
    """
    return setting(choice("backend", name, _BACKENDS))
