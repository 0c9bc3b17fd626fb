"""The meaning of a reorder: pads, reshapes and transposes. NumPy input gives a NumPy result.

Axes before those of the layout are carried along, which is how vmap sees a reorder.
"""

from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from layouts.layout import Layout, PhysicalAxis


def to_physical(x: Any, layout: Layout, unsplit: Collection[int] = ()) -> Any:
    """From logical order. The `unsplit` axes have length 1 and get one lane, so that they broadcast."""
    stack, shape = x.shape[: -layout.rank], x.shape[-layout.rank :]
    sizes = {axis: 1 if axis in unsplit else size for axis, size in layout.blocks.items()}
    counts = [(length + sizes.get(axis, 1) - 1) // sizes.get(axis, 1) for axis, length in enumerate(shape)]
    spare = [counts[axis] * sizes.get(axis, 1) - length for axis, length in enumerate(shape)]
    if any(count != 0 for count in spare):
        pad: Any = np.pad if isinstance(x, np.ndarray) else jnp.pad
        x = pad(x, [(0, 0)] * len(stack) + [(0, count) for count in spare])
    for axis in sorted(sizes, reverse=True):  # JAX follows an explicit sharding through one split at a time.
        place = len(stack) + axis
        x = x.reshape(*x.shape[:place], counts[axis], sizes[axis], *x.shape[place + 1 :])
    return _permute(x, _split_axes(layout), layout.physical_axes)


def to_logical(data: Any, layout: Layout, shape: Sequence[Any]) -> Any:
    x = _permute(data, layout.physical_axes, _split_axes(layout))
    for axis in sorted(layout.blocks):
        place = data.ndim - len(layout.physical_axes) + axis
        x = x.reshape(*x.shape[:place], x.shape[place] * x.shape[place + 1], *x.shape[place + 2 :])
    return x[(..., *map(slice, shape))] if layout.ragged_axes(shape) else x


def reordered(data: Any, source: Layout, target: Layout, shape: Sequence[Any]) -> Any:
    return to_physical(to_logical(data, source, shape), target)


def real_lanes(layout: Layout, shape: Sequence[Any]) -> Any:
    """A mask that broadcasts to the physical shape and is False in spare lanes. None if there are none."""
    ragged = layout.ragged_axes(shape)
    if not ragged:
        return None
    lengths = [length if axis in ragged else 1 for axis, length in enumerate(shape)]
    ones: Any = np.ones if all(isinstance(length, int) for length in lengths) else jnp.ones
    return to_physical(ones(lengths, bool), layout, layout.blocks.keys() - ragged)


def _split_axes(layout: Layout) -> list[PhysicalAxis]:
    """The physical axes in logical order, with the lanes of an axis just after its blocks."""
    return sorted(layout.physical_axes, key=lambda each: (each.axis, each.lanes or 0))


def _permute(x: Any, before: Sequence[PhysicalAxis], after: Sequence[PhysicalAxis]) -> Any:
    stacked = x.ndim - len(before)
    return x.transpose(*range(stacked), *(stacked + before.index(each) for each in after))
