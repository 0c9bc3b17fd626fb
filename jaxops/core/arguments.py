"""Checks that turn what users pass into clean values, or into an error that gives the remedy."""

import enum
import math
import numbers
import operator
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from layouts.arrays import as_array as as_array
from layouts.jax_compat import Tracer

# A length is an int, or a symbolic dimension under jax.export.
Length = Any
Shape = tuple[Length, ...]


class TracedArgument(TypeError):
    """A static argument was given a traced value."""


def as_dtype(name: str, value: Any) -> np.dtype:
    """A dtype that JAX can produce under the current settings."""
    is_name = isinstance(value, str) and len(value) > 2  # In NumPy's codes, "B" is not "b".
    try:
        if value is None:  # which NumPy reads as float64
            raise TypeError
        dtype = jax.numpy.dtype(value.lower() if is_name else value)
    except (TypeError, SyntaxError):
        raise TypeError(f"{name}={value!r} is not a dtype; pass one such as 'float32' or 'uint8'") from None
    available = jax.dtypes.canonicalize_dtype(dtype)
    if available != dtype and value is not float and value is not int:
        raise ValueError(f"{name}={dtype} needs jax_enable_x64; enable it, or use {available}")
    return available


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    """The entry of `choices` that `value` names: in any letter case, as an enum member, or as bytes."""
    if type(value) is str and value in choices:
        return value
    if isinstance(value, enum.Enum):
        value = value.value if isinstance(value.value, str) else value.name
    elif isinstance(value, bytes):
        value = value.decode(errors="replace")
    for candidate in choices:
        if isinstance(value, str) and value.lower() == candidate.lower():
            return candidate
    raise ValueError(f"{name}={value!r} is unknown; use one of {', '.join(map(repr, choices))}")


def named(name: str, value: Any, names: Mapping[str, str], constants: Mapping[int, str] = {}) -> str:
    """What `value` stands for, as a `choice` among the keys of `names` or as a library's numeric constant."""
    if type(value) is not str:
        require_static(name, value)
        if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) in constants:
            return constants[int(value)]
    return names[choice(name, value, names)]


def flag(name: str, value: Any) -> bool:
    require_static(name, value)
    if isinstance(value, list | tuple) or np.ndim(value) != 0 or value not in (False, True):
        raise TypeError(f"{name}={value!r} must be True or False")
    return bool(value)


def require_static(name: str, value: Any) -> None:
    if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value)):
        raise TracedArgument(
            f"{name} is traced, but it must be static; pass Python or NumPy numbers, "
            "or list the argument in jit's static_argnames"
        )


def entries(name: str, value: Any) -> tuple[Any, ...]:
    """The entries of a static sequence. One number counts as a sequence of one."""
    require_static(name, value)
    if isinstance(value, list | tuple | range):
        return tuple(value)
    return tuple(np.atleast_1d(value).tolist())


def integers(name: str, value: Any) -> tuple[Length, ...]:
    """Static integers, of which any may be a symbolic dimension."""

    def integer(entry: Any) -> Length:
        if jax.export.is_symbolic_dim(entry):
            return entry
        if isinstance(entry, bool):
            raise TypeError
        return operator.index(entry)

    listed = entries(name, value)
    try:
        return tuple(map(integer, listed))
    except TypeError:
        raise TypeError(f"{name}={value!r} must hold integers; convert each entry with int()") from None


def lengths(name: str, value: Any) -> tuple[Length, ...]:
    result = integers(name, value)
    if any(isinstance(length, int) and length < 0 for length in result):
        raise ValueError(f"{name}={value!r} has a negative length; each must be 0 or more")
    return result


def reals(name: str, value: Any, *, finite: bool = True) -> tuple[float, ...]:
    listed = entries(name, value)
    try:
        if any(isinstance(entry, str | bytes | bool) for entry in listed):
            raise TypeError
        result = tuple(map(float, listed))
    except TypeError:
        raise TypeError(f"{name}={value!r} must be a number or a flat sequence of numbers") from None
    except OverflowError:
        raise ValueError(f"{name} is too large for a float; pass a smaller number") from None
    if finite and not all(map(math.isfinite, result)):
        raise ValueError(f"{name}={value!r} must be finite")
    return result


def real(name: str, value: Any, *, finite: bool = True) -> float:
    return counted(name, reals(name, value, finite=finite), 1, "one number")[0]


def counted(name: str, values: tuple[Any, ...], count: int, expected: str) -> tuple[Any, ...]:
    if len(values) != count:
        raise ValueError(f"{name}={values} has {len(values)} entries; give {expected}")
    return values


def scale_factors(name: str, value: Any) -> tuple[float, ...]:
    result = reals(name, value, finite=False)
    if not all(0 < factor < math.inf for factor in result):
        raise ValueError(f"{name}={value!r} is invalid; each factor must be positive and finite")
    return result


def distinct_axes(name: str, value: Any, rank: int) -> tuple[int, ...]:
    """Axis numbers in the order given, with negative ones counted from the end."""
    if isinstance(value, str):
        raise TypeError(f"{name}={value!r} must be axis numbers, such as (2, 3) for NCHW or (1, 2) for NHWC")
    axes = integers(name, value)
    if not all(-rank <= axis < rank for axis in axes):
        raise ValueError(
            f"{name}={value!r} is out of range for an array of rank {rank}; use {-rank} to {rank - 1}"
        )
    axes = tuple(axis % rank for axis in axes)
    if len(set(axes)) < len(axes):
        raise ValueError(f"{name}={value!r} repeats an axis; name each axis once")
    return axes
