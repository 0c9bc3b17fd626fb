"""Floating-point steps that several definitions share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.core.casting import saturating_cast
from jaxops.elementwise.integers import limits

# Adding this to a small float32 rounds it to nearest even, and leaves that integer in the low bits.
_ROUNDER = 1.5 * 2**23
# NVIDIA's assembler converts a float whose low bits are stored as they are, so an integer step must follow.
_DETOUR = 2


def exact_quotient(a: jax.Array, b: Any) -> jax.Array:
    """`a / b`, correctly rounded.

    XLA turns division by a constant into multiplication by its reciprocal, which moves ties.
    """
    return a / opaque(b, like=a)


def opaque(value: Any, like: jax.Array) -> jax.Array:
    """`value`, behind a condition on `like` that XLA cannot see through. LLVM can, so it costs nothing."""
    always = jax.lax.bitcast_convert_type(like, np.dtype(f"i{like.dtype.itemsize}")) | 1 != 0
    return jnp.where(always, value, np.asarray(np.nan, like.dtype))


def dequantized(values: jax.Array, scale: Any, zero_point: Any, dtype: np.dtype) -> jax.Array:
    real = values.astype(dtype)
    return (real if _is_zero(zero_point) else real - zero_point) * scale


def quantized(real: jax.Array, scale: Any, zero_point: Any, dtype: np.dtype) -> jax.Array:
    steps = real if isinstance(scale, float) and scale == 1 else exact_quotient(real, scale)
    if not _is_zero(zero_point):
        steps += zero_point
    if steps.dtype != np.float32:
        return saturating_cast(steps, dtype)
    # The same result as saturating_cast, in fewer instructions than XLA's conversion takes.
    # The quotient has one use, or XLA would write it to memory rather than fuse it.
    least, most = limits(dtype)
    shifted = jax.lax.clamp(np.float32(least), steps, np.float32(most)) + (_ROUNDER + _DETOUR)
    shifted = jnp.where(shifted == shifted, shifted, _ROUNDER + _DETOUR)
    return (jax.lax.bitcast_convert_type(shifted, np.int32) - _DETOUR).astype(dtype)


def unfused(product: jax.Array) -> jax.Array:
    """`product`, kept out of a fused multiply-add, which would make ties depend on the processor."""
    lowest = np.finfo(product.dtype).min
    return jnp.where(product < lowest, lowest, product)


def _is_zero(value: Any) -> bool:
    return isinstance(value, float) and value == 0
