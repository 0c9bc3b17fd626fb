"""The table of layouts. Shapes, positions and reorders all follow from a layout's one line."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

# Physical axes, outermost first. "16f" holds the 16 lanes of a block, and "f" then counts blocks.
_ORDERS = {
    "bfyx": "b f y x",
    "byxf": "b y x f",
    "yxfb": "y x f b",
    "b_fs_yx_fsv4": "b f y x 4f",
    "b_fs_yx_fsv8": "b f y x 8f",
    "b_fs_yx_fsv16": "b f y x 16f",
    "b_fs_yx_fsv32": "b f y x 32f",
    "fs_b_yx_fsv32": "f b y x 32f",
    "bs_fs_yx_bsv16_fsv16": "b f y x 16b 16f",
    "bfzyx": "b f z y x",
    "bzyxf": "b z y x f",
    "b_fs_zyx_fsv8": "b f z y x 8f",
    "b_fs_zyx_fsv16": "b f z y x 16f",
    "b_fs_zyx_fsv32": "b f z y x 32f",
    "bs_fs_zyx_bsv16_fsv16": "b f z y x 16b 16f",
}
_ALIASES = {
    "NCHW": "bfyx",
    "NHWC": "byxf",
    "HWCN": "yxfb",
    "nChw8c": "b_fs_yx_fsv8",
    "nChw16c": "b_fs_yx_fsv16",
    "NCDHW": "bfzyx",
    "NDHWC": "bzyxf",
    "nCdhw8c": "b_fs_zyx_fsv8",
    "nCdhw16c": "b_fs_zyx_fsv16",
}


class PhysicalAxis(NamedTuple):
    """It runs along the logical `axis`: over the `lanes` of one block, or over blocks if that is None."""

    axis: int
    lanes: int | None = None


class Layout(str):
    """A memory order for the logical axes (b, f, y, x) or (b, f, z, y, x). It is a string, equal to its name.

    >>> Layout("nChw16c").physical_shape((1, 17, 8, 8))  # (1, 2, 8, 8, 16)

    Args:
      name: an entry of `LAYOUTS`, or an alias such as "NHWC" or "nChw16c", in any letter case.
    """

    def __new__(cls, name: str) -> Layout:
        return as_layout("layout", name)

    @property
    def name(self) -> str:
        """The name as a plain string, such as "b_fs_yx_fsv16"."""
        return str(self)

    @functools.cached_property
    def letters(self) -> str:
        """One for each logical axis: "bfyx" or "bfzyx"."""
        return "bfzyx" if "z" in _ORDERS[self] else "bfyx"

    @functools.cached_property
    def rank(self) -> int:
        """The number of logical axes."""
        return len(self.letters)

    @functools.cached_property
    def physical_axes(self) -> tuple[PhysicalAxis, ...]:
        """Outermost first, each as its logical `axis` and, if it runs within a block, its `lanes`."""
        return tuple(
            PhysicalAxis(self.letters.index(word[-1]), int(word[:-1]) if word[:-1] else None)
            for word in _ORDERS[self].split()
        )

    @functools.cached_property
    def blocks(self) -> dict[int, int]:
        """The block size of each logical axis that is blocked."""
        return {axis: lanes for axis, lanes in self.physical_axes if lanes}

    def physical_axis(self, axis: int) -> int:
        """The physical axis that runs along a logical one, or over its blocks."""
        return self.physical_axes.index(PhysicalAxis(axis))

    def physical_shape(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        """The shape of the data for a logical `shape`, with blocked axes rounded up to whole blocks."""
        self._require_rank("shape", shape)
        sizes = [self.blocks.get(axis, 1) for axis in range(self.rank)]
        return tuple(
            lanes or (shape[axis] + sizes[axis] - 1) // sizes[axis] for axis, lanes in self.physical_axes
        )

    def position(self, index: Sequence[Any]) -> tuple[Any, ...]:
        """The physical index of the element at a logical one. Entries may be arrays."""
        self._require_rank("index", index)
        return tuple(
            index[axis] % lanes if lanes else index[axis] // self.blocks.get(axis, 1)
            for axis, lanes in self.physical_axes
        )

    def ragged_axes(self, shape: Sequence[Any]) -> list[int]:
        """The axes of a logical `shape` whose last block has spare lanes."""
        return [axis for axis, size in self.blocks.items() if shape[axis] % size != 0]

    def _require_rank(self, name: str, entries: Sequence[Any]) -> None:
        if len(entries) != self.rank:
            axes = ", ".join(self.letters)
            raise ValueError(f"{name}={entries} does not suit {self}; give one entry for each of ({axes})")


LAYOUTS: tuple[Layout, ...] = tuple(str.__new__(Layout, name) for name in _ORDERS)
_BY_NAME = {layout.name: layout for layout in LAYOUTS}
_BY_NAME |= {alias.lower(): _BY_NAME[name] for alias, name in _ALIASES.items()}


def as_layout(name: str, value: Any, *, plain: bool = False, rank: int | None = None) -> Layout:
    """The layout that `value` names, in any letter case. A `plain` one has no blocks."""

    def fits(layout: Layout) -> bool:
        return not (plain and layout.blocks) and rank in (None, layout.rank)

    found = _BY_NAME.get(value.lower()) if isinstance(value, str) else None
    if found is not None and fits(found):
        return found
    if found is None:
        problem = "is unknown"
    elif plain and found.blocks:
        problem = "is blocked, but a plain array has no blocks"
    else:
        problem = f"has {found.rank} logical axes, but the data has {rank}"
    valid = [each for each in (*_ORDERS, *_ALIASES) if fits(_BY_NAME[each.lower()])]
    raise ValueError(f"{name}={value!r} {problem}; use one of {', '.join(map(repr, valid))}")


def logical_order(rank: int) -> Layout:
    """The layout whose physical axes are the logical ones."""
    return _BY_NAME["bfyx" if rank == 4 else "bfzyx"]
