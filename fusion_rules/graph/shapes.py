"""Arithmetic on shapes, whose lengths may be symbolic."""

from collections.abc import Mapping
from typing import Any

import jax


def long_axes(shape: tuple[Any, ...]) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length != 1]


def shape_with(lengths: Mapping[int, Any], rank: int) -> tuple[Any, ...]:
    """The shape with these lengths along these axes, and 1 along the others."""
    return tuple(lengths.get(axis, 1) for axis in range(rank))


def placed(x: Any, axes: Mapping[int, int], rank: int) -> Any:
    """`x`, which is longer than 1 only along the keys of `axes`, with those axes moved to their values."""
    lengths = {after: x.shape[before] for before, after in axes.items()}
    if len(long_axes(x.shape)) > 1:
        x = x.transpose(sorted(range(x.ndim), key=lambda axis: axes.get(axis, -1)))
    return x.reshape(shape_with(lengths, rank))


def is_at_most(small: Any, large: Any) -> bool:
    """False if either is symbolic."""
    return not any(map(jax.export.is_symbolic_dim, (small, large))) and small <= large
