"""Looks through the reshapes and broadcasts by which an operand reaches an op."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fusion_rules.graph.graph import Node, Value
from fusion_rules.graph.shapes import long_axes, shape_with
from jaxops.core.casting import is_float

_MAX_REDONE_OPS = 4


def is_retyping(node: Node) -> bool:
    """Whether `node` changes at most a weak type."""
    return node.name in ("convert_element_type", "copy") and node.inputs[0].dtype == node.output.dtype


def before_retyping(value: Value) -> Value:
    while value.producer and is_retyping(value.producer):
        value = value.producer.inputs[0]
    return value


def spreads_in_order(node: Node) -> bool:
    """Whether `node` is a `broadcast_in_dim` that does not also transpose."""
    if node.name != "broadcast_in_dim":
        return False
    places = [node.params["broadcast_dimensions"][axis] for axis in long_axes(node.inputs[0].shape)]
    return places == sorted(places)


def is_reshape(node: Node) -> bool:
    """Whether `node` at most renumbers elements, which costs nothing."""
    if is_retyping(node):
        return True
    if spreads_in_order(node):
        return node.inputs[0].size == node.output.size
    return node.name == "squeeze" or (node.name == "reshape" and node.params["dimensions"] is None)


def is_broadcast(value: Value) -> bool:
    """Whether `value` repeats the elements of a smaller one."""
    node = value.producer
    return node is not None and spreads_in_order(node) and not is_reshape(node)


def elementwise_sources(value: Value) -> Iterator[Node]:
    """The few elementwise ops of one array that lead to `value`, last first. A kernel may redo these."""
    for _ in range(_MAX_REDONE_OPS):
        node = value.producer
        arrays = [each for each in node.inputs if not each.is_literal] if node else []
        if not (node and node.post_ops and value.ndim and len(arrays) == 1):
            return
        yield node
        (value,) = arrays


def moved_axes(node: Node) -> dict[int, int] | None:
    """Where each axis longer than 1 goes, if `node` only transposes, broadcasts or changes unit axes."""
    if not node.inputs or len(node.outputs) != 1:
        return None
    before, after = node.inputs[0].shape, node.output.shape
    if node.name == "transpose":
        return {axis: list(node.params["permutation"]).index(axis) for axis in long_axes(before)}
    if node.name == "broadcast_in_dim":
        return {axis: int(node.params["broadcast_dimensions"][axis]) for axis in long_axes(before)}
    if is_reshape(node) and [before[a] for a in long_axes(before)] == [after[a] for a in long_axes(after)]:
        return dict(zip(long_axes(before), long_axes(after), strict=True))
    return None


def viewed_axes(node: Node) -> dict[int, int] | None:
    """As `moved_axes`, if `node` keeps the order of the axes, or only casts to a wider float."""
    if node.name == "convert_element_type" and is_float(node.inputs[0].dtype):
        is_exact = holds_every_value(node.inputs[0].dtype, node.output.dtype)
        return {axis: axis for axis in long_axes(node.output.shape)} if is_exact else None
    moved = moved_axes(node)
    return moved if moved is not None and list(moved.values()) == sorted(moved.values()) else None


def holds_every_value(source: np.dtype, target: np.dtype) -> bool:
    """Whether `target` is a float type that a cast from `source` loses nothing in."""
    if not is_float(target):
        return False
    if is_float(source):
        return source == target or 1 < source.itemsize < target.itemsize
    return source.kind == "b" or (
        source.kind in "iu" and np.iinfo(source).bits <= jnp.finfo(target).nmant + 1
    )


class Operand(NamedTuple):
    """A value before it was broadcast. Reshaped to `shape`, it broadcasts as the operand did."""

    source: Value
    shape: tuple[Any, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype

    @property
    def axes(self) -> list[int]:
        """The axes along which the operand can vary."""
        return long_axes(self.shape)

    @property
    def constant(self) -> np.ndarray | None:
        contents = self.source.constant
        return None if contents is None else contents.reshape(self.shape)

    def array(self) -> Any:
        """In a replacement, where `source` is an array, the operand itself."""
        source: Any = self.source
        return source.reshape(self.shape if self.axes else ())


def unbroadcast(value: Value, rank: int) -> Operand:
    """`value` as an operand of an elementwise op of this rank."""
    axes = {axis: axis + rank - value.ndim for axis in long_axes(value.shape)}
    while (node := value.producer) and (moved := moved_axes(node)) is not None:
        if not is_reshape(node) and not spreads_in_order(node):
            break
        value, axes = node.inputs[0], {before: axes[after] for before, after in moved.items()}
    lengths = {final: value.shape[axis] for axis, final in axes.items()}
    return Operand(value, shape_with(lengths, rank))


def uniform_value(value: Value) -> Any:
    """The one number that fills a constant value, or None."""
    contents = unbroadcast(value, value.ndim).constant
    if contents is None or not contents.size or np.any(contents != contents.flat[0]):
        return None
    return contents.flat[0].item()
