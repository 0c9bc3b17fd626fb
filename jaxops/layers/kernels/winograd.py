"""3x3 convolution by Winograd's method: transform tiles, multiply per position, and transform back."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxops.codegen.constants import Constants
from jaxops.codegen.function import Index
from jaxops.codegen.values import F32, Pointer, Value, minimum, multiply_add
from jaxops.core.counts import ceil_div, power_of_two_within
from jaxops.layers.geometry import LANES
from jaxops.layers.kernels.contrast import Contrast, contrast_bytes
from jaxops.layers.kernels.direct import dense_tile
from jaxops.layers.kernels.plan import Plan
from jaxops.layers.kernels.products import Upcoming, sum_products, weight_vectors
from jaxops.layers.kernels.results import Results
from jaxops.layers.kernels.tensor import Stride, Tensor
from jaxops.layers.weights import winograd_matrices


def _position_strides(plan: Plan) -> tuple[int, int]:
    """Of the transformed inputs and of the products. One spare line spreads positions over the cache."""
    widths = plan.layer.shape[1], plan.vectors * plan.lanes
    inputs, products = (plan.winograd_tiles * width + 16 for width in widths)
    return inputs, products


def winograd_bytes(plan: Plan) -> int:
    side = plan.winograd
    if not side:
        return 0
    return 64 * ceil_div(4 * (side + 2) ** 2 * sum(_position_strides(plan)) + contrast_bytes(plan), 64)


class Winograd:
    """`weights` are the packed ones, and then their transforms."""

    def __init__(
        self, plan: Plan, constants: Constants, staged: Tensor, weights: Sequence[Pointer], memory: Pointer
    ) -> None:
        self._plan, self._constants, self._staged, self._side = plan, constants, staged, plan.winograd
        self._plain_weights, self._weights = weights
        self._positions = (self._side + 2) ** 2
        self._input_stride, self._product_stride = _position_strides(plan)
        self._inputs = memory.to(F32)  # by position, block of channels, tile and lane
        self._products = self._inputs + self._positions * self._input_stride  # by position, tile and channel
        self._contrast = Contrast(plan, self._products + self._positions * self._product_stride)
        self._channel = Stride(plan.staged_block, plan.winograd_tiles * plan.staged_block, 1)

    def transform_inputs(self) -> None:
        staged = self._staged
        self._contrast.measure(staged)
        plan, code, side, block = self._plan, staged.start.code, self._side, self._plan.staged_block
        ranges = (0, plan.layer.shape[1], block), (0, plan.box[0], side), (0, plan.box[1], side)
        for channel, top, left in code.nested(ranges):
            corner = staged.at((0, channel, top, left))
            offsets = itertools.starmap(staged.pixel_offset, np.ndindex(side + 2, side + 2))
            tile = _transform(winograd_matrices(side)[2], [(corner + each).load(block) for each in offsets])
            start = self._inputs + self._channel.offset(channel) + self._tile_number(top, left) * block
            for position, vector in enumerate(tile):
                (start + position * self._input_stride).store(vector)

    def finish_channels(self, results: Results, corner: Sequence[Index]) -> None:
        """Computes and stores one group of channels of the box whose first output is at `corner`."""
        plan, code, side = self._plan, self._inputs.code, self._side
        image, channel, top, left = corner
        height, width = (
            minimum(code.value(length - start), size)
            for length, start, size in zip(plan.layer.output_shape[2:], (top, left), plan.box, strict=True)
        )
        self._multiply(channel, self._tile_number(height + side - 1, 0))
        for row, column in code.nested([(0, height, side), (0, width, side)]):
            wanted = minimum(height - row, side), minimum(width - column, side)
            first = image, channel, top + row, left + column
            is_accurate = self._contrast.is_low(row, column, *wanted)
            with code.when(is_accurate):
                self._transform_back(results, first, self._tile_number(row, column), wanted)
            with code.when(~is_accurate):
                self._sum_plainly(results, first, (row, column), wanted)

    def _transform_back(
        self, results: Results, first: Sequence[Index], tile: Index, wanted: Sequence[Value]
    ) -> None:
        plan, side, (image, channel, top, left) = self._plan, self._side, first
        for vector in self._inputs.code.range(0, plan.vectors):
            start = self._products + (tile * plan.vectors + vector) * plan.lanes
            products = [(start + n * self._product_stride).load(plan.lanes) for n in range(self._positions)]
            sums = _transform(winograd_matrices(side)[0], products)
            corner = image, channel + vector * plan.lanes, top, left
            results.store_tile(corner, sums, (side, side, 1), wanted)

    def _sum_plainly(
        self, results: Results, first: Sequence[Index], in_box: Sequence[Index], wanted: Sequence[Value]
    ) -> None:
        code, (image, channel, top, left) = self._inputs.code, first
        pixels = power_of_two_within(min(self._plan.pixels[1], self._side))
        plan = replace(self._plan, pixels=(1, pixels))
        for row, column in code.nested([(0, wanted[0]), (0, wanted[1], pixels)]):
            first_tap = 0, in_box[0] + row, in_box[1] + column
            sums = dense_tile(plan, self._constants, self._staged, first_tap, self._plain_weights, channel, 0)
            corner = image, channel, top + row, left + column
            columns = minimum(wanted[1] - column, pixels)
            results.store_tile(corner, sums, (1, pixels, plan.vectors), (1, columns))

    def _multiply(self, channel: Index, tiles: Value) -> None:
        plan, code, lanes, block = self._plan, tiles.code, self._plan.lanes, self._plan.staged_block
        channels, pixels = plan.layer.shape[1], [tile * block for tile in range(plan.pixels[1])]
        offsets = self._constants.array(self._channel.offset(np.arange(channels)))
        vectors = weight_vectors(self._weights, self._positions * channels, channel, plan.vectors, lanes)
        for position in code.range(0, self._positions):
            weights = [each + position * (channels * LANES) for each in vectors]
            for tile in code.range(0, tiles, len(pixels)):
                turn = tile // len(pixels), plan.winograd_tiles // len(pixels)
                upcoming = [
                    Upcoming.part_of(each + channels * LANES, LANES, channels, *turn)
                    for each in weights[:: LANES // lanes]
                ]
                inputs = self._inputs + (position * self._input_stride + tile * block)
                products = self._products + (position * self._product_stride + tile * plan.vectors * lanes)
                sums = sum_products(inputs, pixels, offsets, channels, weights, lanes, upcoming, plan.dot)
                for number, total in enumerate(sums):
                    (products + number * lanes).store(total)

    def _tile_number(self, row: Index, column: Index) -> Index:
        return row // self._side * (self._plan.box[1] // self._side) + column // self._side


def _transform(matrix: np.ndarray, square: Sequence[Value]) -> list[Value]:
    """`matrix @ square @ matrix.T`, with both squares listed row by row."""
    size = matrix.shape[1]
    half = [[_dot(row, square[column::size]) for row in matrix] for column in range(size)]
    return [_dot(other, row) for row in zip(*half, strict=True) for other in matrix]


def _dot(factors: np.ndarray, vectors: Sequence[Value]) -> Value:
    terms = [(factor, vector) for factor, vector in zip(factors, vectors, strict=True) if factor]
    terms.sort(key=lambda term: term[0] != 1)
    total = terms[0][1] * terms[0][0]
    for factor, vector in terms[1:]:
        total = multiply_add(vector, factor, total)
    return total
