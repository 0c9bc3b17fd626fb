"""The way from the last phase's sums to the result: the cast, the post-ops, and aligned stores."""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest

from jaxops.codegen.conversions import saturating_cast
from jaxops.codegen.post_op_emitter import emit_post_ops
from jaxops.codegen.values import BOOL, F32, Value, minimum, select
from jaxops.core.counts import round_up
from jaxops.resizing.kernels.cuda.memory import WORD_BYTES, Array, Lanes, divide
from jaxops.resizing.kernels.cuda.phase import Store, each_item
from jaxops.resizing.kernels.cuda.plan import Plan
from jaxops.runtime.cuda.device import SECTOR_BYTES, KernelWriter


def finishing_store(writer: KernelWriter, plan: Plan, destination: Array) -> Store:
    problem = plan.problem
    loaders = [_operand_loader(writer, plan, number) for number in range(len(problem.operand_shapes))]
    reinterprets = any(step.primitive.name == "bitcast_convert_type" for step in problem.post_ops.steps)

    def cast(x: Value) -> Value:
        x = problem.typed(x)
        if x.dtype == F32 and problem.dtype.kind in "iu" and problem.dtype.itemsize < 4:
            return writer.round_to_narrow(x, problem.dtype)
        return saturating_cast(x, problem.dtype, bounded=problem.is_bounded)

    def store(coordinates: Sequence[Value], lanes: Lanes) -> None:
        inputs = zip(map(cast, lanes), *(load(coordinates) for load in loaders), strict=True)
        results = [emit_post_ops(problem.post_ops, each) for each in inputs]
        if reinterprets and destination.dtype.itemsize < WORD_BYTES and destination.dtype != BOOL:
            results = list(map(writer.as_narrow_register, results))
        destination.store(destination.locate(coordinates), results)

    return store


def emit_realignment(
    writer: KernelWriter, plan: Plan, tile: Array, corner: Sequence[Value], result: Array
) -> None:
    """Copies pieces that start anywhere: whole sectors where it can, and single elements at the ends."""
    code, (*rows, length), width = writer.code, plan.pieces, plan.piece_width
    sector = SECTOR_BYTES // result.dtype.itemsize

    def starts(row: Sequence[Value]) -> tuple[Value, Value]:
        coordinates = [start + step for start, step in zip_longest(corner, row, fillvalue=0)]
        return tile.locate(coordinates), result.locate(coordinates)

    vectors = round_up(length + sector - width, sector) // width
    for *row, vector in each_item(writer, plan, [*rows, vectors]):
        source, target = starts(row)
        column = vector * width - (target & (sector - 1))
        with code.when((column >= 0) & (column <= length - width)):
            result.store(target + column, tile.load_unaligned(source + column, width))
    if not plan.has_ragged_pieces:
        return
    for *row, end, lane in each_item(writer, plan, [*rows, 2, width]):
        source, target = starts(row)
        head, tail = -target & (width - 1), (target + length) & (width - 1)
        is_head = end.equals(0)
        with code.when(lane < select(is_head, head, tail)):
            column = select(is_head, lane, lane + length - tail)
            result.start[target + column] = tile.start[source + column]


def _operand_loader(writer: KernelWriter, plan: Plan, number: int) -> Callable[[Sequence[Value]], Lanes]:
    """Loads what goes with a vector of the result, broadcasting the operand without copying it."""
    problem, grid, width = plan.problem, plan.grid, plan.phases[-1].width
    shape = problem.operand_shapes[number]
    *lengths, pixels = (math.prod(shape[member] for member in axis.members) for axis in grid.axes)
    channels = math.prod(shape[axis] for axis in problem.inner_axes) if grid.channels > 1 else 1
    start = writer.input(1 + number, problem.post_ops.input_dtypes[1 + number])
    operand, row_length = Array(start, (*lengths, pixels * channels)), plan.output_shape[-1]

    def load(coordinates: Sequence[Value]) -> Lanes:
        *row, column = coordinates
        offsets = [operand.offset(axis, each) for axis, each in enumerate(row) if lengths[axis] > 1]
        if pixels * channels == row_length:
            return operand.load([*offsets, column], width)
        if pixels * channels == 1:
            return operand.load(offsets, 1) * width
        places = [divide(column + lane, grid.channels) for lane in range(width)]
        columns = [channel if channels > 1 else minimum(pixel, pixels - 1) for pixel, channel in places]
        return [operand.load([*offsets, each], 1)[0] for each in columns]

    return load
