"""Writes the resize kernel: a block finds its tile, and takes it through the phases."""

from collections.abc import Sequence

import numpy as np

from jaxops.codegen.conversions import saturating_cast
from jaxops.codegen.values import Value, minimum
from jaxops.resizing.kernels.cuda.memory import Array, Lanes, split_index
from jaxops.resizing.kernels.cuda.phase import Store, emit_phase
from jaxops.resizing.kernels.cuda.plan import Plan
from jaxops.resizing.kernels.cuda.result import emit_realignment, finishing_store
from jaxops.runtime.cuda.device import Gpu, Kernel, KernelWriter


def write_kernel(plan: Plan, gpu: Gpu, writer_type: type[KernelWriter] = KernelWriter) -> Kernel:
    writer = writer_type(gpu, plan.launch, 1 + len(plan.problem.operand_shapes))
    corner, outputs = _locate_tile(writer, plan)
    source = Array(writer.input(0, plan.dtypes[0]), plan.input_shape)
    result = Array(writer.result(plan.dtypes[-1]), plan.output_shape)
    for number, phase in enumerate(plan.phases):
        corner = [outputs[axis] if axis in phase.axes else start for axis, start in enumerate(corner)]
        destination = result
        if number < len(plan.shared_shapes):
            start = writer.shared() + plan.shared_halves[0] * (number % 2)
            destination = Array(start.to(plan.dtypes[number + 1]), plan.shared_shapes[number], corner)
        is_last = number == len(plan.phases) - 1
        store = finishing_store(writer, plan, destination) if is_last else _passing_store(destination)
        emit_phase(writer, plan, number, source, corner, store)
        if destination is not result:
            writer.barrier()
        source = destination
    if plan.realigns:
        emit_realignment(writer, plan, source, outputs, result)
    return writer.finish()


def _locate_tile(writer: KernelWriter, plan: Plan) -> tuple[list[Value], list[Value]]:
    """The first input and the first output of this block. The last tile may overlap its neighbour."""
    inputs, outputs, dtype = [], [], plan.index_dtype
    tiles = split_index(writer.block().resized(dtype), plan.tiles)
    for number, (axis, size, tile) in enumerate(zip(plan.grid.axes, plan.tile, tiles, strict=True)):
        is_row = number == plan.grid.row_axis
        channels = plan.grid.channels if is_row else 1
        outputs.append(minimum(tile * size, axis.output_length - size) * channels)
        if axis.table is None:
            inputs.append(outputs[-1])
            continue
        starts = axis.windows(size)[0].astype(np.int64) * channels
        starts -= starts % (plan.input_alignment if is_row else 1)
        starts = np.minimum(starts, plan.input_shape[number] - plan.boxes[0][number]).astype(dtype)
        inputs.append(writer.table(starts)[tile] if len(starts) > 1 else tile.like(starts[0]))
    return inputs, outputs


def _passing_store(destination: Array) -> Store:
    def store(coordinates: Sequence[Value], lanes: Lanes) -> None:
        narrowed = [saturating_cast(x, destination.dtype, bounded=True) for x in lanes]
        destination.store(destination.locate(coordinates), narrowed)

    return store
