"""Arithmetic whose result type, overflow and rounding are defined, after Arm Compute Library."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops.core import arguments
from jaxops.core.casting import is_float, is_integer
from jaxops.elementwise import integers
from jaxops.elementwise.apply import apply
from jaxops.elementwise.integers import Integer, Wide, where
from jaxops.elementwise.op import Function
from jaxops.elementwise.operands import OperandType, PythonInt, inherited_params, promote, type_of
from jaxops.elementwise.reals import exact_quotient
from jaxops.elementwise.scaled_product import scaled_product, simplest_fraction
from jaxops.quantization.params import QParams
from jaxops.quantization.tensor import QTensor

_FORMULAS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": exact_quotient,
    "minimum": lambda a, b: where(a < b, a, b) if isinstance(a, int | Wide) else jnp.minimum(a, b),
    "maximum": lambda a, b: where(a > b, a, b) if isinstance(a, int | Wide) else jnp.maximum(a, b),
    "squared_difference": lambda a, b: (a - b) * (a - b),
    "power": operator.pow,
    "prelu": lambda a, b: where(a > 0, a, a * b),
}
_ROUNDINGS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "nearest_even": jnp.round,
    "nearest_away": jax.lax.round,
    "trunc": jnp.trunc,
    "floor": jnp.floor,
}


@dataclass(frozen=True, repr=False)
class Arithmetic(Function):
    name: str
    overflow: str = "saturate"
    scale: Fraction | int = 1
    rounding: str | None = None
    operand_names = ("a", "b")

    def __repr__(self) -> str:
        options = [
            self.overflow == "wrap" and "wrap",
            self.scale != 1 and f"scale={self.scale}",
            self.rounding != "nearest_even" and self.rounding,
        ]
        return " ".join([self.name, *(option for option in options if option)])

    def result(self, *operands: Any, dtype: np.dtype | None, out: QParams | None) -> np.dtype | QParams:
        a, b = map(type_of, "ab", operands)
        if self.name in ("divide", "power"):
            self._require_one_dtype(a, b, operands, dtype, out)
        common = promote(a, b)
        dtype = common.dtype if dtype is None else dtype
        if out is None and common.is_quantized and dtype == common.dtype:
            out = inherited_params(*operands, among=[x for x in operands if isinstance(x, QTensor)])
        if out is None and dtype == np.bool_:
            raise TypeError(
                f"{self.name} cannot give dtype bool; pass an integer or float dtype, or use a logical op"
            )

        is_real = out is not None or common.is_quantized or is_float(common.dtype)
        if self.overflow == "wrap" and is_real and (out is not None or is_integer(dtype)):
            raise ValueError(
                "overflow='wrap' needs plain integer operands and a plain result; "
                "quantized results, and floats that become integers, always use 'saturate'"
            )
        if self.rounding and out is None and is_float(dtype):
            raise ValueError(
                f"rounding={self.rounding!r} is for integer results, but this one is {dtype}; leave it out"
            )
        if self.rounding not in (None, "nearest_even") and out is not None:
            raise ValueError(
                f"rounding={self.rounding!r} was given, but quantized results always use 'nearest_even'"
            )
        return dtype if out is None else out

    def giving(self, result: np.dtype | QParams) -> "Arithmetic":
        if self.name != "multiply":
            return self
        if isinstance(result, QParams) or is_float(result):
            return replace(self, rounding=None)  # Quantizing rounds to steps, not to whole real values.
        return self if self.rounding or self.scale == 1 else replace(self, rounding="nearest_even")

    def _require_one_dtype(
        self, a: OperandType, b: OperandType, operands: Any, dtype: np.dtype | None, out: QParams | None
    ) -> None:
        valid = "a float dtype" + (", or int32" if self.name == "divide" else "")
        rule = f"{self.name} needs operands and a result of one dtype: {valid}"
        if a.is_quantized or b.is_quantized or out is not None:
            raise TypeError(
                f"{rule}. It has no quantized form; cast with jaxops.dequantize and jaxops.quantize"
            )
        common = promote(a, b).dtype
        is_valid = is_float(common) or (self.name == "divide" and common == np.int32)
        if not is_valid or any(each.dtype != common and not each.is_weak for each in (a, b)):
            cast = common if is_valid else "int32" if self.name == "divide" else "float32"
            raise TypeError(f"{rule}. Here a is {a} and b is {b}; cast with .astype('{cast}')")
        if dtype is not None and dtype != common:
            raise TypeError(
                f"{rule}. Here dtype={dtype} and the operands are {common}; cast with .astype('{dtype}')"
            )
        for name, x in zip("ab", operands, strict=True):
            if common == np.int32 and isinstance(x, PythonInt) and (x.long or x.array.dtype == np.uint32):
                raise TypeError(f"{rule}. Here {name} does not fit in int32; cast with .astype('float32')")

    def on_reals(self, *operands: jax.Array) -> jax.Array:
        result = _FORMULAS[self.name](*operands)
        if self.scale != 1:
            numerator, denominator = self.scale.numerator, self.scale.denominator
            if self.rounding and max(numerator, denominator) < 2**24:
                # 255 * (1 / 255) must not land just below 1 before it is truncated.
                result = exact_quotient(result * float(numerator), float(denominator))
            elif self.scale > float(jnp.finfo(result.dtype).max):  # It would turn a zero into NaN.
                raise ValueError(
                    f"scale={float(self.scale):g} is past the range of {result.dtype}; "
                    "use a smaller one, or float64 operands"
                )
            else:
                result *= float(self.scale)
        return _ROUNDINGS[self.rounding](result) if self.rounding else result

    def for_derivatives(self, *operands: jax.Array) -> jax.Array:
        return operator.truediv(*operands) if self.name == "divide" else self.on_reals(*operands)

    def on_integers(self, *operands: Integer, dtype: np.dtype) -> jax.Array:
        (a, b), wraps = operands, self.overflow == "wrap"
        if self.name == "divide":
            floors = self.rounding != "trunc"
            return integers.divide(a.astype(dtype), b.astype(dtype), floors=floors, wraps=wraps)
        if self.scale != 1:
            assert self.rounding
            return scaled_product(a, b, Fraction(self.scale), self.rounding, dtype, wraps)
        return integers.evaluate(_FORMULAS[self.name], operands, dtype, wraps)

    def is_slow_in_xla(self, op: Any) -> bool:
        return (self.scale != 1 and op.dtype.kind in "iu") or super().is_slow_in_xla(op)

    def on_steps(self, *operands: jax.Array, params: QParams) -> jax.Array | None:
        return _FORMULAS[self.name](*operands) if self.name in ("minimum", "maximum") else None


_function = functools.cache(Arithmetic)


def _overflow(value: Any) -> str:
    return arguments.choice("overflow", value, ("saturate", "wrap"))


def _binary(name: str, doc: str) -> Callable[..., Any]:
    def op(
        a: Any,
        b: Any,
        *,
        dtype: DTypeLike | None = None,
        overflow: str = "saturate",
        out: QParams | None = None,
    ) -> Any:
        return apply(_function(name, _overflow(overflow)), a, b, dtype=dtype, out=out)

    op.__name__ = op.__qualname__ = name
    op.__doc__ = doc
    return op


add = _binary(
    "add",
    """`a + b`. An integer result is exact until it saturates or wraps.

    >>> add(pixels, 100)  # uint8 200 becomes 255

    Args:
      a, b: arrays, Python scalars, `Blocked` or `QTensor`, which broadcast on either side.
      dtype: the result's dtype, by default `result_type(a, b)`. With quantized operands, any dtype but
        their own gives plain real values.
      overflow: "saturate" or "wrap". Only plain integers can wrap.
      out: the `QParams` of a quantized result, by default those that the quantized operands share.

    Returns:
      An array, or a `Blocked` if an operand is one. A quantized result is a `QTensor` around that.
    """,
)
_LIKE_ADD = "The arguments and result are those of `add`."
subtract = _binary("subtract", f"`a - b`. {_LIKE_ADD}")
minimum = _binary("minimum", f"The smaller of `a` and `b`, or NaN if either is NaN. {_LIKE_ADD}")
maximum = _binary("maximum", f"The larger of `a` and `b`, or NaN if either is NaN. {_LIKE_ADD}")
squared_difference = _binary("squared_difference", f"`(a - b) ** 2`. {_LIKE_ADD}")
power = _binary("power", "`a ** b`. It is like `add`, but operands and result are floats of one dtype.")
prelu = _binary("prelu", f"`a` where it is positive, and `a * b` elsewhere. {_LIKE_ADD}")


def multiply(
    a: Any,
    b: Any,
    *,
    scale: float | Fraction = 1,
    rounding: str | None = None,
    dtype: DTypeLike | None = None,
    overflow: str = "saturate",
    out: QParams | None = None,
) -> Any:
    """`a * b * scale`. Integer results are exact, rounded once. The other arguments are those of `add`.

    >>> multiply(pixels, alpha, scale=1 / 255)

    Args:
      scale: a positive number. A float stands for the simple fraction that rounds to it.
      rounding: for integer results, "nearest_even" (the default), "nearest_away", "trunc" or "floor".
    """
    if rounding is not None:
        rounding = arguments.choice("rounding", rounding, _ROUNDINGS)
    function = Arithmetic("multiply", _overflow(overflow), _scale(scale), rounding)
    return apply(function, a, b, dtype=dtype, out=out)


def divide(
    a: Any,
    b: Any,
    *,
    rounding: str | None = None,
    dtype: DTypeLike | None = None,
    overflow: str = "saturate",
    out: QParams | None = None,
) -> Any:
    """`a / b`. It is like `add`, but operands and result have one dtype: a float, or int32.

    int32 division is exact. There `x / 0` is 0, and `-2**31 / -1` follows `overflow`.

    Args:
      rounding: for int32, "floor" (the default) or "trunc".
    """
    if rounding is not None:
        rounding = arguments.choice("rounding", rounding, ("floor", "trunc"))
    return apply(Arithmetic("divide", _overflow(overflow), 1, rounding), a, b, dtype=dtype, out=out)


def _scale(value: Any) -> Fraction | int:
    if isinstance(value, int | Fraction) and not isinstance(value, bool) and 0 < value < 2**1023:
        return value
    if len(factors := arguments.scale_factors("scale", value)) != 1:
        raise ValueError(f"scale={value!r} must be one positive number; multiply again for one per channel")
    return _fraction(np.float32(factors[0]) if getattr(value, "dtype", None) == np.float32 else factors[0])


_fraction = functools.lru_cache(maxsize=256, typed=True)(simplest_fraction)
