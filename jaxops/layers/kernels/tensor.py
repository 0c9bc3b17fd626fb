"""An array in generated code, addressed by logical indices in any layout."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from jaxops.codegen.function import Index
from jaxops.codegen.values import F32, I32, I64, U64, Pointer, Value
from jaxops.core.counts import round_up
from jaxops.core.post_ops import PostOps
from jaxops.layers.geometry import WORD, Shape, operand_shape
from jaxops.layers.kernels.requantizing import emit_requantizing
from layouts.layout import Layout, PhysicalAxis


class Stride(NamedTuple):
    """Of one logical axis, which may be split into blocks."""

    block: int
    between_blocks: int
    within_block: int = 0

    def offset(self, index: Index) -> Index:
        if self.block == 1:
            return index * self.between_blocks if self.between_blocks else 0
        if isinstance(index, Value):
            index = index.view(U64)  # so that dividing is shifting
        offset = index // self.block * self.between_blocks + index % self.block * self.within_block
        return offset.view(I64) if isinstance(offset, Value) else offset


class Tensor(NamedTuple):
    start: Pointer
    strides: tuple[Stride, ...]
    channels: int  # that exist in memory, spare lanes included

    @classmethod
    def of(cls, start: Pointer, shape: Shape, layout: Layout, physical: Sequence[int] = ()) -> Self:
        """`physical` is for an operand, whose axes of length 1 have no spare lanes."""
        physical = physical or layout.physical_shape(shape)
        steps = {each: math.prod(physical[number + 1 :]) for number, each in enumerate(layout.physical_axes)}
        strides = []
        for axis, length in enumerate(shape):
            block = layout.blocks.get(axis, 1)
            stride = Stride(block, steps[PhysicalAxis(axis)], steps.get(PhysicalAxis(axis, block), 0))
            strides.append(stride if length > 1 else Stride(1, 0))  # so that an axis of length 1 broadcasts
        return cls(start, tuple(strides), round_up(shape[1], layout.blocks.get(1, 1)))

    def as_words(self) -> "Tensor":
        """8-bit data whose channels lie side by side in fours, with each four as one channel."""
        batch, channel, *others = self.strides
        if channel.block > 1:
            channel = Stride(channel.block // WORD, channel.between_blocks // WORD, 1)
        batch, *others = (
            Stride(each.block, each.between_blocks // WORD, each.within_block // WORD)
            for each in (batch, *others)
        )
        return Tensor(self.start.to(I32), (batch, channel, *others), self.channels // WORD)

    def at(self, index: Sequence[Index]) -> Pointer:
        pointer = self.start
        for stride, position in zip(self.strides, index, strict=True):
            pointer += stride.offset(position)
        return pointer

    def pixel_offset(self, *position: Index) -> Index:
        """Along the last few axes."""
        return sum(map(Stride.offset, self.strides[-len(position) :], position))

    def load(self, index: Sequence[Index], lanes: int) -> Value:
        """Consecutive channels. Those past the last are zero."""
        if self.channels % lanes == 0:
            return self.at(index).load(lanes)
        return self.at(index).load_masked(self._present(index[1], lanes))

    def store(self, index: Sequence[Index], vector: Value) -> None:
        lanes, pointer, code = vector.lanes or 1, self.at(index), self.start.code
        if self.channels % lanes == 0:
            pointer.store(vector)
        elif vector.dtype == F32:
            pointer.store_masked(vector, self._present(index[1], lanes))
        else:
            # LLVM turns a masked store of one narrowed integer into a store of the wide one.
            is_whole = code.value(index[1]) <= self.channels - lanes
            for condition, count in ((is_whole, lanes), (~is_whole, self.channels % lanes)):
                with code.when(condition):
                    pointer.store(vector.head(count))

    def _present(self, channel: Index, lanes: int) -> Value:
        code = self.start.code
        return code.vector(range(lanes), I32) < code.value(self.channels - channel).resized(I32)


class Steps:
    """Loads or post-ops, with the operands that they broadcast against an array in `layout`."""

    def __init__(
        self, steps: PostOps, starts: Sequence[Pointer], shapes: Sequence[Shape], layout: Layout
    ) -> None:
        self._steps = steps
        self._operands = [
            (Tensor.of(start, shape, layout, operand_shape(shape, layout)), shape[1] > 1)
            for start, shape in zip(starts, shapes, strict=True)
        ]

    def apply(self, channels: Value, index: Sequence[Index]) -> Value:
        lanes = channels.lanes or 1
        operands = [
            each.load(index, lanes) if varies else each.at(index).load() for each, varies in self._operands
        ]
        return emit_requantizing(self._steps, [channels, *operands])


def moved(index: Sequence[Index], *steps: Index) -> list[Index]:
    """`index` with `steps` added along its last axes."""
    kept = len(index) - len(steps)
    return [*index[:kept], *(at + step for at, step in zip(index[kept:], steps, strict=True))]


def unraveled(number: Index, lengths: Sequence[int]) -> list[Index]:
    """The index of the element with this number, in an array of these lengths."""
    first, *others = (number // math.prod(lengths[axis + 1 :]) for axis in range(len(lengths)))
    return [first, *(each % length for each, length in zip(others, lengths[1:], strict=True))]
