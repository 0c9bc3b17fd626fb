"""Writes the reorder kernel: each box is a nest of loops around one tile."""

import functools
import itertools
import math
from collections.abc import Sequence

from jaxops.codegen.targets import Target
from jaxops.codegen.values import unsigned
from jaxops.reordering.boxes import Box
from jaxops.reordering.tile import Tile, choose_tile, emit_tile
from jaxops.runtime.cpu.calls import Kernel, KernelWriter
from jaxops.runtime.cpu.nest import Loop, Nest
from jaxops.runtime.cpu.schedule import Schedule

_RUN_BYTES = 1024  # a task reads and writes runs of at least this length, which the prefetcher can follow
_BYTES_PER_CYCLE = 8


def reorder_kernel(boxes: Sequence[Box], itemsize: int, target: Target) -> Kernel:
    dtype = unsigned(itemsize)
    tiles = [choose_tile(box, target.lanes(dtype)) for box in boxes]
    nests = [_nest(box, tile, itemsize) for box, tile in zip(boxes, tiles, strict=True)]
    firsts = list(itertools.accumulate((nest.tasks for nest in nests), initial=0))
    result_bytes = itemsize * sum(math.prod(digit.length for digit in box.digits) for box in boxes)
    writer = KernelWriter(target, Schedule.of(firsts[-1], result_bytes / _BYTES_PER_CYCLE, 0, result_bytes))
    source, result = writer.input(0, dtype), writer.result(dtype)
    for task in writer.code.range(writer.first_task, writer.stop_task):
        for box, tile, nest, first in zip(boxes, tiles, nests, firsts, strict=False):
            with writer.code.when((task >= first) & (task < first + nest.tasks)):
                pointers = source + box.source_start, result + box.target_start
                nest.emit(task - first, pointers, functools.partial(emit_tile, box, tile))
    return writer.finish()


def _nest(box: Box, tile: Tile, itemsize: int) -> Nest:
    loops = []
    for (length, *strides, _), extent in zip(box.digits, tile.extents, strict=True):
        count = min(math.ceil(length / extent), math.ceil(_RUN_BYTES / (min(strides) * extent * itemsize)))
        loops.append(Loop(length, tuple(strides), extent, extent * count))
    return Nest(loops, math.prod(tile.extents) * itemsize)
