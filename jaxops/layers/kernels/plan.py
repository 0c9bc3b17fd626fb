"""Chooses a layer's register tile, and the box of outputs that one task computes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxops.codegen.targets import Target
from jaxops.codegen.values import F32
from jaxops.core.counts import ceil_div
from jaxops.layers.kernels.words import sample_dtype
from jaxops.layers.layer import WORD, Layer, Slide
from jaxops.runtime.cpu.schedule import processor_count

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
    layer: Layer
    target: Target
    pixels: tuple[int, int]  # rows and columns of the register tile; with Winograd, (1, tiles)
    vectors: int  # of output channels in the register tile
    box: tuple[int, int]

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
    def boxes(self) -> tuple[int, int]:
        height, width = self.layer.output_shape[2:]
        return ceil_div(height, self.box[0]), ceil_div(width, self.box[1])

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
        if layer.is_integer:
            has_words = layer.source.blocks or (layer.source == "byxf" and layer.shape[1] % WORD == 0)
            is_ready = has_words and layer.input_dtype == sample_dtype(layer, self.target)
            return overhangs or layer.is_lanewise or layer.is_scaled or not is_ready
        if overhangs or layer.winograd or layer.is_scaled or layer.input_dtype != F32:
            return True
        # In a plain layout, the lines that a tile reads can lie so far apart that they evict each other.
        return (
            not layer.is_lanewise
            and not layer.source.blocks
            and self.channel_groups > 2
            and self._is_scattered
        )

    @property
    def _is_scattered(self) -> bool:
        _, channels, height, width = self.layer.shape
        return height * width > 1 and (
            self.layer.source == "bfyx" or channels * self.layer.slides[1].stride % 256 == 0
        )

    @property
    def staged_block(self) -> int:
        """How many floats or words lie side by side in scratch: a vector, unless the source has fewer."""
        layer = self.layer
        block = layer.source.blocks.get(1, 1 if layer.source == "bfyx" else layer.shape[1])
        if layer.is_integer:
            block = min(1 << (ceil_div(block, WORD) - 1).bit_length(), self.target.lanes(F32))
        return self.lanes if layer.is_lanewise else min(block, self.target.lanes(F32))

    @property
    def staged_shape(self) -> tuple[int, int, int, int]:
        """Planes, rows, columns and channels per plane."""
        planes = 1 if self.layer.is_lanewise else ceil_div(self.layer.depth, self.staged_block)
        rows, columns = map(Slide.reach, self.layer.slides, self.box)
        return planes, rows, columns, self.staged_block

    @property
    def winograd_tiles(self) -> int:
        """In a box, rounded up to whole register tiles."""
        return ceil_div(math.prod(self.box) // self.layer.winograd**2, self.pixels[1]) * self.pixels[1]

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
        term = (
            max(sums / 2, 0.55 * (pixels + self.vectors), _FMA_LATENCY) + 0.02 * pixels + 0.15 * self.vectors
        )
        if not layer.winograd:
            tiles = math.prod(map(ceil_div, layer.output_shape[2:], self.pixels))
            tile = self.groups_spanned * (layer.steps * term + 12) + sums * (
                1 + 0.5 * len(layer.post_ops.steps)
            )
            return layer.shape[0] * tiles * self.channel_groups * tile
        positions, channels = (layer.winograd + 2) ** 2, layer.shape[1]
        products = positions * self.winograd_tiles / pixels * (channels * term + sums + 12)
        weight_bytes = 4 * positions * channels * layer.features
        streaming = weight_bytes / _STREAMED_BYTES_PER_CYCLE * (weight_bytes > _CACHED_WEIGHT_BYTES)
        transforms = self.winograd_tiles * positions * 5 * (channels + layer.features) / self.lanes
        box = max(products * self.channel_groups, streaming) + 0.3 * streaming + transforms
        return layer.shape[0] * math.prod(self.boxes) * box


def best_plan(layer: Layer, target: Target) -> Plan:
    if layer.winograd:
        return min(_winograd_plans(layer, target), key=lambda plan: plan.cycles)
    height, width = layer.output_shape[2:]
    plan = Plan(layer, target, (1, 1), 1, (height, width))
    if layer.is_lanewise:
        shapes = [((1, n), 1) for n in range(1, min(width, _MAX_LANEWISE_PIXELS, target.registers // 4) + 1)]
    else:
        shapes = [
            ((rows, ceil_div(width, ceil_div(width, most // rows))), vectors)
            for vectors, most in _register_tiles(plan)
            for rows in range(1, min(height, most) + 1)
        ]
    plans = (replace(plan, pixels=pixels, vectors=vectors) for pixels, vectors in shapes)
    return _with_box(min(plans, key=lambda plan: plan.cycles))


def best_winograd(layer: Layer, target: Target) -> int:
    """The tile side at which Winograd's method is fastest, or 0 if plain sums are about as fast."""
    is_3x3 = all(each[:3] == (3, 1, 1) for each in layer.slides) and layer.kind == "convolution"
    if not is_3x3 or layer.groups > 1 or layer.input_dtype != F32 or layer.shape[1] % 16:
        return 0
    cycles = {tile: best_plan(replace(layer, winograd=tile), target).cycles for tile in (0, 2, 4)}
    cycles[0] *= 0.8
    return min(cycles, key=cycles.__getitem__)


def _register_tiles(plan: Plan) -> Iterator[tuple[int, int]]:
    """Each number of vectors, with the most pixels that leave registers for the weights and one input."""
    # Without an instruction for bytes, each of these is split in two, and the products need a register.
    inputs, weights = (4, 2) if plan.layer.is_integer and not plan.target.dots_bytes else (1, 1)
    for vectors in range(1, min(plan.vector_count, _MAX_VECTORS) + 1):
        if (pixels := min((plan.target.registers - inputs) // vectors - weights, 16)) > 0:
            yield vectors, pixels


def _with_box(plan: Plan) -> Plan:
    """Halves the box, rows first, until its input fits in cache and every core has several tasks."""
    layer = plan.layer
    limit = _LANEWISE_BOX_BYTES if layer.is_lanewise else _BOX_BYTES
    if plan.is_staged and 4 * layer.features * layer.steps > _CACHED_WEIGHT_BYTES:
        limit = _CACHED_WEIGHT_BYTES  # since each box streams all the weights
    for axis in (0, 1):
        length, step = plan.layer.output_shape[2 + axis], plan.pixels[axis]
        # Each box stages its own halo, so boxes smaller than that would mostly copy.
        slide = layer.slides[axis]
        smallest = max(step, 2 * (slide.reach(1) - 1) // slide.stride * plan.is_staged)
        while plan.box[axis] > smallest and (
            4 * math.prod(plan.staged_shape) > limit or _has_few_tasks(plan)
        ):
            size = ceil_div(ceil_div(plan.box[axis], step), 2) * step
            size = min(ceil_div(ceil_div(length, step), ceil_div(length, size)) * step, size)
            plan = replace(plan, box=(size, plan.box[1]) if axis == 0 else (plan.box[0], size))
    return plan


def _has_few_tasks(plan: Plan) -> bool:
    """If each core keeps to its own part of the image in every layer, little data has to change caches."""
    shares_boxes = not plan.groups_outermost and plan.tasks < plan.channel_groups * processor_count()
    return shares_boxes or plan.tasks < _TASKS_PER_CORE * processor_count()


def _winograd_plans(layer: Layer, target: Target) -> Iterator[Plan]:
    side = layer.winograd
    most_tiles = max(min(_WINOGRAD_BOX_BYTES // (4 * (side + 2) ** 2 * layer.shape[1]), 32), 4)
    counts = (ceil_div(length, side) for length in layer.output_shape[2:])
    even_splits = [{ceil_div(n, ceil_div(n, size)) for size in range(1, most_tiles + 1)} for n in counts]
    first = Plan(layer, target, (1, 1), 1, (side, side))
    for rows, columns in itertools.product(*map(sorted, even_splits)):
        if rows * columns <= most_tiles:
            for vectors, most in _register_tiles(first):
                tiles = ceil_div(rows * columns, ceil_div(rows * columns, most))
                yield Plan(layer, target, (1, tiles), vectors, (rows * side, columns * side))
