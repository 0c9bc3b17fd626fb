"""`round(a * b * scale)` for integers of any width and any rational scale, exactly.

Where 32 bits do not hold the numerator, the magnitudes are multiplied in 16-bit limbs by the scale as a
fixed-point number. That number is rounded up, and is long enough that its error stays below the gap between
two possible fractional parts.
"""

import functools
import math
import operator
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.core.casting import saturating_cast
from jaxops.elementwise.integers import Integer, Wide, bounds, word_bytes, wrapping_cast

_BITS = 16
_MASK = 2**_BITS - 1
_HALF = 2 ** (_BITS - 1)

# Least significant first. Each is a uint32 array or a Python int, below 2**16.
Limbs = list[Any]


def simplest_fraction(scale: float | np.floating) -> Fraction:
    """The first convergent of `scale` that rounds to it, so that `1 / 255` means exactly that."""
    exact = Fraction(float(scale))
    rest, before, last = exact, (0, 1), (1, 0)
    while True:
        whole = math.floor(rest)
        before, last = last, (whole * last[0] + before[0], whole * last[1] + before[1])
        if type(scale)(last[0] / last[1]) == scale:
            return Fraction(*last)
        rest = 1 / (rest - whole)


def scaled_product(
    a: Integer, b: Integer, scale: Fraction, rounding: str, dtype: np.dtype, wraps: bool
) -> jax.Array:
    largest = _largest(a) * _largest(b)
    if max(largest, 1) * scale.numerator + 2 * scale.denominator < 2**31:
        numerator = operator.mul(*(wrapping_cast(x, np.dtype(np.int32)) for x in (a, b))) * scale.numerator
        result = _rounded_quotient(numerator, scale.denominator, rounding)
        return result.astype(dtype) if wraps else saturating_cast(result, dtype)

    # The error stays within the `noisy` limbs, and the `exact` ones tell the fractional parts apart.
    noisy, exact = _count(largest), _count(4 * scale.denominator)
    fixed = math.ceil(scale * 2 ** (_BITS * (noisy + exact)))
    product = _multiply(_multiply(_magnitude(a), _magnitude(b))[:noisy], _magnitude(fixed))
    size = word_bytes((a, b), dtype)
    word = np.dtype(f"i{size}")
    *lower, top = (product + [0] * (noisy + exact))[noisy : noisy + exact]
    whole = product[noisy + exact : noisy + _count(math.floor(largest * scale)) + exact][: size // 2]

    magnitude = sum(
        (jnp.asarray(limb, word) << _BITS * index for index, limb in enumerate(whole)), jnp.zeros((), word)
    )
    negative, rest = jnp.not_equal(a < 0, b < 0), functools.reduce(operator.or_, lower, 0)
    if rounding == "nearest_even":
        magnitude += ((top > _HALF) | ((top == _HALF) & ((rest != 0) | (magnitude & 1 == 1)))).astype(word)
    elif rounding == "nearest_away":
        magnitude += jnp.asarray(top >= _HALF, word)
    elif rounding == "floor":
        magnitude += (negative & ((top | rest) != 0)).astype(word)

    # Past 2**70 every non-zero product saturates, and a larger factor could be infinite.
    estimate = (Wide.of(a, size) * Wide.of(b, size)).estimate * min(float(scale), 2.0**70)
    signed = Wide(jnp.where(negative, -magnitude, magnitude), estimate)
    return signed.cast(dtype, wraps, fits_word=largest * scale < 2 ** (8 * size - 1) - 1)


def _rounded_quotient(n: jax.Array, d: int, rounding: str) -> jax.Array:
    def floored(x: jax.Array) -> jax.Array:
        if d.bit_count() == 1:
            return x >> d.bit_length() - 1
        return jax.lax.div(jnp.where(x < 0, x - (d - 1), x), np.int32(d))

    if rounding == "floor" or d == 1:
        return floored(n)
    if rounding == "trunc":
        return jax.lax.div(n, np.int32(d))
    if rounding == "nearest_away" or d % 2:  # an odd denominator gives no ties
        return jax.lax.div(jnp.where(n < 0, n - d // 2, n + d // 2), np.int32(d))
    return floored(n + (d // 2 - 1) + (floored(n) & 1))


def _largest(x: Integer) -> int:
    return max(map(abs, bounds(x)))


def _count(largest: int) -> int:
    return max(1, math.ceil(largest.bit_length() / _BITS))


def _magnitude(x: Integer) -> Limbs:
    count = _count(_largest(x))
    if isinstance(x, int):
        return [abs(x) >> _BITS * index & _MASK for index in range(count)]
    unsigned = x.astype(f"u{max(4, x.dtype.itemsize)}")
    if x.dtype.kind == "i":
        unsigned = jnp.where(x < 0, -unsigned, unsigned)
    return [(unsigned >> _BITS * index & _MASK).astype(np.uint32) for index in range(count)]


def _multiply(a: Limbs, b: Limbs) -> Limbs:
    result: Limbs = [0] * (len(a) + len(b))
    for row, factor in enumerate(b):
        if isinstance(factor, int) and factor == 0:
            continue
        carry = 0
        for column, limb in enumerate(a):
            total = limb * factor + result[row + column] + carry
            result[row + column], carry = total & _MASK, total >> _BITS
        result[row + len(a)] = carry
    return result
