"""The views of an array that suit the CPU's vectors."""

import numpy as np

from jaxops.resizing.kernels.grid import Axis, Grid, grid_views
from jaxops.resizing.kernels.problem import Problem
from jaxops.resizing.taps import TapTable

# With more channels than this, a window of pixels never fits in a few registers.
_NARROW_PIXEL = 32


def grids(problem: Problem) -> list[Grid]:
    options = grid_views(problem, _NARROW_PIXEL)
    return [Grid((*map(_without_unused_inputs, each.axes[:-1]), each.row), each.channels) for each in options]


def _without_unused_inputs(axis: Axis) -> Axis:
    """Shrinking without antialiasing skips rows, which no phase should then work on."""
    table = axis.table
    if table is None or table.weights.size >= table.input_length:
        return axis
    used = np.unique(table.indices)
    renumbered = TapTable(len(used), np.searchsorted(used, table.first), table.weights)
    return Axis(axis.members, axis.input_length, axis.output_length, renumbered, axis.rounding, used)
