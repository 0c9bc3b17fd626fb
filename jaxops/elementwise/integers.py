"""Exact integer arithmetic with no type wider than the operands', so int32 needs no 64-bit support.

Where a machine type holds every possible result, the op runs in that type. Otherwise it runs on `Wide`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.core.casting import saturating_cast

# An array, or a Python int that is known when tracing.
Integer = Any

_MACHINE_TYPES = tuple(map(np.dtype, "uint8 int8 int16 uint16 int32 uint32 int64 uint64".split()))  # noqa: SIM905


def limits(dtype: np.dtype) -> tuple[int, int]:
    return (0, 1) if dtype == np.bool_ else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def bounds(x: Integer) -> tuple[int, int]:
    return (x, x) if isinstance(x, int) else limits(x.dtype)


def narrowest_dtype(low: int, high: int, max_bytes: int = 4) -> np.dtype | None:
    for dtype in _MACHINE_TYPES:
        least, most = limits(dtype)
        if dtype.itemsize <= max_bytes and least <= low and high <= most:
            return dtype
    return None


def word_bytes(operands: Sequence[Integer], dtype: np.dtype) -> int:
    """4, unless 64-bit types are already in use."""
    return max(4, dtype.itemsize, *(x.dtype.itemsize for x in operands if not isinstance(x, int)))


def wrapping_cast(x: Integer, dtype: np.dtype) -> Any:
    if not isinstance(x, int):
        return x.astype(dtype)
    least, most = limits(dtype)
    return np.asarray((x - least) % (most - least + 1) + least, dtype)


@dataclass(frozen=True)
class Wide:
    """An integer of any size, as its low word (signed) and a float that is close to it.

    The low word of a sum or product is exact. The true value differs from it by a multiple of 2**bits,
    which even a rough estimate reveals.
    """

    low: Any
    estimate: Any

    @classmethod
    def of(cls, x: Integer, size: int) -> Wide:
        real = np.dtype(f"f{size}")
        estimate = np.asarray(float(x), real) if isinstance(x, int) else x.astype(real)
        return cls(jnp.asarray(wrapping_cast(x, np.dtype(f"i{size}"))), estimate)

    def _like(self, other: Wide | int) -> Wide:
        return other if isinstance(other, Wide) else Wide.of(other, self.low.dtype.itemsize)

    @property
    def _half_range(self) -> float:
        return 2.0 ** (8 * self.low.dtype.itemsize - 1)

    def __add__(self, other: Wide) -> Wide:
        return Wide(self.low + other.low, self.estimate + other.estimate)

    def __sub__(self, other: Wide) -> Wide:
        return Wide(self.low - other.low, self.estimate - other.estimate)

    def __mul__(self, other: Wide) -> Wide:
        return Wide(self.low * other.low, self.estimate * other.estimate)

    def __neg__(self) -> Wide:
        return Wide(-self.low, -self.estimate)

    def __abs__(self) -> Wide:
        return where(self < 0, -self, self)

    def __lt__(self, other: Wide | int) -> jax.Array:
        gap = self - self._like(other)
        return jnp.where(jnp.abs(gap.estimate) > self._half_range / 2, gap.estimate < 0, gap.low < 0)

    def __gt__(self, other: Wide | int) -> jax.Array:
        return self._like(other) < self

    def __le__(self, other: Wide | int) -> jax.Array:
        return ~(self > other)

    def __ge__(self, other: Wide | int) -> jax.Array:
        return ~(self < other)

    def __ne__(self, other: Any) -> Any:
        return (self < other) | (self > other)

    def __eq__(self, other: Any) -> Any:
        return ~(self != other)

    def cast(self, dtype: np.dtype, wraps: bool, *, fits_word: bool = False) -> jax.Array:
        if wraps:
            return self.low.astype(dtype)
        if fits_word:
            return saturating_cast(self.low, dtype)
        word = self.low.astype(f"{dtype.kind}{self.low.dtype.itemsize}")
        excess = self.estimate - word.astype(self.estimate.dtype)
        least, most = (np.asarray(limit, word.dtype) for limit in limits(word.dtype))
        word = jnp.where(excess > self._half_range, most, jnp.where(excess < -self._half_range, least, word))
        return saturating_cast(word, dtype)


def where(condition: Any, a: Any, b: Any) -> Any:
    """A choice between arrays, Python ints or `Wide`, so that one formula serves all three."""
    if isinstance(condition, bool):
        return a if condition else b
    if isinstance(b, Wide):
        a = b._like(a)
        return Wide(jnp.where(condition, a.low, b.low), jnp.where(condition, a.estimate, b.estimate))
    return jnp.where(condition, a, b)


def evaluate(
    formula: Callable[..., Any], operands: Sequence[Integer], dtype: np.dtype, wraps: bool
) -> jax.Array:
    """`formula` on unbounded integers, then saturated or wrapped to `dtype`.

    Its extremes must lie where each operand is at a limit or zero, and it may compare only operands.
    """
    corners = [(low, min(max(low, 0), high), high) for low, high in map(bounds, operands)]
    reached = [*itertools.chain(*corners), *itertools.starmap(formula, itertools.product(*corners))]
    size = word_bytes(operands, dtype)
    if (machine := narrowest_dtype(min(reached), max(reached), size)) is None:
        result = formula(*(Wide.of(x, size) for x in operands))
        return result.cast(dtype, wraps) if isinstance(result, Wide) else result
    result = formula(*(jnp.asarray(wrapping_cast(x, machine)) for x in operands))
    return result.astype(dtype) if wraps else saturating_cast(result, dtype)


def divide(a: jax.Array, b: jax.Array, *, floors: bool, wraps: bool) -> jax.Array:
    """The quotient of signed integers. Division by zero gives 0."""
    least, most = limits(a.dtype)
    a, b = jnp.broadcast_arrays(a, b)
    quotient = jax.lax.div(a, b)  # XLA truncates, and defines least / -1 as least.
    if floors:
        remainder = a - quotient * b
        quotient -= ((remainder != 0) & ((remainder ^ b) < 0)).astype(a.dtype)
    if not wraps:
        quotient = jnp.where((a == least) & (b == -1), np.asarray(most, a.dtype), quotient)
    return jnp.where(b == 0, np.zeros((), a.dtype), quotient)
