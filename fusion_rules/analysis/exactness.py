"""Finds the weights whose sums a program may rely on to be exact, as in counting a mask."""

from fractions import Fraction
from typing import Any

import numpy as np

# Trained weights that were once stored in 16 bits can be this coarse in no filter, not even by chance.
_HANDMADE_BITS = 14


def as_filters(weights: np.ndarray, output_axes: Any) -> np.ndarray:
    """One row for each output channel that has any weight."""
    axes = np.ravel(output_axes)
    moved = np.moveaxis(weights, axes, range(len(axes)))
    filters = moved.reshape(np.prod(moved.shape[: len(axes)], dtype=int), -1)
    return filters[filters.any(axis=1)]


def sums_can_be_exact(filters: np.ndarray) -> bool:
    """Whether a filter is whole numbers or was clearly designed, or all of them sum a mask exactly."""
    magnitudes = abs(filters)
    _, exponents = np.frexp(magnitudes.sum(axis=1, keepdims=True, dtype=np.float64))

    def are_whole(scaled: np.ndarray) -> np.ndarray:
        return (scaled == np.rint(scaled)).all(axis=1)

    if are_whole(magnitudes).any() or are_whole(np.ldexp(magnitudes, _HANDMADE_BITS - exponents)).any():
        return True
    return bool(are_whole(np.ldexp(magnitudes, np.finfo(filters.dtype).nmant + 1 - exponents)).all())


def as_ratio(scale: np.ndarray, largest_term: int) -> tuple[np.ndarray, np.ndarray]:
    """A numerator and a denominator, to scale sums of integers that were each meant to be scaled.

    255 times the float nearest 1/255 is exactly 1, so the sums were whole. Only dividing keeps them so.
    """
    numerators, denominators = scale.copy(), np.ones_like(scale)
    for index, each in np.ndenumerate(scale):
        ratio = Fraction(float(each)).limit_denominator(largest_term)
        if ratio != float(each) and scale.dtype.type(ratio) == each:
            numerators[index], denominators[index] = ratio.numerator, ratio.denominator
    return numerators, denominators
