"""`Frame`: which axes of an array in the user's program are the batch, channels, height and width."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fusion_rules.graph import views
from fusion_rules.graph.graph import Node
from fusion_rules.graph.shapes import long_axes
from jaxops.layers.geometry import Shape, as_operand, operand_shape
from layouts import Layout
from layouts.primitive import apply_reorder

CHANNELS_LAST, CHANNELS_FIRST = Layout("byxf"), Layout("bfyx")


class Frame(NamedTuple):
    """For each axis of the array, its length and its logical axis. Those of length 1 need have none."""

    lengths: tuple[int, ...]
    axes: tuple[int | None, ...]

    @classmethod
    def as_it_is(cls, lengths: tuple[int, ...]) -> Frame:
        """For an array outside any region, whose axes need no meaning."""
        return cls(lengths, (None,) * len(lengths))

    @property
    def shape(self) -> Shape:
        lengths = dict(zip(self.axes, self.lengths, strict=True))
        return lengths.get(0, 1), lengths.get(1, 1), lengths.get(2, 1), lengths.get(3, 1)

    @property
    def long_axes(self) -> list[int | None]:
        return [self.axes[axis] for axis in long_axes(self.lengths)]

    @property
    def order(self) -> Layout | None:
        """The plain layout that the array is in, if it is one that kernels read."""
        for layout in (CHANNELS_LAST, CHANNELS_FIRST):
            if self.long_axes == [axis for axis, _ in layout.physical_axes if self.shape[axis] != 1]:
                return layout
        return None

    @property
    def has_layouts(self) -> bool:
        """With one channel or one pixel, blocks would only add spare lanes."""
        return self.order is not None and self.shape[1] > 1 and self.shape[2:] != (1, 1)

    def matches(self, other: Frame) -> bool:
        return (self.shape, self.long_axes) == (other.shape, other.long_axes)

    def with_lengths(self, lengths: Sequence[int]) -> Frame:
        return Frame(tuple(lengths), self.axes)

    def after(self, node: Node) -> Frame | None:
        """The frame of the result of a node that only transposes this array or changes its unit axes."""
        moved = views.moved_axes(node)
        if moved is None or node.output.size != node.inputs[0].size:
            return None
        axes = {after: self.axes[before] for before, after in moved.items()}
        return Frame(node.output.shape, tuple(map(axes.get, range(node.output.ndim))))

    def pack(self, x: Any, layout: Layout) -> Any:
        """The array in `layout`, with zeros in the spare lanes."""
        assert self.order is not None
        plain = x.reshape(self.order.physical_shape(self.shape))
        return plain if layout == self.order else apply_reorder(plain, self.order, layout, self.shape)

    def pack_operand(self, x: Any, layout: Layout) -> Any:
        """Likewise for an array that is broadcast, and so keeps its axes of length 1. NumPy stays NumPy."""
        is_whole = operand_shape(self.shape, layout) == layout.physical_shape(self.shape)
        if is_whole and self.shape[2:] != (1, 1) and not isinstance(x, np.ndarray):
            return self.pack(x, layout)
        by_logical_axis = sorted(range(len(self.long_axes)), key=lambda axis: self.long_axes[axis] or 0)
        squeezed = x.reshape([length for length in self.lengths if length != 1])
        return as_operand(squeezed.transpose(by_logical_axis).reshape(self.shape), layout)

    def unpack(self, data: Any, layout: Layout) -> Any:
        assert self.order is not None
        plain = data if layout == self.order else apply_reorder(data, layout, self.order, self.shape)
        return plain.reshape(self.lengths)
