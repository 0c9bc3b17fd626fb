"""Whether equations that are traced now may get generated kernels. `jaxops.backend` changes it."""

import os

import jax

# As a user context, it is part of jit's cache key.
setting = jax.make_user_context((os.getenv("JAXOPS_BACKEND") or "auto").lower())


def current_backend() -> str:
    return setting.value
