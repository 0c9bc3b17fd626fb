"""Describes a reorder as a few strided copies, called boxes, that together write the whole result."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from layouts import Layout


class Digit(NamedTuple):
    """One loop of a copy. Strides count elements.

    In the result's last block, `lane_step` says how many lanes one step moves on; elsewhere it is 0.
    """

    length: int
    source_stride: int
    target_stride: int
    lane_step: int = 0


class Box(NamedTuple):
    """Elements whose lane is `real_lanes` or more are written as zeros, and never read."""

    digits: tuple[Digit, ...]
    source_start: int = 0
    target_start: int = 0
    real_lanes: int = 1


def boxes(source: Layout, target: Layout, shape: Sequence[int], stack: int) -> list[Box]:
    """For `stack` arrays of logical `shape`, one after the other."""
    sizes = (math.prod(layout.physical_shape(shape)) for layout in (source, target))
    stacked = Digit(stack, *sizes)
    result = []
    for parts in itertools.product(*(_axis_boxes(source, target, shape, axis) for axis in range(len(shape)))):
        counts = [part.real_lanes for part in parts]
        digits = [stacked, *(digit for part in parts for digit in part.digits)]
        if 0 in counts:
            digits = [Digit(digit.length, digit.target_stride, digit.target_stride) for digit in digits]
        starts = sum(part.source_start for part in parts), sum(part.target_start for part in parts)
        result.append(Box(_merged(digits), *starts, math.prod(counts)))
    return result


def _axis_boxes(source: Layout, target: Layout, shape: Sequence[int], axis: int) -> list[Box]:
    """Covers one logical axis. Block sizes are powers of two, so the smaller divides the larger."""

    def offset(layout: Layout, index: int) -> int:
        position = layout.position([index * (each == axis) for each in range(len(shape))])
        physical = layout.physical_shape(shape)
        return sum(place * math.prod(physical[number + 1 :]) for number, place in enumerate(position))

    length, block = shape[axis], target.blocks.get(axis, 1)
    steps = sorted({1, block, source.blocks.get(axis, 1)}, reverse=True)

    def box(start: int, step: int, count: int, real_lanes: int = 1, is_last_block: bool = False) -> Box:
        lower = [each for each in steps if each <= step]
        counts = [count, *(larger // smaller for larger, smaller in itertools.pairwise(lower))]
        digits = tuple(
            Digit(n, offset(source, each), offset(target, each), each * is_last_block)
            for n, each in zip(counts, lower, strict=True)
        )
        return Box(digits, offset(source, start), offset(target, start), real_lanes)

    spare = -length % block
    if spare and target.physical_axes[-1].axis == axis:
        # Zeros in the innermost lanes go out in the same stores as the data beside them.
        last = length + spare - block
        whole = [box(*run) for run in _aligned_runs(0, last, steps)]
        return [*whole, box(last, block, 1, block - spare, is_last_block=True)]
    real = [box(*run) for run in _aligned_runs(0, length, steps)]
    return real + [box(*run, real_lanes=0) for run in _aligned_runs(length, length + spare, steps)]


def _aligned_runs(start: int, stop: int, steps: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Covers a range with runs of `count` whole steps, each within one step of the next larger size."""
    while start < stop:
        step = next(each for each in steps if start % each == 0 and start + each <= stop)
        end = min([stop, *(start - start % each + each for each in steps if each > step)])
        count = (end - start) // step
        yield start, step, count
        start += step * count


def _merged(digits: Sequence[Digit]) -> tuple[Digit, ...]:
    """The same copy in the fewest loops, innermost in the result first."""
    result: list[Digit] = []
    for digit in sorted((each for each in digits if each.length > 1), key=lambda each: each.target_stride):
        if result and digit[1:] == tuple(result[-1].length * step for step in result[-1][1:]):
            result[-1] = result[-1]._replace(length=result[-1].length * digit.length)
        else:
            result.append(digit)
    return tuple(result)
