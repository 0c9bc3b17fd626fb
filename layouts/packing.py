"""`pack`, `unpack` and `reorder`."""

from typing import Any

import jax

from layouts.arrays import as_array
from layouts.blocked import Blocked, require_rank
from layouts.layout import as_layout
from layouts.primitive import apply_reorder


def pack(x: Any, layout: str, source: str) -> Blocked:
    """Stores `x` in `layout`, with zeros in the spare lanes.

    >>> pack(features, "b_fs_yx_fsv16", "NHWC")

    Args:
      x: an array of rank 4 or 5.
      layout: the layout to store it in: an entry of `LAYOUTS`, or an alias such as "nChw16c".
      source: the order of the axes of `x`, such as "bfyx" or "NCHW", "byxf" or "NHWC".

    Returns:
      A `Blocked`, whose `shape` is in (b, f, ...) order whatever `source` is.
    """
    if isinstance(x, Blocked):
        raise TypeError(f"x is already {x!r}; use layouts.reorder to change its layout")
    x = as_array("x", x)
    require_rank("x has shape", x.shape)
    target = as_layout("layout", layout, rank=x.ndim)
    order = as_layout("source", source, plain=True, rank=x.ndim)
    shape = tuple(x.shape[order.physical_axis(axis)] for axis in range(x.ndim))
    return Blocked.unchecked(apply_reorder(x, order, target, shape), target, shape, order)


def unpack(blocked: Blocked, target: str | None = None) -> jax.Array:
    """The values of `blocked` as a plain array, without the spare lanes.

    Args:
      blocked: a `Blocked`.
      target: the order of the result's axes, such as "NCHW" or "NHWC". By default, the order that was packed.
    """
    _require_blocked(blocked)
    order = blocked.source if target is None else as_layout("target", target, plain=True, rank=blocked.ndim)
    return apply_reorder(blocked.data, blocked.layout, order, blocked.shape)


def reorder(blocked: Blocked, layout: str) -> Blocked:
    """A `Blocked` with the values of `blocked`, stored in `layout`, and with zeros in the spare lanes."""
    _require_blocked(blocked)
    target = as_layout("layout", layout, rank=blocked.ndim)
    data = apply_reorder(blocked.data, blocked.layout, target, blocked.shape)
    return Blocked.unchecked(data, target, blocked.shape, blocked.source)


def _require_blocked(blocked: Any) -> None:
    if not isinstance(blocked, Blocked):
        raise TypeError(
            f"blocked must be a Blocked, got {type(blocked).__name__}; make one with layouts.pack"
        )
    blocked.check("blocked", stacks=True)
