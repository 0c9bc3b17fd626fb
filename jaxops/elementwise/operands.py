"""The kinds of operand that elementwise ops take, and the table that gives the type of their result."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.core import arguments
from jaxops.core.casting import is_float
from jaxops.elementwise.integers import narrowest_dtype
from jaxops.quantization.params import QParams
from jaxops.quantization.tensor import QTensor
from layouts import Blocked

_NAMES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905
_DTYPES = frozenset(map(jnp.dtype, _NAMES))
_MAX_INTEGER = 2**64


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PythonInt:
    """A Python int in the narrowest type that holds it. If 32 bits do not, `long` has the exact value."""

    array: Any
    long: int | None = field(default=None, metadata={"static": True})
    shape = ()


def as_operand(name: str, value: Any) -> Any:
    """An array, a Python float, a `PythonInt`, a `Blocked` or a `QTensor`."""
    if type(value) is float or isinstance(value, jax.Array | Blocked | QTensor):
        return value
    if not isinstance(value, int) or isinstance(value, bool):
        return arguments.as_array(name, value)
    if (dtype := narrowest_dtype(value, value)) is not None:
        return PythonInt(np.asarray(value, dtype))
    if abs(value) > _MAX_INTEGER:
        raise ValueError(
            f"{name} is an integer of {value.bit_length()} bits; pass a float for one past 2**64"
        )
    return PythonInt(np.asarray(float(value), jax.dtypes.canonicalize_dtype(float)), value)


def checked_dtype(name: str, dtype: np.dtype) -> np.dtype:
    if dtype not in _DTYPES:
        raise TypeError(f"{name} has the unsupported dtype {dtype}; use one of {', '.join(_NAMES)}")
    return dtype


class OperandType(NamedTuple):
    """A weak type is that of a Python scalar, which adapts to the other operand."""

    dtype: np.dtype
    is_weak: bool = False
    is_quantized: bool = False

    def __str__(self) -> str:
        if self.is_weak:
            return f"a Python {'float' if is_float(self.dtype) else 'int'}"
        return f"{'quantized ' if self.is_quantized else ''}{self.dtype}"


def type_of(name: str, operand: Any) -> OperandType:
    if isinstance(operand, QTensor | QParams):
        return OperandType(operand.dtype, is_quantized=True)
    if isinstance(operand, PythonInt | float):
        python_type = float if isinstance(operand, float) else int
        return OperandType(jax.dtypes.canonicalize_dtype(python_type), is_weak=True)
    return OperandType(checked_dtype(name, operand.dtype), getattr(operand, "weak_type", False))


def promote(a: OperandType, b: OperandType) -> OperandType:
    """The table behind `result_type`."""
    if a.is_quantized or b.is_quantized:
        quantized, other = (a, b) if a.is_quantized else (b, a)
        if other == quantized or other.is_weak or (other.dtype.itemsize == 1 and not other.is_quantized):
            return quantized
        if is_float(other.dtype):
            return other
        raise TypeError(
            f"a is {a} and b is {b}, which have no common type; {quantized} goes with itself, a float, "
            "plain uint8 or int8, or a Python scalar. Dequantize an operand first"
        )
    weak_or_dtype = [(float if is_float(x.dtype) else int) if x.is_weak else x.dtype for x in (a, b)]
    with jax.numpy_dtype_promotion("standard"):
        return OperandType(jnp.result_type(*weak_or_dtype))


def inherited_params(*operands: Any, among: list[QTensor]) -> QParams:
    """The parameters that the operands `among` share, with the axis that their channels broadcast to."""
    first, last = among[0], among[-1]
    if first.params.from_end(first.ndim) != last.params.from_end(last.ndim):
        raise ValueError(
            f"out is needed, as a has {first.params} and b has {last.params}, "
            "which are not known to be equal; pass the result's QParams as out"
        )
    axis, added = first.params.axis, max(len(getattr(x, "shape", ())) for x in operands) - first.ndim
    return first.params if axis is None or axis < 0 else first.params.with_axis(axis + added)


def result_type(a: Any, b: Any) -> np.dtype:
    """The dtype of `add(a, b)` and its like. Order does not matter.

    Each argument is an operand, a dtype, or a `QParams` that stands for a quantized type.
    A quantized result gives the dtype of its values.
    """

    def described(name: str, value: Any) -> OperandType:
        if value is int or value is float:
            value = value()
        if isinstance(value, str | type | np.dtype):
            return OperandType(checked_dtype(name, arguments.as_dtype(name, value)))
        is_type = isinstance(value, QParams | jax.ShapeDtypeStruct)
        return type_of(name, value if is_type else as_operand(name, value))

    return promote(described("a", a), described("b", b)).dtype
