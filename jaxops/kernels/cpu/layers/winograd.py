"""3x3 convolution by Winograd's method: transform tiles, multiply per position, and transform back."""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxops.kernels.cpu.layers.plan import Plan
from jaxops.kernels.cpu.layers.products import Upcoming, sum_products, weight_vectors
from jaxops.kernels.cpu.layers.results import Results
from jaxops.kernels.cpu.layers.tensor import Stride, Tensor
from jaxops.kernels.ir.constants import Constants
from jaxops.kernels.ir.function import Index
from jaxops.kernels.ir.values import BOOL, F32, I32, Pointer, Value, maximum, minimum, multiply_add
from jaxops.layers.layer import LANES
from jaxops.layers.weights import winograd_matrices

_SMALL, _OVERFLOWS = 128, 1e30
_MAX_CONTRAST = 256


def _position_strides(plan: Plan) -> tuple[int, int]:
    """Of the transformed inputs and of the products. One spare line spreads positions over the cache."""
    widths = plan.layer.shape[1], plan.vectors * plan.lanes
    inputs, products = (plan.winograd_tiles * width + 16 for width in widths)
    return inputs, products


def winograd_bytes(plan: Plan) -> int:
    side = plan.layer.winograd
    return -(-4 * (side + 2) ** 2 * sum(_position_strides(plan)) // 64) * 64 if side else 0


class Winograd:
    def __init__(self, plan: Plan, constants: Constants, weights: Pointer, memory: Pointer) -> None:
        self._plan, self._constants, self._weights, self._side = plan, constants, weights, plan.layer.winograd
        self._positions = (self._side + 2) ** 2
        self.is_accurate = memory.code.variable(memory.code.constant(True, BOOL))  # on the staged box
        self._input_stride, self._product_stride = _position_strides(plan)
        self._inputs = memory.to(F32)  # by position, block of channels, tile and lane
        self._products = self._inputs + self._positions * self._input_stride  # by position, tile and channel
        self._channel = Stride(plan.staged_block, plan.winograd_tiles * plan.staged_block, 1)

    def transform_inputs(self, staged: Tensor) -> None:
        self._check_range(staged)
        plan, code, side, block = self._plan, staged.start.code, self._side, self._plan.staged_block
        for channel in code.range(0, plan.layer.shape[1], block):
            for top in code.range(0, plan.box[0], side):
                for left in code.range(0, plan.box[1], side):
                    corner = staged.at((0, channel, top, left))
                    offsets = itertools.starmap(staged.pixel_offset, np.ndindex(side + 2, side + 2))
                    tile = _transform(
                        winograd_matrices(side)[2], [(corner + each).load(block) for each in offsets]
                    )
                    start = (
                        self._inputs + self._channel.offset(channel) + self._tile_number(top, left) * block
                    )
                    for position, vector in enumerate(tile):
                        (start + position * self._input_stride).store(vector)

    def finish_channels(self, results: Results, corner: Sequence[Index]) -> None:
        """Computes and stores one group of channels of the box whose first output is at `corner`."""
        plan, code, side, lanes = self._plan, self._inputs.code, self._side, self._plan.lanes
        image, channel, top, left = corner
        height, width = (
            minimum(code.value(length - start), size)
            for length, start, size in zip(plan.layer.output_shape[2:], (top, left), plan.box, strict=True)
        )
        self._multiply(channel, self._tile_number(height + side - 1, 0))
        for vector in code.range(0, plan.vectors):
            for row in code.range(0, height, side):
                for column in code.range(0, width, side):
                    start = self._products + (self._tile_number(row, column) * plan.vectors + vector) * lanes
                    products = [
                        (start + n * self._product_stride).load(lanes) for n in range(self._positions)
                    ]
                    results.store_tile(
                        (image, channel + vector * lanes, top + row, left + column),
                        _transform(winograd_matrices(side)[0], products),
                        (side, side, 1),
                        wanted=(minimum(height - row, side), minimum(width - column, side)),
                    )

    def _check_range(self, staged: Tensor) -> None:
        """The transforms spread a value's rounding error over its tiles, and a NaN or an infinity likewise.

        So the box must hold only small values, or else pixels that are all zero or of similar size.
        """
        code, (planes, rows, columns, block) = staged.start.code, self._plan.staged_shape

        def largest(start: Index, stop: Index, step: int) -> Value:
            # As integers, the magnitudes of floats keep their order, with NaN above infinity.
            most = code.variable(code.constant(0, I32, block))
            for offset in code.range(start, stop, step):
                most.value = maximum(most.value, (staged.start + offset).load(block).view(I32) & 0x7FFFFFFF)
            return code.call(f"llvm.vector.reduce.smax.v{block}i32", most.value, like=code.constant(0, I32))

        plane = rows * columns * block
        peak = largest(0, planes * plane, block).view(F32)
        self.is_accurate.value = peak < _SMALL
        with code.when((peak >= _SMALL) & (peak < _OVERFLOWS)):
            self.is_accurate.value = code.constant(True, BOOL)
            for pixel in code.range(0, plane, block):
                size = largest(pixel, planes * plane, plane).view(F32)
                self.is_accurate.value &= size.equals(0) | (size * _MAX_CONTRAST > peak)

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
                for number, total in enumerate(
                    sum_products(inputs, pixels, offsets, channels, weights, lanes, upcoming)
                ):
                    (products + number * lanes).store(total)

    def _tile_number(self, row: Index, column: Index) -> Index:
        return row // self._side * (self._plan.box[1] // self._side) + column // self._side


def _transform(matrix: np.ndarray, square: Sequence[Value]) -> list[Value]:
    """`matrix @ square @ matrix.T`, with both squares listed row by row."""
    size = matrix.shape[1]
    half = [[_dot(row, square[column::size]) for row in matrix] for column in range(size)]
    return [_dot(other, row) for row in zip(*half, strict=True) for other in matrix]


def _dot(factors: np.ndarray, vectors: Sequence[Value]) -> Value:
    terms = sorted(
        (pair for pair in zip(factors, vectors, strict=True) if pair[0]), key=lambda pair: pair[0] != 1
    )
    total = terms[0][1] * terms[0][0]
    for factor, vector in terms[1:]:
        total = multiply_add(vector, factor, total)
    return total
