"""Loads the operands of post-ops, broadcasting them against the result without copying them."""

import math
from collections.abc import Callable, Sequence

from jaxops.codegen.function import Index
from jaxops.codegen.values import U64, Pointer, Value
from jaxops.resizing.kernels.cpu.tile import View
from jaxops.resizing.kernels.grid import Grid
from jaxops.resizing.kernels.problem import Problem
from jaxops.runtime.cpu.calls import KernelWriter

# load(row index, column, lanes)
Load = Callable[[Sequence[Index], Index, int], Value]

_MAX_LANES = 256


def operand_loader(writer: KernelWriter, problem: Problem, grid: Grid, number: int) -> Load:
    """Emits any preparation at the current point, which is ahead of all loops."""
    code, shape, channels = writer.code, problem.operand_shapes[number], grid.channels
    lengths = [math.prod(shape[member] for member in axis.members) for axis in grid.axes]
    by_pixel = lengths[-1] > 1
    by_channel = channels > 1 and any(shape[axis] > 1 for axis in problem.inner_axes)
    lengths[-1] *= channels if by_channel else 1
    strides = [
        writer.constants.integer(math.prod(lengths[axis + 1 :])) if lengths[axis] > 1 else 0
        for axis in range(grid.row_axis)
    ]
    view = View(writer.input(1 + number, problem.post_ops.input_dtypes[1 + number]), strides)

    def position(column: Index, offset: int = 0) -> Value:
        return code.value(column + offset).view(U64)

    if not by_pixel and not by_channel:
        return lambda row, column, lanes: view.row(row).load()
    if by_pixel and (by_channel or channels == 1):
        return lambda row, column, lanes: (view.row(row) + column).load(lanes)
    if by_pixel:
        return lambda row, column, lanes: view.row(row).gather(
            position(column, lane) // channels for lane in range(lanes)
        )
    if math.prod(lengths[:-1]) == 1:
        repeated = _repeated(view.origin, channels)
        return lambda row, column, lanes: (repeated + position(column) % channels).load(lanes)

    def rotated(row: Sequence[Index], column: Index, lanes: int) -> Value:
        period = view.row(row).gather(position(column, lane) % channels for lane in range(channels))
        return period.shuffle(lane % channels for lane in range(lanes))

    return rotated


def _repeated(pixel: Pointer, channels: int) -> Pointer:
    """One pixel over and over, so that a vector can start at any channel."""
    copies = pixel.code.stack(pixel.dtype, _MAX_LANES + 2 * channels)
    for start in pixel.code.range(0, _MAX_LANES + channels, channels):
        for channel in pixel.code.range(0, channels):
            copies[start + channel] = pixel[channel]
    return copies
