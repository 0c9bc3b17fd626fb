"""Floating-point steps that several definitions share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.casting import saturating_cast


def exact_quotient(a: jax.Array, b: Any) -> jax.Array:
    """`a / b`, correctly rounded.

    XLA turns division by a constant into multiplication by its reciprocal, which moves ties.
    A divisor that depends on `a` is no constant.
    """
    return a / jnp.where(a == a, b, np.asarray(np.nan, a.dtype))


def dequantized(values: jax.Array, scale: Any, zero_point: Any, dtype: np.dtype) -> jax.Array:
    real = values.astype(dtype)
    return (real if _is_zero(zero_point) else real - zero_point) * scale


def quantized(real: jax.Array, scale: Any, zero_point: Any, dtype: np.dtype) -> jax.Array:
    steps = exact_quotient(real, scale)
    return saturating_cast(steps if _is_zero(zero_point) else steps + zero_point, dtype)


def _is_zero(value: Any) -> bool:
    return isinstance(value, float) and value == 0
