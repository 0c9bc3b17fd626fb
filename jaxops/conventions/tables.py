"""What the libraries' table builders share.

Builders compute in float64 and call `single` wherever their library holds a float32. That gives the same bits
in NumPy and, for symbolic lengths, under XLA, which is free to regroup float32 arithmetic.
A product and a sum inside one `single` are a fused multiply-add.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxops.core.arguments import Length
from jaxops.resizing import filters
from jaxops.resizing.filters import Filter
from jaxops.resizing.pieces import by_pieces
from jaxops.resizing.taps import TableArray, TapTable, array_module
from layouts.jax_compat import max_dim

NEAREST_RULES = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
# XLA may compute a traced coordinate twice and round it differently. Coordinates are often whole numbers or
# simple fractions, so windows step at an irrational offset, where both results agree.
_WINDOW_MARGIN = math.sqrt(2) / 100


def single(value: Any) -> TableArray:
    """`value` rounded to float32, and held in float64."""
    if isinstance(value, jax.Array):
        return jax.lax.reduce_precision(value.astype(np.float64), exponent_bits=8, mantissa_bits=23)
    return np.asarray(value, np.float32).astype(np.float64)


def double(value: Any) -> TableArray:
    """Stands in for `single` where a library computes in float64."""
    return value if isinstance(value, jax.Array) else np.asarray(value, np.float64)


def precision(is_double: bool) -> Callable[[Any], TableArray]:
    return double if is_double else single


def axis_numbers(
    input_length: Length, output_length: Length, *others: Length
) -> tuple[Any, Any, Any, TableArray]:
    """The array module, then both lengths and the output indices as float64."""
    xp = array_module(input_length, output_length, *others)
    before, after = (xp.asarray(length).astype(np.float64) for length in (input_length, output_length))
    return xp, before, after, xp.arange(output_length).astype(np.float64)


def picks(input_length: Length, indices: TableArray) -> TapTable:
    """Copies the inputs at these whole numbers, or the nearest that exist."""
    return TapTable.picking(input_length, indices.clip(0, input_length - 1).astype(np.int64))


def window(input_length: Length, centres: TableArray, radius: float, width: Any = 1.0) -> TableArray:
    """For each centre, consecutive indices that cover all closer to it than `radius * width`.

    A traced `width` may not exceed the distance between outputs, unless that is below one.
    """
    xp = centres.__array_namespace__()
    if isinstance(width, jax.Array):
        taps = math.ceil(2 * radius) * ((input_length - 1) // max_dim(centres.shape[0] - 1, 1) + 1)
    else:
        taps = math.ceil(2 * radius * width)
    return _window_starts(centres, radius, width)[:, None] + xp.arange(taps + 2)


def _window_starts(centres: TableArray, radius: float, width: Any) -> TableArray:
    return centres.__array_namespace__().floor(centres - radius * width + _WINDOW_MARGIN).astype(np.int64)


def filtered(input_length: Length, centres: TableArray, filter: Filter, width: Any = 1.0) -> TapTable:
    """`filter`, stretched by `width`, at each centre. The caller deals with borders and normalization."""

    def indices(centres: TableArray) -> TableArray:
        return window(input_length, centres, filter.radius, width)

    weights = by_pieces(lambda centres: filter((indices(centres) - centres[:, None]) / width), centres)
    return TapTable(input_length, _window_starts(centres, filter.radius, width), weights)


def overlaps(input_length: Length, starts: TableArray, stops: TableArray, width: Any) -> TapTable:
    """Each input weighs as much of its unit cell as lies between an output's start and stop."""
    xp = starts.__array_namespace__()
    indices = window(input_length, starts + (width - 1) / 2, 0.5, width)
    covered = xp.minimum(stops[:, None], indices + 1) - xp.maximum(starts[:, None], indices)
    return TapTable(input_length, indices[:, 0], xp.maximum(covered, 0))


def at_least_one(value: Any) -> Any:
    return value.clip(1, None) if isinstance(value, jax.Array) else max(float(value), 1.0)


def linear(input_length: Length, centres: TableArray) -> TapTable:
    """Linear interpolation, which holds the edge values beyond the ends."""
    return filtered(input_length, centres.clip(0, input_length - 1), filters.TRIANGLE)


def cubic(input_length: Length, centres: TableArray, a: float) -> TapTable:
    """Keys's cubic, which repeats the edge values."""
    return filtered(input_length, centres, filters.cubic(a)).repeating_edges()


def rounded_index(coordinates: TableArray, rule: str) -> TableArray:
    """Applies one of the `nearest_mode` rules that ONNX and OpenVINO share."""
    xp = coordinates.__array_namespace__()
    below = xp.floor(coordinates)
    fraction = coordinates - below
    goes_up = {
        "round_prefer_floor": fraction > 0.5,
        "round_prefer_ceil": fraction >= 0.5,
        "floor": False,
        "ceil": fraction > 0,
    }
    return below + goes_up[rule]


def in_fixed_point(table: TapTable, bits: int) -> TapTable:
    """Weights as whole multiples of `2**-bits`, with ties away from zero."""
    xp = table.weights.__array_namespace__()
    return replace(table, weights=xp.trunc(table.weights * 2.0**bits + xp.copysign(0.5, table.weights)))
