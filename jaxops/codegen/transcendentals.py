"""Branch-free exp, log, erf and their kin, for float32 and float64, within a few units in the last place.

LLVM would call the C library once per lane, and on a GPU there is no C library.
"""

import math
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from jaxops.codegen.conversions import convert
from jaxops.codegen.fitting import RealFunction, erf_factor, erfc_factor, interpolate
from jaxops.codegen.values import F32, F64, Value, intrinsic, maximum, minimum, multiply_add, select

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094172321e-6


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, coefficient)
    return result


def _bits(x: Value) -> Value:
    return x.view(np.dtype(f"i{x.dtype.itemsize}"))


def _split_exp(x: Value) -> tuple[Value, Value, Value]:
    """`(p, a, b)` with `exp(x) = (1 + p) * a * b`. Two powers of two reach further than one could."""
    info = np.finfo(x.dtype)
    limit = (info.maxexp + info.nmant + 2) * math.log(2)
    x = minimum(maximum(x, -limit), limit)
    offset = x.like(1.5 * 2**info.nmant)
    shifted = multiply_add(x, 1 / math.log(2), offset)
    n, exponent = shifted - offset, _bits(shifted) - _bits(offset)
    r = multiply_add(n, -_LN2_LOW, multiply_add(n, -_LN2_HIGH, x))
    series = [1 / math.factorial(k) for k in range(2, 8 if x.dtype == F32 else 14)]
    half = exponent >> 1
    a, b = (((each + (info.maxexp - 1)) << info.nmant).view(x.dtype) for each in (half, exponent - half))
    return multiply_add(r * r, _polynomial(r, series), r), a, b


def exp(x: Value) -> Value:
    p, a, b = _split_exp(x)
    return multiply_add(p, a, a) * b


def expm1(x: Value) -> Value:
    p, a, b = _split_exp(x)
    result = select(x > 40, multiply_add(p, a, a) * b, multiply_add(p, a * b, a * b - 1))
    return intrinsic("copysign", result, x)


def logistic(x: Value) -> Value:
    """Networks spend much time here. It needs less range than `exp`, so one power of two will do."""
    info = np.finfo(x.dtype)
    y = minimum(maximum(-x, -60), info.maxexp * math.log(2))  # at which the power of two is infinite
    offset = 1.5 * 2**info.nmant + info.maxexp - 1
    shifted = multiply_add(y, 1 / math.log(2), offset)
    r = multiply_add(shifted - offset, -_LN2_LOW, multiply_add(shifted - offset, -_LN2_HIGH, y))
    series = interpolate(Decimal.exp, -0.35, 0.35, 6 if x.dtype == F32 else 12, 0)
    return 1 / multiply_add(_polynomial(r, [1, *series[1:]]), (_bits(shifted) << info.nmant).view(x.dtype), 1)


def tanh(x: Value) -> Value:
    p, a, b = _split_exp(2 * minimum(abs(x), 20))
    grown = multiply_add(p, a * b, a * b - 1)
    return intrinsic("copysign", grown / (grown + 2), x)


def log(x: Value) -> Value:
    info = np.finfo(x.dtype)
    exponent = (_bits(x) - _bits(x.like(math.sqrt(0.5)))) >> info.nmant
    mantissa = (_bits(x) - (exponent << info.nmant)).view(x.dtype)
    s = (mantissa - 1) / (mantissa + 1)  # log(mantissa) is 2 atanh(s)
    series = [2 / (2 * k + 1) for k in range(5 if x.dtype == F32 else 11)]
    n = convert(exponent.resized(np.dtype(np.int32)), x.dtype)
    result = multiply_add(n, _LN2_HIGH, multiply_add(n, _LN2_LOW, s * _polynomial(s * s, series)))
    special = select(x < 0, math.nan, select(x < info.tiny, -math.inf, x))  # XLA takes subnormals as zero
    return select((x >= info.tiny) & (x < math.inf), result, special)


def log1p(x: Value) -> Value:
    u = 1 + x
    lost = (x - (u - 1)) / u
    return intrinsic("copysign", log(u) + select(lost.equals(lost), lost, 0), x)


def power(x: Value, y: Value) -> Value:
    # The logarithm's rounding error is magnified by the exponent, hence float64.
    magnitude = convert(exp(convert(y, F64) * log(convert(abs(x), F64))), x.dtype)
    whole = intrinsic("floor", y).equals(y)
    odd = whole & intrinsic("floor", y * 0.5).differs(y * 0.5)
    result = select(odd, intrinsic("copysign", magnitude, x), magnitude)
    result = select((x < 0) & (x > -math.inf) & ~whole, math.nan, result)
    return select(y.equals(0) | x.equals(1) | (x.equals(-1) & abs(y).equals(math.inf)), 1, result)


def _approximate(function: RealFunction, low: float, high: float, degree: int, x: Value) -> Value:
    centre = float(x.dtype.type((low + high) / 2))
    return _polynomial(x - centre, interpolate(function, low, high, degree, centre))


def erfc(x: Value) -> Value:
    limit, degree = (11, 10) if x.dtype == F32 else (27, 24)
    distance = minimum(abs(x), 30)
    square, t = distance * distance, 2 / (2 + distance)
    gaussian = exp(-square) * (1 - multiply_add(distance, distance, -square))
    tail = gaussian * t * _approximate(erfc_factor, 2 / (2 + limit), 1, degree, t)
    return select(x < 0, 2 - tail, tail)


def erf(x: Value) -> Value:
    near = x * _approximate(erf_factor, 0, 1, 6 if x.dtype == F32 else 12, x * x)
    return select(abs(x) < 1, near, intrinsic("copysign", 1 - erfc(abs(x)), x))
