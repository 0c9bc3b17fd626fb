"""Fits the polynomials of the transcendental functions, in decimals, as float64 has no digits to spare."""

import decimal
import functools
import math
from collections.abc import Callable
from decimal import Decimal

RealFunction = Callable[[Decimal], Decimal]

_DIGITS = 50
_ROOT_OF_PI = Decimal("1.772453850905516027298167483341145182797549456122387")
_TERMS = 150


@functools.cache
def interpolate(function: RealFunction, low: float, high: float, degree: int, centre: float) -> list[float]:
    """The coefficients, in powers of `x - centre`, of the polynomial through Chebyshev's points."""
    angles = (math.pi * (number + 0.5) / (degree + 1) for number in range(degree + 1))
    with decimal.localcontext(decimal.Context(_DIGITS)):
        points = [Decimal((low + high) / 2 + (high - low) / 2 * math.cos(angle)) for angle in angles]
        differences = list(map(function, points))
        for order in range(1, degree + 1):
            for n in range(degree, order - 1, -1):
                differences[n] = (differences[n] - differences[n - 1]) / (points[n] - points[n - order])
        # Multiplies Newton's form out, from its innermost factor.
        coefficients: list[Decimal] = []
        for point, difference in zip(reversed(points), reversed(differences), strict=True):
            raised, root = [difference, *coefficients], point - Decimal(centre)
            coefficients = [a - root * b for a, b in zip(raised, [*coefficients, Decimal(0)], strict=True)]
    return list(map(float, coefficients))


def erf_factor(square: Decimal) -> Decimal:
    """erf(x) / x, by its Taylor series."""
    terms = ((-square) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(_TERMS))
    return 2 * sum(terms, Decimal(0)) / _ROOT_OF_PI


def erfc_factor(t: Decimal) -> Decimal:
    """What is left of erfc(x), at t = 2 / (2 + x), after taking out t and the Gaussian."""
    x = 2 / t - 2
    if x < 3:
        return (1 - x * erf_factor(x * x)) * (x * x).exp() / t
    denominator = x  # of Laplace's continued fraction
    for n in range(_TERMS, 0, -1):
        denominator = x + n / (2 * denominator)
    return 1 / (denominator * _ROOT_OF_PI * t)
