"""Chooses a layer's register tile, and the box of outputs that one task computes."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxops.codegen.dots import Dot, dot_for
from jaxops.codegen.targets import Target
from jaxops.codegen.values import F32, I8
from jaxops.core.counts import ceil_div
from jaxops.core.post_ops import PostOps
from jaxops.layers.geometry import WORD, Geometry, Slide
from jaxops.layers.kernels.problem import Problem
from jaxops.layers.weights import WinogradBlocks
from jaxops.runtime.cpu.schedule import processor_count
from layouts.layout import logical_order

_BOX_BYTES = 192 << 10  # of a box's input, which every group of output channels reads from the second cache
_LANEWISE_BOX_BYTES = 36 << 10  # read once, straight after it is staged
_WINOGRAD_BOX_BYTES = 600 << 10
_TASKS_PER_CORE = 6
_MAX_VECTORS = 8
_MAX_LANEWISE_PIXELS = 8
_FMA_LATENCY = 4
_STREAMED_BYTES_PER_CYCLE = 8  # of weights that do not stay in the second cache
_CACHED_WEIGHT_BYTES = 600 << 10


@dataclass(frozen=True)
class Plan:
    problem: Problem
    target: Target
    pixels: tuple[int, ...]  # of the register tile, which is 1 along all but the last two axes
    vectors: int  # of output channels in the register tile
    box: tuple[int, ...]

    @property
    def layer(self) -> Geometry:
        return self.problem.layer

    @property
    def winograd(self) -> int:
        """The side of a tile of outputs, or 0. With one, `pixels` is (1, tiles)."""
        return self.layer.weights.tile if isinstance(self.layer.weights, WinogradBlocks) else 0

    @cached_property
    def dot(self) -> Dot:
        return dot_for(self.target, I8 if self.layer.is_integer else self.layer.dtype)

    @property
    def sample_zero(self) -> int:
        """The zero point of 8-bit data as `dot` takes it. Flipping the sign bit moves every value by 128."""
        return self.layer.zero_point + np.iinfo(self.dot.samples).min - np.iinfo(self.layer.dtype).min

    @property
    def has_planes(self) -> bool:
        """Whether the data is channels first."""
        return self.layer.source == logical_order(len(self.layer.shape))

    @cached_property
    def lanes(self) -> int:
        blocks = (self.layer.target, self.layer.source) if self.layer.is_lanewise else (self.layer.target,)
        return min([self.target.lanes(F32), *(layout.blocks[1] for layout in blocks if layout.blocks)])

    @property
    def vector_count(self) -> int:
        return ceil_div(self.layer.features, self.lanes)

    @property
    def channel_groups(self) -> int:
        """Of `vectors` each. The last may overlap its neighbour."""
        return ceil_div(self.vector_count, self.vectors)

    @property
    def boxes(self) -> tuple[int, ...]:
        return tuple(map(ceil_div, self.layer.output_shape[2:], self.box))

    @property
    def tasks(self) -> int:
        return self.layer.shape[0] * math.prod(self.boxes) * self.channel_groups

    @property
    def groups_outermost(self) -> bool:
        """Cores share out the channels if the weights are larger than the data, and else the boxes."""
        layer = self.layer
        if self.is_staged or layer.is_lanewise:
            return False  # Each group would stage the boxes again.
        return layer.features * layer.terms > math.prod(layer.shape) + math.prod(layer.output_shape)

    @property
    def tiles_per_weights(self) -> int:
        """How many register tiles in a row use one group's weights."""
        per_box = math.prod(map(ceil_div, self.box, self.pixels))
        return per_box * self.tasks // self.channel_groups if self.groups_outermost else per_box

    @cached_property
    def is_staged(self) -> bool:
        """Whether a box's input is first copied to scratch, with its padding."""
        layer = self.layer
        spans = zip(layer.slides, layer.shape[2:], layer.output_shape[2:], strict=True)
        overhangs = any(each.before > 0 or each.reach(n) - each.before > length for each, length, n in spans)
        if overhangs or self.winograd or self.problem.loads or layer.dtype != self.dot.samples:
            return True
        if layer.is_integer:
            has_words = layer.source.blocks or (not self.has_planes and layer.shape[1] % WORD == 0)
            return layer.is_lanewise or not has_words
        if layer.is_lanewise or layer.source.blocks or self.channel_groups <= 2:
            return False
        # In a plain layout, the lines that a tile reads can lie so far apart that they evict each other.
        is_scattered = self.has_planes or layer.shape[1] * layer.slides[-1].stride % 256 == 0
        return is_scattered and math.prod(layer.shape[2:]) > 1

    @property
    def staged_block(self) -> int:
        """How many floats or words lie side by side in scratch: a vector, unless the source has fewer."""
        layer = self.layer
        block = layer.source.blocks.get(1, 1 if self.has_planes else layer.shape[1])
        if layer.is_integer:
            block = min(1 << (ceil_div(block, WORD) - 1).bit_length(), self.target.lanes(F32))
        return self.lanes if layer.is_lanewise else min(block, self.target.lanes(F32))

    @property
    def staged_shape(self) -> tuple[int, ...]:
        """Planes, the spatial axes, and channels per plane."""
        planes = 1 if self.layer.is_lanewise else ceil_div(self.layer.depth, self.staged_block)
        return planes, *map(Slide.reach, self.layer.slides, self.box), self.staged_block

    @property
    def winograd_tiles(self) -> int:
        """In a box, rounded up to whole register tiles."""
        return ceil_div(math.prod(self.box) // self.winograd**2, self.pixels[1]) * self.pixels[1]

    @cached_property
    def groups_spanned(self) -> int:
        """How many groups of a grouped convolution one register tile can touch."""
        if self.layer.is_lanewise:
            return 1
        starts = np.minimum(np.arange(self.channel_groups) * self.vectors, self.vector_count - self.vectors)
        lasts = np.minimum((starts + self.vectors) * self.lanes, self.layer.features) - 1
        size = self.layer.features // self.layer.groups
        return int((lasts // size - starts * self.lanes // size).max()) + 1

    @property
    def cycles(self) -> float:
        """Of the whole layer on one core."""
        layer, pixels = self.layer, math.prod(self.pixels)
        sums = pixels * self.vectors
        busy = max(sums / 2, 0.55 * (pixels + self.vectors), _FMA_LATENCY)
        term = busy + 0.02 * pixels + 0.15 * self.vectors
        if not self.winograd:
            tiles = math.prod(map(ceil_div, layer.output_shape[2:], self.pixels))
            finishing = sums * (1 + 0.5 * len(self.problem.post_ops.steps))
            tile = self.groups_spanned * (layer.steps * term + 12) + finishing
            return layer.shape[0] * tiles * self.channel_groups * tile
        positions, channels = (self.winograd + 2) ** 2, layer.shape[1]
        products = positions * self.winograd_tiles / pixels * (channels * term + sums + 12)
        weight_bytes = 4 * positions * channels * layer.features
        streaming = weight_bytes / _STREAMED_BYTES_PER_CYCLE * (weight_bytes > _CACHED_WEIGHT_BYTES)
        transforms = self.winograd_tiles * positions * 5 * (channels + layer.features) / self.lanes
        box = max(products * self.channel_groups, streaming) + 0.3 * streaming + transforms
        return layer.shape[0] * math.prod(self.boxes) * box


def best_plan(problem: Problem, target: Target) -> Plan:
    *outer, height, width = problem.layer.output_shape[2:]
    ones = (1,) * len(outer)
    plan = Plan(problem, target, (*ones, 1, 1), 1, (*ones, height, width))
    if plan.winograd:
        return min(_winograd_plans(plan), key=lambda plan: plan.cycles)
    if plan.layer.is_lanewise:
        tiles = [(1, n, 1) for n in range(1, min(width, _MAX_LANEWISE_PIXELS, target.registers // 4) + 1)]
    else:
        tiles = [
            (rows, _evenly(width, most // rows), vectors)
            for vectors, most in _register_tiles(plan)
            for rows in range(1, min(height, most) + 1)
        ]
    plans = (replace(plan, pixels=(*ones, rows, columns), vectors=n) for rows, columns, n in tiles)
    return _with_box(min(plans, key=lambda plan: plan.cycles))


def best_winograd(layer: Any, target: Target) -> WinogradBlocks | None:
    """The weights for the tile at which Winograd's method is fastest, unless plain sums are about as fast."""
    is_3x3 = [(each.size, each.stride, each.dilation) for each in layer.slides] == [(3, 1, 1)] * 2
    if not is_3x3 or layer.groups > 1 or layer.dtype != F32 or layer.shape[1] % 16:
        return None

    def cycles(weights: Any) -> float:
        return best_plan(Problem(replace(layer, weights=weights), PostOps((F32,))), target).cycles

    best = min((WinogradBlocks(layer.weights.outputs_last, tile) for tile in (2, 4)), key=cycles)
    return best if cycles(best) < 0.8 * cycles(layer.weights) else None


def _evenly(length: int, most: int) -> int:
    """The smallest size that cuts `length` into as few parts as `most` does."""
    return ceil_div(length, ceil_div(length, most))


def _register_tiles(plan: Plan) -> Iterator[tuple[int, int]]:
    """Each number of vectors, with the most pixels that leave registers for the weights and one input."""
    inputs, weights = (4, 2) if plan.dot.is_emulated else (1, 1)
    for vectors in range(1, min(plan.vector_count, _MAX_VECTORS) + 1):
        if (pixels := min((plan.target.registers - inputs) // vectors - weights, 16)) > 0:
            yield vectors, pixels


def _with_box(plan: Plan) -> Plan:
    """Halves the box, rows first, until its input fits in cache and every core has several tasks."""
    layer = plan.layer
    limit = _LANEWISE_BOX_BYTES if layer.is_lanewise else _BOX_BYTES
    if plan.is_staged and 4 * layer.features * layer.steps > _CACHED_WEIGHT_BYTES:
        limit = _CACHED_WEIGHT_BYTES  # since each box streams all the weights
    for axis in (-2, -1):
        length, step = layer.output_shape[axis], plan.pixels[axis]
        # Each box stages its own halo, so boxes smaller than that would mostly copy.
        slide = layer.slides[axis]
        smallest = max(step, 2 * (slide.reach(1) - 1) // slide.stride * plan.is_staged)
        while plan.box[axis] > smallest and (
            4 * math.prod(plan.staged_shape) > limit or _has_few_tasks(plan)
        ):
            box, half = list(plan.box), ceil_div(ceil_div(plan.box[axis], step), 2) * step
            box[axis] = min(ceil_div(ceil_div(length, step), ceil_div(length, half)) * step, half)
            plan = replace(plan, box=tuple(box))
    return plan


def _has_few_tasks(plan: Plan) -> bool:
    """If each core keeps to its own part of the image in every layer, little data has to change caches."""
    shares_boxes = not plan.groups_outermost and plan.tasks < plan.channel_groups * processor_count()
    return shares_boxes or plan.tasks < _TASKS_PER_CORE * processor_count()


def _winograd_plans(first: Plan) -> Iterator[Plan]:
    layer, side = first.layer, first.winograd
    most_tiles = max(min(_WINOGRAD_BOX_BYTES // (4 * (side + 2) ** 2 * layer.shape[1]), 32), 4)
    counts = (ceil_div(length, side) for length in layer.output_shape[2:])
    even_splits = [{_evenly(count, size) for size in range(1, most_tiles + 1)} for count in counts]
    for rows, columns in itertools.product(*map(sorted, even_splits)):
        if rows * columns <= most_tiles:
            for vectors, most in _register_tiles(first):
                pixels = 1, _evenly(rows * columns, most)
                yield replace(first, pixels=pixels, vectors=vectors, box=(rows * side, columns * side))
