"""The space of plans: which are usable, and the small changes that lead from one to another."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxops.core.counts import ceil_div, round_up
from jaxops.resizing.kernels.cuda.plan import Phase, Plan
from jaxops.resizing.kernels.grid import Grid
from jaxops.runtime.cuda.device import MAX_BLOCKS, MAX_SHARED_BYTES, VECTOR_BYTES

_THREADS = (64, 128, 256)
_MAX_LANES = 16
_MAX_RUN = 64
_MAX_TILE = 2**16
_MAX_SLIDING_TAPS = 12
# These two bound the size of the code: that which reads a window or a chunk, and that of all lanes' post-ops.
_MAX_SAMPLES = 200
_MAX_POST_OP_STEPS = 256


class Move(NamedTuple):
    """A sign of 1 doubles a number or sets a flag, and -1 halves or clears it."""

    phases: Sequence[int] = ()
    phase_signs: Mapping[str, int] = {}
    tile: Mapping[int, int] = {}
    threads: int = 0
    collects: int = 0

    def apply(self, plan: Plan) -> Plan:
        tile, phases = list(plan.tile), list(plan.phases)
        for axis, sign in self.tile.items():
            next_power_of_two = 1 << (tile[axis] - 1).bit_length()
            tile[axis] = tile_size(plan.grid, axis, _moved(next_power_of_two, sign))
        for number in self.phases:
            settings = phases[number]._asdict()
            changes = {name: _moved(settings[name], sign) for name, sign in self.phase_signs.items()}
            phases[number] = phases[number]._replace(**changes)
        threads, collects = _moved(plan.threads, self.threads), _moved(plan.collects, self.collects)
        return Plan(plan.problem, plan.grid, tuple(phases), tuple(tile), threads, collects)


def moves(plan: Plan) -> list[Move]:
    axes = [number for number, axis in enumerate(plan.grid.axes) if axis.output_length > 1]
    every, row, found = range(len(plan.phases)), plan.grid.row_axis, []
    for sign in (1, -1):
        for number in every:
            found += [Move([number], {name: sign}) for name in ("slides", "run", "width", "groups")]
            trades = itertools.combinations(("width", "groups", "run"), 2)
            found += [Move([number], {more: sign, less: -sign}) for more, less in trades]
        found += [Move(collects=sign), Move([-1], {"width": -sign, "groups": sign}, collects=sign)]
        found += [Move(tile={axis: sign}) for axis in axes]
        found += [Move(every, {"run": sign}, {axis: sign}) for axis in axes if axis != row]
        found += [Move(every, {name: sign}, {row: sign}) for name in ("groups", "width")]
        found += [Move(threads=sign), Move(every, {"run": -sign}, threads=sign)]
        found += [Move(tile={axis: sign}, threads=sign) for axis in axes]
    return found + [Move(tile={grown: 1, shrunk: -1}) for grown, shrunk in itertools.permutations(axes, 2)]


def is_usable(plan: Plan) -> bool:
    first, last = plan.phases[0], plan.phases[-1]
    return (
        plan.threads in _THREADS
        and all(_is_usable_phase(plan, phase) for phase in plan.phases)
        and (plan.grid.row_axis in first.axes or first.width * plan.dtypes[0].itemsize <= VECTOR_BYTES)
        and last.width * plan.dtypes[-1].itemsize <= 2 * VECTOR_BYTES
        and (last.lanes == 1 or last.lanes * len(plan.problem.post_ops.steps) <= _MAX_POST_OP_STEPS)
        and plan.launch.shared_bytes <= MAX_SHARED_BYTES
        and plan.launch.blocks <= MAX_BLOCKS
    )


def tile_size(grid: Grid, axis: int, most: int) -> int:
    """Splits an axis evenly. Along a row, tiles hold whole vectors of any width, and large ones sectors."""
    length = grid.axes[axis].output_length
    size = ceil_div(length, ceil_div(length, min(most, _MAX_TILE)))
    if axis == grid.row_axis:
        elements = _MAX_LANES * (2 if size * grid.channels >= 128 else 1)
        size = round_up(size, elements // math.gcd(elements, grid.channels))
    return min(size, length)


def _moved(setting: Any, sign: int) -> Any:
    if not sign:
        return setting
    if isinstance(setting, bool):
        return sign > 0
    return setting * 2 if sign > 0 else max(setting // 2, 1)


def _is_usable_phase(plan: Plan, phase: Phase) -> bool:
    if phase.lanes > _MAX_LANES or phase.run > _MAX_RUN:
        return False
    if not (phase.slides or phase.spreads):
        return True
    if phase.axes[-1:] != (phase.walk,):
        return False
    samples, taps = phase.lanes * math.prod(map(plan.taps, phase.axes[:-1])), plan.taps(phase.walk)
    if phase.slides:
        is_short = taps <= _MAX_SLIDING_TAPS and samples * taps <= _MAX_SAMPLES
        return is_short and not phase.spreads and plan.grid.axes[phase.walk].moves_forward
    # A chunk may reach past the tile's window, which only the input itself allows.
    tables = plan.spread_tables(phase.walk) if phase is plan.phases[0] else ()
    return bool(tables) and samples * tables[0].taps <= _MAX_SAMPLES and not plan.problem.copies
