"""Writes a kernel that runs `PostOps` on its own, over arrays that broadcast as in NumPy."""

import math
from collections.abc import Sequence

import numpy as np

from jaxops.codegen.post_op_emitter import emit_post_ops
from jaxops.codegen.targets import Target
from jaxops.codegen.values import Pointer
from jaxops.core.counts import power_of_two_within
from jaxops.core.post_ops import PostOps
from jaxops.runtime.cpu.calls import Kernel, KernelWriter
from jaxops.runtime.cpu.nest import Loop, Nest
from jaxops.runtime.cpu.schedule import Schedule


def elementwise_kernel(post_ops: PostOps, shapes: Sequence[tuple[int, ...]], target: Target) -> Kernel:
    shape = np.broadcast_shapes(*shapes)
    (length, strides), *outer = _merged_axes([shape, *shapes])
    dtypes = (post_ops.dtype, *post_ops.input_dtypes)
    lanes = min(
        target.vector_bytes // min(2, *(each.itemsize for each in dtypes)), power_of_two_within(length)
    )
    loops = [Loop(length, strides, lanes, lanes), *(Loop(*axis, 1, 1) for axis in outer)]
    nest = Nest(loops, lanes * max(each.itemsize for each in dtypes))
    result_bytes = math.prod(shape) * post_ops.dtype.itemsize
    cycles = result_bytes / 8 + math.prod(shape) * len(post_ops.steps) / 16
    writer = KernelWriter(target, Schedule.of(nest.tasks, cycles, 0, result_bytes))

    def tile(result: Pointer, *inputs: Pointer) -> None:
        steps = zip(inputs, strides[1:], strict=True)
        vectors = [each.load(lanes) if stride else each.load().splat(lanes) for each, stride in steps]
        result.store(emit_post_ops(post_ops, vectors))

    pointers = [writer.result(post_ops.dtype), *map(writer.input, range(len(shapes)), post_ops.input_dtypes)]
    for task in writer.code.range(writer.first_task, writer.stop_task):
        nest.emit(task, pointers, tile)
    return writer.finish()


def inner_length(shapes: Sequence[tuple[int, ...]]) -> int:
    """The length of the kernel's innermost loop, which bounds the width of its vectors."""
    return _merged_axes([np.broadcast_shapes(*shapes), *shapes])[0][0]


def _merged_axes(shapes: Sequence[tuple[int, ...]]) -> list[tuple[int, tuple[int, ...]]]:
    """The fewest axes that cover the first shape, innermost first: a length, and each array's stride."""
    axes = [(1, (1,) + (0,) * (len(shapes) - 1))] if math.prod(shapes[0]) == 1 else []
    for back, length in enumerate(reversed(shapes[0]), 1):
        if length == 1:
            continue
        strides = tuple(
            math.prod(shape[len(shape) - back + 1 :]) if back <= len(shape) and shape[-back] > 1 else 0
            for shape in shapes
        )
        if axes and strides == tuple(axes[-1][0] * stride for stride in axes[-1][1]):
            axes[-1] = (axes[-1][0] * length, axes[-1][1])
        else:
            axes.append((length, strides))
    return axes
