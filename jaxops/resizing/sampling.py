"""The tap tables of `jaxops.resize`: jax.image's filters and borders, at exact coordinates."""

from typing import NamedTuple

from jaxops.arguments import Length
from jaxops.resizing.filters import Filter
from jaxops.resizing.taps import TableArray, TapTable, array_module
from layouts.jax_compat import max_dim


class _Grid(NamedTuple):
    """Output positions as whole numbers of ticks, so that no coordinate is ever rounded."""

    centres: TableArray
    input_pitch: Length  # ticks between inputs; input 0 is at tick 0
    output_pitch: Length

    def window(self, reach: Length) -> tuple[TableArray, TableArray]:
        """The first input closer than `reach` ticks to each output, and each tap's offset in ticks."""
        xp = self.centres.__array_namespace__()
        first = (self.centres - reach) // self.input_pitch + 1
        taps = max_dim(-(-2 * reach // self.input_pitch), 1)
        return first, (first[:, None] + xp.arange(taps)) * self.input_pitch - self.centres[:, None]


def _grid(input_length: Length, output_length: Length, align_corners: bool) -> _Grid:
    outputs = array_module(input_length, output_length).arange(output_length)
    if not align_corners:
        centres = (2 * outputs + 1) * input_length - output_length
        # JAX divides by a symbolic length only if it can prove that it is not zero.
        return _Grid(centres, 2 * max_dim(output_length, 1), 2 * input_length)
    gaps = max_dim(output_length - 1, 1)
    # A single output sits on the first input and covers nothing else.
    output_pitch = max_dim(2 * (input_length - 1) * ((output_length - 1) // gaps), 2)
    return _Grid(2 * outputs * (input_length - 1), 2 * gaps, output_pitch)


def nearest(input_length: Length, output_length: Length, align_corners: bool) -> TapTable:
    grid = _grid(input_length, output_length, align_corners)
    return TapTable.picking(input_length, (grid.centres + grid.input_pitch // 2) // grid.input_pitch)


def filtered(
    input_length: Length, output_length: Length, align_corners: bool, filter: Filter, antialias: bool
) -> TapTable:
    grid = _grid(input_length, output_length, align_corners)
    width = max_dim(grid.input_pitch, grid.output_pitch) if antialias else grid.input_pitch
    first, offsets = grid.window(filter.radius * width)
    return TapTable(input_length, first, filter(offsets / width)).without_overhang().normalized()


def area(input_length: Length, output_length: Length, align_corners: bool) -> TapTable:
    """Each input weighs as much as its cell overlaps the output's."""
    grid = _grid(input_length, output_length, align_corners)
    reach = (grid.input_pitch + grid.output_pitch) // 2
    first, offsets = grid.window(reach)
    overlap = (reach - abs(offsets)).clip(0, grid.input_pitch).clip(0, grid.output_pitch)
    return TapTable(input_length, first, overlap.astype(float)).without_overhang().normalized()
