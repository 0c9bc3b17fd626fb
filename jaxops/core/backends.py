"""The switch between generated kernels and the plain JAX definitions."""

import os
from contextlib import AbstractContextManager

import jax

from jaxops.core.arguments import choice

_BACKENDS = ("auto", "xla")
_setting = jax.make_user_context(choice("JAXOPS_BACKEND", os.getenv("JAXOPS_BACKEND") or "auto", _BACKENDS))


def backend(name: str) -> AbstractContextManager[None]:
    """Chooses how ops that are traced inside the `with` block run.

    The environment variable `JAXOPS_BACKEND` sets the default. The choice is part of jit's cache key.

    Args:
      name: "auto" uses a generated kernel wherever one applies, and "xla" only the plain JAX definitions.
    """
    return _setting(choice("backend", name, _BACKENDS))


def current_backend() -> str:
    return _setting.value
