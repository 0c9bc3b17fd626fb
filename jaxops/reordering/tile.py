"""Moves one tile of a box: whole vectors in, a network of shuffles, and whole vectors out.

The network is a merge sort by position in the result, worked out while generating. One algorithm thus gives
transposes, interleaving of any number of channels, padding and plain copies.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxops.codegen.values import Pointer, Value
from jaxops.core.counts import power_of_two_within
from jaxops.reordering.boxes import Box

_MAX_VECTORS = 32
_FEW_SOURCES = 3  # for a vector that draws on no more than these, sorting saves no shuffles
_UNUSED = -1


class Tile(NamedTuple):
    lanes: int
    extents: tuple[int, ...]  # along each digit of the box


class _Held(NamedTuple):
    """A vector, and the offset in the result that each of its lanes is bound for."""

    vector: Value
    targets: list[int]


def choose_tile(box: Box, lanes: int) -> Tile:
    """The tile that spans a vector in both the source and the result, with the widest vectors that fit."""

    def extent(length: int, *strides: int) -> int:
        return min(length, 1 << (math.ceil(lanes / min(strides)) - 1).bit_length())

    extents = tuple(digit.length if digit.lane_step else extent(*digit[:3]) for digit in box.digits)
    return (
        Tile(lanes, extents) if math.prod(extents) <= _MAX_VECTORS * lanes else choose_tile(box, lanes // 2)
    )


def emit_tile(box: Box, tile: Tile, source: Pointer, target: Pointer) -> None:
    steps = np.array([digit[1:] for digit in box.digits], np.int64).reshape(-1, 3)
    places = (np.array(list(np.ndindex(*tile.extents)), np.int64) @ steps).tolist()
    bound_for = {origin: offset for origin, offset, lane in places if lane < box.real_lanes}
    real = set(bound_for.values())
    stores = _stores(sorted(offset for _, offset, _ in places), tile.lanes)
    held = _load(source, bound_for, tile.lanes)
    owner = {offset: number for number, each in enumerate(held) for offset in each.targets}
    if any(len({owner[offset] for offset in store if offset in real}) > _FEW_SOURCES for store in stores):
        held = _sorted_halves(held, tile.lanes)
    zeros = source.code.constant(0, source.dtype, tile.lanes)
    for store in stores:
        vector = _gather(held, store, tile.lanes) if real.intersection(store) else zeros
        if not real.issuperset(store):
            vector = vector.shuffle(
                [i + tile.lanes * (each not in real) for i, each in enumerate(store)], zeros
            )
        (target + store[0]).store(vector.head(len(store)))


def _stores(offsets: list[int], lanes: int) -> list[range]:
    """Ranges of at most `lanes` that cover exactly `offsets`. Neighbours overlap, to be whole vectors."""
    stores = []
    for run in np.split(offsets, np.flatnonzero(np.diff(offsets) != 1) + 1):
        first, stop = int(run[0]), int(run[-1]) + 1
        width = min(lanes, power_of_two_within(stop - first))
        starts = (min(start, stop - width) for start in range(first, stop, width))
        stores += [range(start, start + width) for start in starts]
    return stores


def _load(source: Pointer, bound_for: dict[int, int], lanes: int) -> list[_Held]:
    """Loads may span gaps between the wanted elements, but never reach past the first or the last."""
    held, pending, stop = [], dict(bound_for), max(bound_for, default=0) + 1
    for origin in sorted(bound_for):
        if origin not in pending:
            continue
        span = max(step for step in range(lanes) if origin + step in pending) + 1
        width = min(1 << (span - 1).bit_length(), power_of_two_within(stop))
        start = min(origin, stop - width)
        vector = (source + start).load(width)
        targets = [pending.pop(start + lane, _UNUSED) for lane in range(width)] + [_UNUSED] * (lanes - width)
        held.append(_Held(_shuffle(vector, [*range(width), *[None] * (lanes - width)]), targets))
    return held


def _sorted_halves(held: list[_Held], lanes: int) -> list[_Held]:
    middle = power_of_two_within(len(held) - 1)
    return [*_sorted(held[:middle], lanes), *_sorted(held[middle:], lanes)]


def _sorted(held: list[_Held], lanes: int) -> list[_Held]:
    if len(held) == 1:
        return held
    halves = _sorted_halves(held, lanes)
    targets = sorted(offset for each in halves for offset in each.targets if offset != _UNUSED)
    chunks = [targets[start : start + lanes] for start in range(0, len(targets), lanes)]
    return [_Held(_gather(halves, chunk, lanes), chunk) for chunk in chunks]


def _gather(held: Sequence[_Held], wanted: Sequence[int], lanes: int) -> Value:
    """A vector whose first lanes are bound for `wanted`. Any other lane is undefined."""
    places = {offset: lane for lane, offset in enumerate(wanted)}
    picks: list[int | None] = [None] * lanes
    result = None
    for number, (vector, targets) in enumerate(
        each for each in held if not places.keys().isdisjoint(each.targets)
    ):
        for lane, offset in enumerate(targets):
            if offset in places:
                picks[places[offset]] = lane + lanes * (number > 0)
        if result is None:
            result = vector
        else:
            result = _shuffle(result, picks, vector)
            picks = [None if pick is None else lane for lane, pick in enumerate(picks)]
    assert result is not None
    return _shuffle(result, picks)


def _shuffle(vector: Value, picks: Sequence[int | None], other: Value | None = None) -> Value:
    """`Value.shuffle`, where None leaves LLVM free to fill that lane in the cheapest way."""
    mask = ", ".join(f"i32 {'poison' if pick is None else pick}" for pick in picks)
    second = f"{vector.type} poison" if other is None else other
    name = vector.code.assign(f"shufflevector {vector}, {second}, <{len(picks)} x i32> <{mask}>")
    return Value(vector.code, name, vector.dtype, len(picks))
