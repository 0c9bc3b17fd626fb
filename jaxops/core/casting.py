"""The one conversion rule of jaxops: round to nearest even, then saturate."""

import jax
import jax.numpy as jnp
import numpy as np


def is_float(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_integer(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.integer))


def saturating_cast(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """`x` as `dtype`. An integer result is the nearest representable value, and 0 for NaN."""
    if is_integer(dtype) and is_float(x.dtype):
        # XLA's conversion from floats saturates, but it truncates.
        x = jax.lax.round(x, jax.lax.RoundingMethod.TO_NEAREST_EVEN)
    elif is_integer(dtype) and is_integer(x.dtype):
        source, target = jnp.iinfo(x.dtype), jnp.iinfo(dtype)
        if target.min > source.min:
            x = jax.lax.max(x, np.asarray(target.min, x.dtype))
        if target.max < source.max:
            x = jax.lax.min(x, np.asarray(target.max, x.dtype))
    return jax.lax.convert_element_type(x, dtype)
