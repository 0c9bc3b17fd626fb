"""A nest of strided loops around one tile of code, cut into tasks."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxops.codegen.values import Pointer, Value, minimum
from jaxops.core.counts import ceil_div

_TASK_BYTES = 16384


class Loop(NamedTuple):
    """Covers `length` steps in tiles of `extent`. One task takes `chunk` steps, a multiple of that."""

    length: int
    strides: tuple[int, ...]  # for each pointer, in elements
    extent: int
    chunk: int

    @property
    def tasks(self) -> int:
        return ceil_div(self.length, self.chunk)


class Nest:
    """`loops` are innermost first. Their chunks grow, in that order, until a task is worth handing out."""

    def __init__(self, loops: Sequence[Loop], tile_bytes: int) -> None:
        size = tile_bytes * math.prod(loop.chunk // loop.extent for loop in loops)
        self._loops = []
        for loop in loops:
            count = min(loop.tasks, ceil_div(_TASK_BYTES, size))
            size *= count
            if loop.extent < loop.length:
                self._loops.append(loop._replace(chunk=loop.chunk * count))
        self.tasks = math.prod(loop.tasks for loop in self._loops)

    def emit(self, task: Value, pointers: Sequence[Pointer], tile: Callable[..., None]) -> None:
        """Calls `tile` with the pointers moved to each tile of `task`."""
        starts = []
        for loop in self._loops:
            starts.append(task % loop.tasks * loop.chunk)
            task //= loop.tasks

        def walk(depth: int, outer: Sequence[Pointer]) -> None:
            if depth < 0:
                return tile(*outer)
            (length, strides, extent, chunk), start = self._loops[depth], starts[depth]
            for index in task.code.range(start, minimum(start + chunk, length), extent):
                # The last tile overlaps its neighbour, and writes some of the same values again.
                place = minimum(index, length - extent) if length % extent else index
                walk(depth - 1, [each + place * stride for each, stride in zip(outer, strides, strict=True)])

        walk(len(starts) - 1, pointers)
