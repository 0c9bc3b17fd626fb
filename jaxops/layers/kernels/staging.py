"""Copies the input of a box to scratch as float32, with its padding, so that sums need no border cases."""

import math
from collections.abc import Sequence

from jaxops.codegen.conversions import convert
from jaxops.codegen.function import Index
from jaxops.codegen.values import BOOL, F32, Pointer, Value, maximum, minimum
from jaxops.layers.kernels.plan import Plan
from jaxops.layers.kernels.tensor import Stride, Tensor


def staged_bytes(plan: Plan) -> int:
    return 64 * (math.prod(plan.staged_shape) // 16 + 2) if plan.is_staged else 0


class Staging:
    """Must be made ahead of the loop over tasks, as it remembers where the padding is."""

    dtype = F32

    def __init__(self, plan: Plan, source: Tensor, scale: Tensor | None, memory: Pointer) -> None:
        self._plan, self._source, self._scale, code = plan, source, scale, memory.code
        planes, rows, columns, block = plan.staged_shape
        channel = Stride(block, 0 if plan.layer.is_lanewise else rows * columns * block, 1)
        strides = Stride(1, 0), channel, Stride(1, columns * block), Stride(1, block)
        self.tensor = Tensor(memory.to(self.dtype), strides, planes * block)
        self._filled_around = [code.variable(code.constant(-1)) for _ in range(4)]

    def stage(self, image: Index, corner: Sequence[Index], channels: tuple[Index, Index]) -> None:
        """`corner` is the input position of the box's first row and column, which may lie in the padding."""
        plan, code = self._plan, self.tensor.start.code
        (top, bottom), (left, right) = spans = [
            (maximum(code.value(-start), 0), minimum(code.value(length - start), extent))
            for start, length, extent in zip(
                corner, plan.layer.shape[2:], plan.staged_shape[1:3], strict=True
            )
        ]
        self._pad_around([edge for span in spans for edge in span])
        with code.when((top < bottom) & (left < right)):
            for channel in code.range(*channels, plan.staged_block):
                for row in code.range(top, bottom):
                    source = image, channel, corner[0] + row, corner[1] + left
                    start, room = self.tensor.at((0, channel, row, left)), plan.staged_shape[2] - left
                    self._copy_row(source, start, right - left, room)

    def _pad_around(self, edges: list[Value]) -> None:
        code, lanes = self.tensor.start.code, self._plan.target.lanes(F32)
        moved = code.constant(False, BOOL)
        for remembered, edge in zip(self._filled_around, edges, strict=True):
            moved |= remembered.value.differs(edge)
            remembered.value = edge
        rows, columns = self._plan.staged_shape[1:3]
        with code.when(moved & (edges[1] - edges[0] + edges[3] - edges[2] < rows + columns)):
            for start in code.range(0, math.prod(self._plan.staged_shape), lanes):
                (self.tensor.start + start).store(self._padding(lanes))

    def _padding(self, lanes: int) -> Value:
        return self.tensor.start.code.constant(self._plan.layer.padding_value, F32, lanes)

    def _copy_row(self, index: Sequence[Index], row: Pointer, pixels: Value, room: Value) -> None:
        """Copies `pixels` to a row that has `room` for that many or more."""
        plan, code, block = self._plan, row.code, self._plan.staged_block
        lanes = plan.target.lanes(F32)
        if block < lanes and not (plan.layer.is_lanewise or plan.layer.is_scaled):
            # The source has the same few channels side by side, so a row is one run of memory.
            source, count = self._source.at(index), pixels * block
            for is_long, size in ((count >= lanes, lanes), (count < lanes, 1)):
                with code.when(is_long):
                    for start in code.blocks(0, count, size):
                        (row + start).store(convert((source + start).load(size), F32))
            return
        for pixel in code.range(0, pixels):
            values = convert(self._source.load((*index[:3], index[3] + pixel), block), F32)
            if self._scale:
                values *= convert(self._scale.load((*index[:2], 0, 0), block), F32)
            (row + pixel * block).store(values)
