"""Copies the input of a box to scratch as float32, with its padding, so that sums need no border cases."""

import functools
import math
import operator
from collections.abc import Sequence

from jaxops.codegen.conversions import convert
from jaxops.codegen.function import Index
from jaxops.codegen.values import BOOL, F32, Pointer, Value, maximum, minimum
from jaxops.layers.kernels.plan import Plan
from jaxops.layers.kernels.tensor import Steps, Stride, Tensor, moved


def staged_bytes(plan: Plan) -> int:
    return 64 * (math.prod(plan.staged_shape) // 16 + 2) if plan.is_staged else 0


class Staging:
    """Must be made ahead of the loop over tasks, as it remembers where the padding is."""

    dtype = F32

    def __init__(self, plan: Plan, source: Tensor, loads: Steps | None, memory: Pointer) -> None:
        self._plan, self._source, self._loads, code = plan, source, loads, memory.code
        planes, *self._extents, block = plan.staged_shape
        plane, *steps = (math.prod(plan.staged_shape[axis:]) for axis in range(1, len(plan.staged_shape)))
        channel = Stride(block, 0 if plan.layer.is_lanewise else plane, 1)
        strides = Stride(1, 0), channel, *(Stride(1, step) for step in steps)
        self.tensor = Tensor(memory.to(self.dtype), strides, planes * block)
        self._filled_around = [code.variable(code.constant(-1)) for _ in range(2 * len(steps))]

    def stage(self, image: Index, corner: Sequence[Index], channels: tuple[Index, Index]) -> None:
        """`corner` is the input position of the box's first pixel, which may lie in the padding."""
        plan, code = self._plan, self.tensor.start.code
        spans = [
            (maximum(code.value(-start), 0), minimum(code.value(length - start), extent))
            for start, length, extent in zip(corner, plan.layer.shape[2:], self._extents, strict=True)
        ]
        self._pad_around(spans)
        left, right = spans[-1]
        with code.when(functools.reduce(operator.and_, (first < stop for first, stop in spans))):
            for channel in code.range(*channels, plan.staged_block):
                for row in code.nested(spans[:-1]):
                    source = image, channel, *moved(corner, *row, left)
                    start, room = self.tensor.at((0, channel, *row, left)), self._extents[-1] - left
                    self._copy_row(source, start, right - left, room)

    def _pad_around(self, spans: list[tuple[Value, Value]]) -> None:
        code, lanes = self.tensor.start.code, self._plan.target.lanes(F32)
        has_moved = code.constant(False, BOOL)
        for remembered, edge in zip(self._filled_around, sum(spans, ()), strict=True):
            has_moved |= remembered.value.differs(edge)
            remembered.value = edge
        inside = functools.reduce(operator.add, (stop - first for first, stop in spans))
        with code.when(has_moved & (inside < sum(self._extents))):
            for start in code.range(0, math.prod(self._plan.staged_shape), lanes):
                (self.tensor.start + start).store(self._padding(lanes))

    def _padding(self, lanes: int) -> Value:
        return self.tensor.start.code.constant(self._plan.layer.padding_value, F32, lanes)

    def _load(self, index: Sequence[Index], channels: int) -> Value:
        values = self._source.load(index, channels)
        return self._loads.apply(values, index) if self._loads else values

    def _copy_row(self, index: Sequence[Index], row: Pointer, pixels: Value, room: Value) -> None:
        """Copies `pixels` to a row that has `room` for that many or more."""
        plan, code, block = self._plan, row.code, self._plan.staged_block
        lanes = plan.target.lanes(F32)
        if block < lanes and not (plan.layer.is_lanewise or self._loads):
            # The source has the same few channels side by side, so a row is one run of memory.
            source, count = self._source.at(index), pixels * block
            for is_long, size in ((count >= lanes, lanes), (count < lanes, 1)):
                with code.when(is_long):
                    for start in code.blocks(0, count, size):
                        (row + start).store(convert((source + start).load(size), F32))
            return
        for pixel in code.range(0, pixels):
            (row + pixel * block).store(convert(self._load(moved(index, pixel), block), F32))
