"""One register tile of a layer, summed term by term."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from jaxops.codegen.constants import Constants
from jaxops.codegen.conversions import convert
from jaxops.codegen.extrema import larger, smaller
from jaxops.codegen.function import Index
from jaxops.codegen.values import I32, Pointer, Value, minimum, multiply_add, select
from jaxops.layers.kernels.long_sums import AddTerm, in_loop, sum_in_loop, zero_for
from jaxops.layers.kernels.plan import Plan
from jaxops.layers.kernels.products import Upcoming, sum_products, weight_vectors
from jaxops.layers.kernels.tensor import Tensor
from jaxops.layers.kernels.words import dot_add
from jaxops.layers.layer import LANES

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
    """`corner` is the image, row and column in `source` of the tile's first tap.

    `number` counts the tiles that have used these weights so far.
    """
    layer, lanes, code = plan.layer, plan.lanes, weights.code
    start, (down, across) = source.at((corner[0], 0, *corner[1:])), layer.slides
    positions = itertools.product(*map(range, plan.pixels))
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
        return sum_products(start, pixels, table, layer.steps, vectors, lanes, upcoming, _accumulator(plan))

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


def _accumulator(plan: Plan) -> Callable[[Value, Value, Value], Value]:
    return functools.partial(dot_add, plan.target) if plan.layer.is_integer else multiply_add


def _term_offsets(plan: Plan, source: Tensor) -> np.ndarray:
    """For each group, where each term's input lies from the first tap, in the order of the weights."""
    layer, (down, across) = plan.layer, plan.layer.slides
    channels = np.arange(layer.depth).reshape(layer.groups, -1, 1, 1)
    rows, columns = np.arange(down.size)[:, None] * down.dilation, np.arange(across.size) * across.dilation
    offsets = np.zeros((*channels.shape[:2], down.size, across.size), np.int64)
    offsets += source.strides[1].offset(channels) + source.pixel_offset(rows, columns)
    is_by_channel = layer.weights_order == "OIHW" and not layer.is_integer
    return offsets if is_by_channel else offsets.transpose(0, 2, 3, 1)


def lanewise_tile(
    plan: Plan, source: Tensor, corner: Sequence[Index], weights: Pointer | None, channel: Index
) -> list[Value]:
    """For depthwise convolution and pools, whose every lane reads its own channel."""
    layer, lanes, code, (down, across) = plan.layer, plan.lanes, source.start.code, plan.layer.slides
    image, top, left = corner
    combine, accumulate = _COMBINE.get(layer.kind, operator.add), _accumulator(plan)
    steps = layer.steps // down.size
    first = layer.padding_value if layer.kind in _COMBINE else zero_for(layer.terms)
    starts = [code.constant(first, source.start.dtype, lanes)] * plan.pixels[1]

    def add_tap(row: Index, column: Index, totals: list[Value]) -> list[Value]:
        tap = column
        if layer.taps_per_step > 1:  # A word is staged where its last tap lies.
            tap = minimum(code.value((column + 1) * layer.taps_per_step), across.size) - 1
        y, x = top + row * down.dilation, left + tap * across.dilation
        samples = [source.load((image, channel, y, x + n * across.stride), lanes) for n in range(len(totals))]
        if weights is None:
            return list(map(combine, totals, samples))
        (vector,) = weight_vectors(weights, layer.steps, channel, 1, lanes)
        weight = convert((vector + (row * steps + column) * LANES).load(lanes), samples[0].dtype)
        return [accumulate(sample, weight, total) for sample, total in zip(samples, totals, strict=True)]

    def loop(count: int, step: AddTerm) -> list[Value]:
        return (in_loop if layer.kind in _COMBINE else sum_in_loop)(count, starts, step)

    def add_row(row: Index, totals: list[Value]) -> list[Value]:
        if steps > _MAX_UNROLLED_ROW:
            return list(map(combine, totals, loop(steps, functools.partial(add_tap, row))))
        for column in range(steps):
            totals = add_tap(row, column, totals)
        return totals

    if layer.taps > _MAX_UNROLLED_TAPS and down.size > 1:
        return loop(down.size, add_row)
    totals = starts
    for row in range(down.size):
        totals = add_row(row, totals)
    return totals
