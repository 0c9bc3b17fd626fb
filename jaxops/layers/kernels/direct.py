"""One register tile of a layer, summed term by term."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from jaxops.codegen.constants import Constants
from jaxops.codegen.conversions import convert
from jaxops.codegen.extrema import larger, smaller
from jaxops.codegen.function import Index, Update
from jaxops.codegen.values import I32, Pointer, Value, minimum, select
from jaxops.layers.geometry import LANES
from jaxops.layers.kernels.long_sums import sum_in_loop, zero_for
from jaxops.layers.kernels.plan import Plan
from jaxops.layers.kernels.products import Upcoming, sum_products, weight_vectors
from jaxops.layers.kernels.tensor import Tensor, unraveled

_MAX_UNROLLED_TAPS = 25
_MAX_UNROLLED_ROW = 11
_COMBINE: dict[str, Callable[[Value, Value], Value]] = {"max": larger, "min": smaller}


def dense_tile(
    plan: Plan,
    constants: Constants,
    source: Tensor,
    corner: Sequence[Index],
    weights: Pointer,
    channel: Index,
    number: Index,
) -> list[Value]:
    """`corner` is the image and position in `source` of the tile's first tap.

    `number` counts the tiles that have used these weights so far.
    """
    layer, lanes, code = plan.layer, plan.lanes, weights.code
    start, (down, across) = source.at((corner[0], 0, *corner[1:])), layer.slides[-2:]
    positions = itertools.product(*map(range, plan.pixels[-2:]))
    pixels = [source.pixel_offset(row * down.stride, column * across.stride) for row, column in positions]
    offsets = constants.array(_term_offsets(plan, source))
    vectors = weight_vectors(weights, layer.steps, channel, plan.vectors, lanes)
    width = plan.vectors * lanes
    (following,) = weight_vectors(weights, layer.steps, channel + max(width, LANES), 1, lanes)
    upcoming = [Upcoming.part_of(following, width, layer.steps, number, plan.tiles_per_weights)]
    group_size = layer.features // layer.groups
    first = channel // group_size if layer.groups > 1 else 0

    def group_sums(group: Index, upcoming: Sequence[Upcoming]) -> list[Value]:
        table = offsets + group * layer.steps
        return sum_products(start, pixels, table, layer.steps, vectors, lanes, upcoming, plan.dot)

    if plan.groups_spanned == 1:
        return group_sums(first, upcoming)

    # Every lane sums over each group that the tile touches in turn, and keeps the sum for its own.
    kept = [code.variable(code.constant(0, start.dtype, lanes)) for _ in range(len(pixels) * plan.vectors)]
    last = (minimum(code.value(channel) + plan.vectors * lanes, layer.features) - 1) // group_size
    for group in code.range(first, last + 1):
        sums = group_sums(group, ())
        for number, (result, total) in enumerate(zip(kept, sums, strict=True)):
            lanes_before = (group * group_size - channel - number % plan.vectors * lanes).resized(I32)
            result.value = select(code.vector(range(lanes), I32) >= lanes_before, total, result.value)
    return [result.value for result in kept]


def _term_offsets(plan: Plan, source: Tensor) -> np.ndarray:
    """For each group, where each term's input lies from the first tap, in the order of the weights."""
    layer = plan.layer
    channels = source.strides[1].offset(np.arange(layer.depth)) + np.zeros(layer.depth, np.int64)
    places = np.ix_(*(np.arange(each.size) * each.dilation for each in layer.slides))
    taps = np.broadcast_to(source.pixel_offset(*places), layer.window)
    offsets = channels.reshape(layer.groups, -1, 1) + taps.ravel()
    return offsets.swapaxes(1, 2) if layer.weights.outputs_last or layer.is_integer else offsets


def lanewise_tile(
    plan: Plan, source: Tensor, corner: Sequence[Index], weights: Sequence[Pointer], channel: Index
) -> list[Value]:
    """For depthwise convolution and pools, whose every lane reads its own channel."""
    layer, lanes, code = plan.layer, plan.lanes, source.start.code
    image, *place = corner
    rows, across = layer.taps // layer.window[-1], layer.slides[-1]
    steps, combine = layer.steps // rows, _COMBINE.get(layer.reduction, operator.add)
    first = layer.padding_value if layer.reduction in _COMBINE else zero_for(layer.terms)
    starts = [code.constant(first, source.start.dtype, lanes)] * plan.pixels[-1]

    def add_tap(row: Index, column: Index, totals: list[Value]) -> list[Value]:
        tap = column
        if layer.taps_per_step > 1:  # A word is staged where its last tap lies.
            tap = minimum(code.value((column + 1) * layer.taps_per_step), across.size) - 1
        taps = zip(place, (*unraveled(row, layer.window[:-1]), tap), layer.slides, strict=True)
        *outer, x = (at + number * slide.dilation for at, number, slide in taps)
        samples = [
            source.load((image, channel, *outer, x + n * across.stride), lanes) for n in range(len(totals))
        ]
        if not weights:
            return list(map(combine, totals, samples))
        (vector,) = weight_vectors(weights[0], layer.steps, channel, 1, lanes)
        weight = convert((vector + (row * steps + column) * LANES).load(lanes), samples[0].dtype)
        return [plan.dot.add(sample, weight, total) for sample, total in zip(samples, totals, strict=True)]

    def loop(count: int, step: Update) -> list[Value]:
        if layer.reduction in _COMBINE:
            return code.carry(0, count, starts, step)
        return sum_in_loop(count, starts, step)

    def add_row(row: Index, totals: list[Value]) -> list[Value]:
        if steps > _MAX_UNROLLED_ROW:
            return list(map(combine, totals, loop(steps, functools.partial(add_tap, row))))
        for column in range(steps):
            totals = add_tap(row, column, totals)
        return totals

    if layer.taps > _MAX_UNROLLED_TAPS and rows > 1:
        return loop(rows, add_row)
    totals = starts
    for row in range(rows):
        totals = add_row(row, totals)
    return totals
