"""Follows a value's axes through views, so that a pattern never takes a row for a column."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fusion_rules.graph.graph import Node, Value
from fusion_rules.graph.shapes import long_axes, shape_with
from fusion_rules.graph.views import Operand, viewed_axes


@dataclass(frozen=True)
class Placed:
    """A capture. Two are equal if they hold the same elements at the same places."""

    identity: tuple[Any, ...]
    operand: Value | Operand = field(compare=False)


class Place(NamedTuple):
    """Where a value lies in the elementwise expression that reads it."""

    frame: tuple[Any, ...]  # the shape of the expression's result
    axes: dict[int, int]  # the frame's axis for each of the value's that is longer than 1
    may_repeat: bool = False  # whether the reader's result keeps its shape without a broadcast of this value

    @classmethod
    def of_result(cls, value: Value) -> Place:
        return cls(value.shape, {axis: axis for axis in long_axes(value.shape)})

    def of_operand(self, reader: Node, value: Value) -> Place:
        if not reader.post_ops:
            return Place.of_result(value)
        offset = reader.output.ndim - value.ndim
        axes = {axis: self.axes[axis + offset] for axis in long_axes(value.shape)}
        sources = [_source(each) for each in reader.inputs if not each.is_constant]
        return Place(self.frame, axes, any(each.size == reader.output.size for each in sources))

    def of_reduced(self, reduction: Node) -> Place | None:
        """That of the operand, if it fills the frame and the axes that it keeps are where they were."""
        shape, lengths = reduction.inputs[0].shape, [length for length in self.frame if length != 1]
        if [length for length in shape if length != 1] != lengths:
            return None
        axes = dict(zip(long_axes(shape), long_axes(self.frame), strict=True))
        kept = [place for axis, place in axes.items() if axis not in reduction.params["axes"]]
        return Place(self.frame, axes) if kept == list(self.axes.values()) else None

    def behind(self, value: Value) -> Iterator[tuple[list[Node], Value, Place]]:
        """`value` and each value that it is a view of, with the views between and its place."""
        views: list[Node] = []
        yield views, value, self
        while (node := value.producer) and (moved := viewed_axes(node)) is not None:
            if node.inputs[0].size != value.size and not self.may_repeat:
                return
            self = self._replace(axes={before: self.axes[after] for before, after in moved.items()})
            views, value = [node, *views], node.inputs[0]
            yield views, value, self

    def is_as_written(self, value: Value) -> bool:
        """Whether `value` fills the frame, or lies where NumPy's broadcasting would put it."""
        offset = len(self.frame) - value.ndim
        is_aligned = all(place == axis + offset for axis, place in self.axes.items())
        return is_aligned or len(self.axes) == len(long_axes(self.frame))

    def admits(self, node: Node) -> bool:
        """A replacement could not tell along which axes to put the result of any other op."""
        return bool(node.post_ops) or self.is_as_written(node.output)

    def capture(self, value: Value) -> Placed:
        shape = shape_with({place: value.shape[axis] for axis, place in self.axes.items()}, len(self.frame))
        _, source, place = list(self._replace(may_repeat=True).behind(value))[-1]
        is_in_place = shape == value.shape or not value.ndim
        identity = source, place.axes, shape, value.dtype
        return Placed(identity, value if is_in_place else Operand(value, shape))


def _source(value: Value) -> Value:
    while value.producer and viewed_axes(value.producer) is not None:
        value = value.producer.inputs[0]
    return value
