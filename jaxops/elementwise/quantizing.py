"""`quantize`, `dequantize` and `fake_quantize`."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops.core import arguments
from jaxops.core.casting import is_float
from jaxops.elementwise.apply import apply
from jaxops.elementwise.op import Function
from jaxops.elementwise.operands import type_of
from jaxops.elementwise.reals import exact_quotient
from jaxops.quantization.params import QParams, require_params
from jaxops.quantization.tensor import QTensor

MAX_LEVELS = 2**32


@dataclass(frozen=True, repr=False)
class Conversion(Function):
    """The identity on real values. The op's input and output types do the work."""

    name: str

    def result(self, *operands: Any, dtype: np.dtype | None, out: QParams | None) -> np.dtype | QParams:
        type_of("x", *operands)
        if dtype is not None and not is_float(dtype):
            raise TypeError(
                f"dtype={dtype} cannot hold real values; use float32, float16, bfloat16 or float64"
            )
        return out or np.dtype(np.float32 if dtype is None else dtype)

    def on_reals(self, *operands: jax.Array) -> jax.Array:
        return operands[0]


_QUANTIZE, _DEQUANTIZE = Conversion("quantize"), Conversion("dequantize")


def quantize(x: Any, params: QParams) -> QTensor:
    """`x / scale + zero_point`, rounded to nearest even and saturated.

    Args:
      x: an array, a `Blocked`, or a `QTensor` to requantize. NaN becomes the integer 0.
      params: the scale, zero point and dtype of the result.

    Returns:
      A `QTensor`, whose values are blocked if `x` is. No gradient passes through it.
    """
    return apply(_QUANTIZE, x, out=require_params("params", params))


def dequantize(q: QTensor, dtype: DTypeLike | None = None) -> Any:
    """The real values of `q`: `(values - zero_point) * scale`.

    Args:
      q: a `QTensor`.
      dtype: the result's float dtype, by default float32.

    Returns:
      An array, or a `Blocked` if `q` holds one.
    """
    if not isinstance(q, QTensor):
        raise TypeError(
            f"q must be a QTensor, got {type(q).__name__}; wrap integers as QTensor(values, params)"
        )
    return apply(_DEQUANTIZE, q, dtype=dtype)


@jax.custom_jvp
def _round_straight_through(x: jax.Array) -> jax.Array:
    return jax.lax.round(x, jax.lax.RoundingMethod.TO_NEAREST_EVEN)


_round_straight_through.defjvp(lambda primals, tangents: (_round_straight_through(*primals), tangents[0]))


@dataclass(frozen=True, repr=False)
class FakeQuantize(Function):
    levels: int
    name = "fake_quantize"
    operand_names = ("x", "input_low", "input_high", "output_low", "output_high")

    def __repr__(self) -> str:
        return f"fake_quantize({self.levels})"

    def result(self, *operands: Any, dtype: Any, out: Any) -> np.dtype:
        x, *_ = map(type_of, self.operand_names, operands)
        if not is_float(x.dtype):
            raise TypeError(
                f"x is {x}, but fake_quantize takes float16, bfloat16, float32 or float64; "
                "cast with .astype('float32') or jaxops.dequantize"
            )
        return x.dtype

    def is_slow_in_xla(self, op: Any) -> bool:
        return True

    def on_reals(self, *operands: jax.Array) -> jax.Array:
        x, input_low, input_high = operands[:3]
        return self._snapped(x, x <= jnp.minimum(input_low, input_high), x, *operands[1:])

    def for_derivatives(self, *operands: jax.Array) -> jax.Array:
        x, input_low, input_high = operands[:3]
        low, high = jnp.minimum(input_low, input_high), jnp.maximum(input_low, input_high)
        # At the low end of an ordinary range the formula gives output_low too, and keeps the gradient.
        below = (x < low) | ((x == low) & (input_low >= input_high))
        # The branch that is not taken stays finite, or it would put NaN in the gradients.
        return self._snapped(x, below, jnp.where(below | (x > high), input_low, x), *operands[1:])

    def _snapped(self, x: jax.Array, below: jax.Array, inside: jax.Array, *ranges: jax.Array) -> jax.Array:
        input_low, input_high, output_low, output_high = ranges
        width, steps = jnp.where(input_low == input_high, 1, input_high - input_low), float(self.levels - 1)
        level = _round_straight_through(exact_quotient(inside - input_low, width) * steps)
        result = level * exact_quotient(output_high - output_low, steps) + output_low
        above = x > jnp.maximum(input_low, input_high)
        return jnp.where(below, output_low, jnp.where(above, output_high, result))


def fake_quantize(
    x: Any, input_low: Any, input_high: Any, output_low: Any, output_high: Any, levels: int = 256
) -> Any:
    """OpenVINO's FakeQuantize: snaps `x` to one of `levels` points, and maps those to the output range.

    Derivatives treat the rounding as the identity, so those in `x` are zero outside the input range.

    Args:
      x: an array or a `Blocked`, of floats.
      input_low, input_high: the first and last point. `x` is clipped to them, and ties round to even.
      output_low, output_high: what those two become. All four broadcast against `x`, and get gradients.
      levels: the number of evenly spaced points, from 2 to 2**32.

    Returns:
      Data of the kind and dtype of `x`.
    """
    counts = (levels,) if type(levels) is int else arguments.integers("levels", levels)
    if len(counts) != 1 or not 2 <= counts[0] <= MAX_LEVELS:
        raise ValueError(f"levels={levels!r} is invalid; pass one integer from 2 to {MAX_LEVELS:,}")
    return apply(FakeQuantize(counts[0]), x, input_low, input_high, output_low, output_high)
