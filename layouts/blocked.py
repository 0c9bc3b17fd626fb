"""`Blocked`: physical data, with the layout and logical shape that give it meaning."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from layouts.arrays import as_array
from layouts.layout import Layout, as_layout, logical_order


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, init=False, repr=False, eq=False)
class Blocked:
    """An array stored in a layout. `pack` makes one; the constructor wraps data that is already packed.

    Attributes:
      data: the physical array, and the only pytree leaf. vmap and scan stack along extra leading axes.
      layout: its `Layout`.
      shape: the logical (b, f, y, x) or (b, f, z, y, x) shape, without those extra axes.
      source: the plain order that `unpack` gives by default. The constructor's default is the logical one.
    """

    data: jax.Array
    layout: Layout
    shape: tuple[Any, ...]
    source: Layout

    def __init__(self, data: Any, layout: str, shape: Any, source: str | None = None) -> None:
        try:
            shape = tuple(n if jax.export.is_symbolic_dim(n) else operator.index(n) for n in shape)
        except TypeError:
            raise TypeError(f"shape={shape!r} must be a sequence of integers, in (b, f, ...) order") from None
        require_rank("shape is", shape)
        if any(isinstance(length, int) and length < 0 for length in shape):
            raise ValueError(f"shape={shape} has a negative length; give the logical length of every axis")
        layout = as_layout("layout", layout, rank=len(shape))
        source = as_layout("source", source or logical_order(len(shape)), plain=True, rank=len(shape))
        if not isinstance(data, jax.ShapeDtypeStruct):
            data = as_array("data", data)
        vars(self).update(data=data, layout=layout, shape=shape, source=source)
        self.check("data", stacks=True)

    @classmethod
    def unchecked(cls, data: Any, layout: Layout, shape: tuple[Any, ...], source: Layout) -> Blocked:
        """The constructor without its checks and conversions."""
        blocked = object.__new__(cls)
        vars(blocked).update(data=data, layout=layout, shape=shape, source=source)
        return blocked

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the data."""
        return self.data.dtype

    @property
    def ndim(self) -> int:
        """The number of logical axes: 4 or 5."""
        return len(self.shape)

    def check(self, name: str, *, stacks: bool = False) -> None:
        """Raises unless the data fits the layout, which a pytree map can undo.

        The error calls the array `name`. `stacks` allows extra leading axes.
        """
        actual, rank = self.data.shape, len(self.layout.physical_axes)
        if len(actual) < rank and any(length is None for length in self.shape):
            raise ValueError(
                f"{name} has physical shape {actual}, but {self.layout} has {rank} physical axes; "
                "vmap and scan can only map over a stack of Blocked, such as jax.vmap(pack) returns"
            )
        if actual[-rank:] != (expected := self.layout.physical_shape(self.shape)):
            raise ValueError(
                f"{name} has physical shape {actual}, but logical shape {self.shape} in {self.layout} "
                f"needs {expected}; build it with layouts.pack"
            )
        if len(actual) > rank and not stacks:
            raise ValueError(
                f"{name} is a stack of {actual[:-rank]} Blocked arrays; map over it with jax.vmap"
            )

    def __repr__(self) -> str:
        if not hasattr(self.data, "dtype") or any(length is None for length in self.shape):
            return f"Blocked({self.data!r}, {self.layout})"
        logical, physical = (",".join(map(str, shape)) for shape in (self.shape, self.data.shape))
        return f"Blocked({self.dtype}[{logical}] in {self.layout}, stored as [{physical}])"

    # Only the lengths of blocked axes are static, so that shard_map can split the others.
    def tree_flatten(self) -> tuple[tuple[Any], Any]:
        blocked_lengths = tuple([self.shape[axis] for axis in self.layout.blocks])
        return (self.data,), (self.layout, blocked_lengths, self.source)

    def tree_flatten_with_keys(self) -> tuple[tuple[Any], Any]:
        return ((jax.tree_util.GetAttrKey("data"), self.data),), self.tree_flatten()[1]

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> Blocked:
        (layout, blocked_lengths, source), (data,) = static, leaves
        shape: list[Any] = [None] * layout.rank
        physical, rank = getattr(data, "shape", ()), len(layout.physical_axes)
        if isinstance(physical, tuple) and len(physical) >= rank:
            for (axis, _), length in zip(layout.physical_axes, physical[-rank:], strict=True):
                shape[axis] = length
        for axis, length in zip(layout.blocks, blocked_lengths, strict=True):
            shape[axis] = length
        return cls.unchecked(data, layout, tuple(shape), source)


def require_rank(subject: str, shape: tuple[Any, ...]) -> None:
    if len(shape) not in (4, 5):
        raise ValueError(
            f"{subject} {shape}, but layouts have 4 axes (b, f, y, x) or 5 (b, f, z, y, x); "
            "add axes of length 1 for those that are missing"
        )
