"""Turns what users pass as data into an array."""

import os
from typing import Any

import jax
import numpy as np

from layouts.jax_compat import Tracer

# By name, since the modules of both classes import this one.
_REMEDIES = {"Blocked": "pass layouts.unpack of it", "QTensor": "pass its values, or jaxops.dequantize of it"}


def as_array(name: str, value: Any, *, allows_palette: bool = False) -> jax.Array | np.ndarray:
    """`value` as an array whose dtype JAX would keep. Host data stays on the host."""
    if isinstance(value, jax.Array):
        return value
    if hasattr(value, "__jax_array__"):
        return as_array(name, value.__jax_array__())
    if isinstance(value, list | tuple) and any(isinstance(v, Tracer) for v in jax.tree.leaves(value)):
        return jax.numpy.asarray(value)
    if not allows_palette and pillow_modes(value) & {"P", "PA"}:
        raise TypeError(
            f"{name} is a palette image, whose samples are not colours; pass image.convert('RGB'), "
            "or np.asarray(image) if the indices are meant, as in a label map"
        )
    array = _read(name, value)
    if 0 in array.strides and array.size > 1:  # A broadcast view may be far larger than memory.
        distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        if distinct.size < array.size:
            return np.broadcast_to(as_array(name, distinct), array.shape)
    if array.dtype == bool:
        return np.asarray(array.view(np.uint8) != 0)  # Pillow stores True as 255, and XLA needs 1.
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    converted = array.astype(dtype, copy=False)
    if dtype.kind in "iu" and dtype.itemsize < array.itemsize and not np.array_equal(converted, array):
        raise ValueError(
            f"{name} has {array.dtype} values that do not fit in {dtype}; "
            "enable jax_enable_x64 or convert it to a float dtype"
        )
    return converted


def is_foreign_array(value: Any) -> bool:
    """Whether `value` is an array that JAX takes only after `as_array`, such as a torch tensor."""
    if isinstance(value, np.ndarray):
        return not value.dtype.isnative
    is_array = hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__")
    return is_array and not isinstance(value, jax.Array | np.generic)


def pillow_modes(value: Any) -> set[str]:
    """The mode of a Pillow image, or those of a list of them. Other data has none."""
    images = value if isinstance(value, list | tuple) else [value]
    return {image.mode for image in images if hasattr(image, "getbands")}


def _read(name: str, value: Any) -> np.ndarray:
    if value is None or isinstance(value, str | os.PathLike):
        remedy = "" if value is None else "; if that is a file, read it first"
        raise TypeError(f"{name} must be an array of numbers, got {value!r}{remedy}")
    if np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries, whose hidden values would count; pass {name}.filled(0)")
    try:
        array = np.asarray(value)
    except ValueError as error:
        if not isinstance(value, list | tuple):
            raise
        raise ValueError(
            f"{name} is ragged; pass an array, or a list whose entries all have one shape. "
            "Images that differ in size or channels need a call each"
        ) from error
    except jax.errors.TracerArrayConversionError:
        raise
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"{name} is a {type(value).__name__} that NumPy cannot read ({error}); convert it first, "
            "as tensor.detach().cpu().float() does in torch"
        ) from error
    if array.dtype != bool and not jax.numpy.issubdtype(array.dtype, np.number):
        kind = type(value).__name__
        remedy = _REMEDIES.get(kind, "pass one array of floats, integers or booleans")
        got = f"dtype {array.dtype}" if isinstance(value, np.ndarray) else kind
        raise TypeError(f"{name} must be an array of numbers, got {got}; {remedy}")
    return array
