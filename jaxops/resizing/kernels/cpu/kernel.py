"""Writes the resize kernel: a loop over tiles, and each tile's trip through the phases."""

import itertools
import math
from collections.abc import Sequence

from jaxops.codegen.conversions import saturating_cast
from jaxops.codegen.function import Index
from jaxops.codegen.post_op_emitter import emit_post_ops
from jaxops.codegen.targets import Target
from jaxops.codegen.values import Pointer, Value, minimum
from jaxops.resizing.kernels.cpu.operands import operand_loader
from jaxops.resizing.kernels.cpu.plan import Plan, best_plan
from jaxops.resizing.kernels.cpu.tile import Phase, PhaseJob, Span, Store, View
from jaxops.resizing.kernels.grid import Axis
from jaxops.resizing.kernels.problem import Problem, round_sums
from jaxops.runtime.cpu.calls import Kernel, KernelWriter
from jaxops.runtime.cpu.schedule import Schedule

_MAX_FIXED_ROW = 128  # the loop over a pixel's channels is so short that its length belongs in the code


def resize_kernel(problem: Problem, target: Target) -> Kernel:
    return write_kernel(best_plan(problem, target))


def write_kernel(plan: Plan) -> Kernel:
    phases, problem = plan.phases, plan.phases[0].problem
    *offsets, scratch_bytes = itertools.accumulate(plan.scratch_parts, initial=0)
    row_offsets, private_offsets = offsets[::2], offsets[1::2]
    result_bytes = math.prod(problem.output_shape) * problem.post_ops.dtype.itemsize
    cycles = plan.cycles + result_bytes / 64 * len(problem.post_ops.steps)
    schedule = Schedule.of(math.prod(plan.tiles), cycles, scratch_bytes, result_bytes)
    writer = KernelWriter(phases[0].target, schedule)
    store_result = _result_store(writer, plan)
    input_view = _input_view(writer, plan)

    for task in writer.code.range(writer.first_task, writer.stop_task):
        inputs, outputs = _locate_tile(writer, plan, task)
        source, source_box = input_view, inputs
        for number, phase in enumerate(phases):
            box = [outputs[axis] if axis in phase.axes else span for axis, span in enumerate(source_box)]
            if number == len(phases) - 1:
                result, store = source, store_result
            else:
                memory = writer.scratch + writer.constants.integer(row_offsets[number + 1])
                result = _scratch_view(writer, plan, number + 1, memory, box)
                store = _scratch_store(result)
            private = writer.scratch + writer.constants.integer(private_offsets[number])
            store = _rounding(phase, store)
            phase.emit(PhaseJob(writer, source, source_box, number == 0, box, store, private))
            source, source_box = result, box
    return writer.finish()


def _locate_tile(writer: KernelWriter, plan: Plan, task: Value) -> tuple[list[Span], list[Span]]:
    """The spans of the input and of the result that `task` covers."""
    inputs: list[Span] = []
    outputs: list[Span] = []
    for axis, size, tiles in reversed(list(zip(plan.grid.axes, plan.tile, plan.tiles, strict=True))):
        fixed = axis is plan.grid.row and axis.table is None and size <= _MAX_FIXED_ROW
        count = size if fixed else writer.constants.integer(size)
        if tiles == 1:
            output = Span(0, count, size, 0)
        else:
            divisor = writer.constants.integer(tiles)
            task, tile = task // divisor, task % divisor
            start = minimum(tile * count, writer.constants.integer(axis.output_length - size))
            output = Span(start, count, size, tile)
        outputs.insert(0, output)
        inputs.insert(0, _window(writer, axis, output) if axis.table else output)
    return inputs, outputs


def _window(writer: KernelWriter, axis: Axis, output: Span) -> Span:
    starts, count = axis.windows(output.planned_count)
    start = writer.constants.array(starts)[output.tile]
    return Span(start, writer.constants.integer(count), count, output.tile)


def _dense_view(writer: KernelWriter, origin: Pointer, lengths: Sequence[int], channels: int) -> View:
    strides = [math.prod(lengths[axis:]) * channels for axis in range(1, len(lengths))]
    return View(origin, list(map(writer.constants.integer, strides)))


def _input_view(writer: KernelWriter, plan: Plan) -> View:
    axes, origin = plan.grid.axes, writer.input(0, plan.phases[0].source_dtype)
    view = _dense_view(writer, origin, [axis.input_length for axis in axes], plan.grid.channels)
    positions = {
        number: writer.constants.array(axis.used_inputs)
        for number, axis in enumerate(axes)
        if axis.used_inputs is not None
    }
    return view._replace(positions=positions)


def _scratch_view(writer: KernelWriter, plan: Plan, reader: int, memory: Pointer, box: list[Span]) -> View:
    lengths = [*plan.boxes[reader][:-1], plan.row_stride(reader)]
    view = _dense_view(writer, memory.to(plan.phases[reader].source_dtype), lengths, 1)
    corner = view.row([-span.start for span in box[:-1]]) + box[-1].start * -plan.grid.channels
    return View(corner, view.strides)


def _rounding(phase: Phase, store: Store) -> Store:
    rounding = phase.rounding
    if rounding is None:
        return store
    return lambda row, column, sums: store(row, column, round_sums(sums, rounding))


def _scratch_store(view: View) -> Store:
    def store(row: Sequence[Index], column: Index, vector: Value) -> None:
        (view.row(row) + column).store(saturating_cast(vector, view.origin.dtype, bounded=True))

    return store


def _result_store(writer: KernelWriter, plan: Plan) -> Store:
    problem, grid = plan.phases[0].problem, plan.grid
    lengths = [axis.output_length for axis in grid.axes]
    view = _dense_view(writer, writer.result(problem.post_ops.dtype), lengths, grid.channels)
    loaders = [operand_loader(writer, problem, grid, number) for number in range(len(problem.operand_shapes))]

    def store(row: Sequence[Index], column: Index, vector: Value) -> None:
        resized = saturating_cast(problem.typed(vector), problem.dtype, bounded=problem.is_bounded)
        operands = [load(row, column, vector.lanes or 1) for load in loaders]
        (view.row(row) + column).store(emit_post_ops(problem.post_ops, [resized, *operands]))

    return store
