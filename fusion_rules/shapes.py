"""Arithmetic on shapes, whose lengths may be symbolic."""

from collections.abc import Mapping
from typing import Any

import jax


def long_axes(shape: tuple[Any, ...]) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length != 1]


def shape_with(lengths: Mapping[int, Any], rank: int) -> tuple[Any, ...]:
    """The shape with these lengths along these axes, and 1 along the others."""
    return tuple(lengths.get(axis, 1) for axis in range(rank))


def is_at_most(small: Any, large: Any) -> bool:
    """False if either is symbolic."""
    return not any(map(jax.export.is_symbolic_dim, (small, large))) and small <= large
