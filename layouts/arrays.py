"""Turns what users pass as data into an array."""

from typing import Any

import jax
import numpy as np

from layouts.jax_compat import Tracer


def as_array(name: str, value: Any) -> jax.Array | np.ndarray:
    """`value` as an array whose dtype JAX would keep. Host data stays on the host."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list | tuple) and any(isinstance(v, Tracer) for v in jax.tree.leaves(value)):
        return jax.numpy.asarray(value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is ragged; pass an array, or nested lists of equal lengths") from error
    if array.dtype != bool and not jax.numpy.issubdtype(array.dtype, np.number):
        raise TypeError(
            f"{name} must be an array of numbers, got {type(value).__name__} with dtype {array.dtype}"
        )
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    converted = array.astype(dtype, copy=False)
    if dtype.kind in "iu" and dtype.itemsize < array.itemsize and not np.array_equal(converted, array):
        raise ValueError(
            f"{name} has {array.dtype} values that do not fit in {dtype}; "
            "enable jax_enable_x64 or convert it to a float dtype"
        )
    return converted
