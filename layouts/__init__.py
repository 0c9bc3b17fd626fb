"""Memory layouts, and arrays stored in them. `LAYOUTS` is a tuple of every `Layout`."""

from layouts.blocked import Blocked
from layouts.layout import LAYOUTS, Layout
from layouts.packing import pack, reorder, unpack

__all__ = ["LAYOUTS", "Blocked", "Layout", "pack", "reorder", "unpack"]
