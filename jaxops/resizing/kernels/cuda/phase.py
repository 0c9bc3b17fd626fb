"""Writes one phase: each thread's share of a box of outputs."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from jaxops.codegen.function import Index, Variable
from jaxops.codegen.values import Value, maximum, minimum
from jaxops.core.counts import ceil_div
from jaxops.resizing.kernels.cuda.memory import Array, Lanes, divide, split_index
from jaxops.resizing.kernels.cuda.plan import Box, Plan
from jaxops.resizing.kernels.cuda.taps import Samples, Taps
from jaxops.runtime.cuda.device import KernelWriter

Point = list[Value]  # a coordinate for each axis
# store(coordinates, lanes), for a vector of neighbouring elements
Store = Callable[[Sequence[Value], Lanes], None]
Summer = Callable[[Samples], Lanes]


def each_item(writer: KernelWriter, plan: Plan, counts: Sequence[int]) -> Iterator[list[Value]]:
    """Deals the cells of a box to the block's threads, and yields a cell's coordinates."""
    code, total = writer.code, math.prod(counts)
    for thread in writer.threads():
        first = thread.resized(plan.index_dtype)
        with code.when(first < total):
            for item in [first] if total <= plan.threads else code.range(first, total, plan.threads):
                yield split_index(item, counts)


def emit_phase(
    writer: KernelWriter, plan: Plan, number: int, source: Array, corner: Point, store: Store
) -> None:
    phase = plan.phases[number]
    taps, open_sums, dtype = {}, [], source.dtype
    first_axis = next((axis for each in plan.phases for axis in each.axes), None)
    for axis, per_round in plan.unrolling(phase).items():
        write = functools.partial(
            Taps, writer, plan.problem, sample_dtype=dtype, reads_input=axis == first_axis, lanes=phase.lanes
        )
        if phase.spreads and axis == phase.walk:
            parts = (replace(plan.grid.axes[axis], table=table) for table in plan.spread_tables(axis))
            open_sums = [write(part, per_round=plan.spread_tables(axis)[0].taps) for part in parts]
        else:
            taps[axis] = write(plan.grid.axes[axis], per_round=per_round)
        dtype = plan.problem.work_dtype
    for item in each_item(writer, plan, plan.items(number)):
        share = _Share(plan, number, taps, source, corner, item)
        if phase.spreads:
            share.spread(open_sums, store)
        elif phase.slides:
            share.slide(store)
        else:
            share.step(store)


class _Share:
    """One thread's vectors on their way along the phase's walk. What stays the same is loaded up front."""

    def __init__(
        self, plan: Plan, number: int, taps: dict[int, Taps], source: Array, corner: Point, item: Point
    ) -> None:
        phase, box, row = plan.phases[number], plan.boxes[number + 1], plan.grid.row_axis
        self._code, self._plan, self._phase = item[0].code, plan, phase
        self._taps, self._source = taps, source
        self._steps, self._at_once = phase.steps(box), plan.steps_at_once(phase, box)
        item[phase.walk] = minimum(item[phase.walk] * self._steps, box[phase.walk] - self._steps)
        self._position = [corner[axis] + item[axis] for axis in range(row)]

        across, last = plan.items(number)[-1], ceil_div(box[-1], phase.width) - 1
        vectors = [
            item[-1] + start if start + across - 1 <= last else minimum(item[-1] + start, last)
            for start in range(0, across * phase.groups, across)
        ]
        self._columns = [corner[-1] + vector * phase.width for vector in vectors]

        self._summers: dict[int, Summer] = {}
        base = item[0].like(0)
        for axis, coordinate in enumerate(self._position):
            if axis != phase.walk:
                base += self._enter(axis, coordinate)
        self._cursors = [base + source.offset(row, column) for column in self._enter_row(corner, box)]
        self._width = 1 if row in taps else phase.width

    def step(self, store: Store) -> None:
        """Computes each step from the source alone."""
        start, at_once = self._position[self._phase.walk], self._at_once
        rounds = [start] if self._steps == at_once else self._code.range(start, start + self._steps, at_once)
        for position in rounds:
            first = minimum(position, start + (self._steps - at_once)) if self._steps % at_once else position
            outputs = [first + step for step in range(at_once)]
            results = [self._sum(self._phase.axes, [self._enter(self._phase.walk, each)]) for each in outputs]
            for output, lanes in zip(outputs, results, strict=True):
                self._store(store, output, lanes)

    def slide(self, store: Store) -> None:
        """Keeps the window of the last pass in registers, so that earlier passes see each input once."""
        code, walk = self._code, self._phase.walk
        taps, start = self._taps[walk], self._position[walk]
        read = functools.partial(self._input_of_last_pass, taps)
        first = taps.first(start)
        rows = [read(first, ahead) for ahead in range(taps.count)]
        window = [[code.variable(x) for x in lanes] for lanes in rows]
        unread = code.variable(first + taps.count)
        for output in code.range(start, start + self._steps):
            first, summer = taps.first(output), taps.summer([output])
            unread.value = maximum(unread.value, first)
            with code.repeat() as go_on:
                go_on(unread.value < first + taps.count)
                _assign(window, [*_values(window[1:]), read(unread.value)])
                unread.value += 1
            self._store(store, output, summer(functools.partial(_row, _values(window))))

    def spread(self, open_sums: list[Taps], store: Store) -> None:
        """Keeps the open sums of the last pass in registers, and adds each chunk of inputs to them all."""
        code, start, lead = self._code, self._position[self._phase.walk], len(open_sums) - 1
        oldest, zero = open_sums[0], code.constant(0, self._plan.problem.work_dtype)
        carried = [[code.variable(zero) for _ in range(self._phase.lanes)] for _ in range(lead)]
        for chunk in code.range(start, start + (self._steps + lead)):
            first = oldest.first(chunk)
            rows = [self._input_of_last_pass(oldest, first, ahead) for ahead in range(oldest.count)]
            done, *others = (
                taps.added(sums, chunk, functools.partial(_row, rows))
                for taps, sums in zip(open_sums, [*_values(carried), None], strict=True)
            )
            _assign(carried, others)
            with code.when(chunk >= start + lead):
                self._store(store, chunk - lead, oldest.finished(done))

    def _input_of_last_pass(self, taps: Taps, position: Value, ahead: int = 0) -> Lanes:
        *earlier, walk = self._phase.axes
        terms = [self._source.offset(walk, position), ahead * self._source.stride(walk)]
        return taps.prepared(self._sum(earlier, terms))

    def _enter(self, axis: int, output: Value) -> Value:
        """Gets ready to compute this output of a leading axis, and returns the offset of its first input."""
        if axis not in self._taps:
            return self._source.offset(axis, output)
        self._summers[axis] = self._taps[axis].summer([output])
        return self._source.offset(axis, self._taps[axis].first(output))

    def _enter_row(self, corner: Point, box: Box) -> list[Value]:
        """The columns where loads start: one for each vector, or for each lane if the row is resized."""
        row, channels, width = self._plan.grid.row_axis, self._plan.grid.channels, self._phase.width
        if row not in self._taps:
            return self._columns
        columns = [column + lane for column in self._columns for lane in range(width)]
        if box[-1] % width:
            columns = [minimum(column, corner[-1] + (box[-1] - 1)) for column in columns]
        places = [divide(column, channels) for column in columns]
        self._summers[row] = self._taps[row].summer([pixel for pixel, _ in places])
        return [self._taps[row].first(pixel) * channels + channel for pixel, channel in places]

    def _sum(self, axes: Sequence[int], terms: list[Index]) -> Lanes:
        """The result of the passes along `axes`, with every input moved by the sum of `terms`."""
        if not axes:
            return [x for cursor in self._cursors for x in self._source.load([cursor, *terms], self._width)]
        *earlier, axis = axes
        stride = self._plan.grid.channels if axis == self._plan.grid.row_axis else self._source.stride(axis)

        def samples(tap: Sequence[Index]) -> Lanes:
            return self._taps[axis].prepared(self._sum(earlier, [*terms, *(term * stride for term in tap)]))

        return self._summers[axis](samples)

    def _store(self, store: Store, output: Value, lanes: Lanes) -> None:
        position = [output if axis == self._phase.walk else each for axis, each in enumerate(self._position)]
        width = self._phase.width
        for group, column in enumerate(self._columns):
            store([*position, column], lanes[group * width : (group + 1) * width])


def _row(rows: list[Lanes], tap: Sequence[Index]) -> Lanes:
    return rows[sum(tap)]


def _values(rows: list[list[Variable]]) -> list[Lanes]:
    return [[variable.value for variable in row] for row in rows]


def _assign(rows: list[list[Variable]], values: list[Lanes]) -> None:
    for row, lanes in zip(rows, values, strict=True):
        for variable, x in zip(row, lanes, strict=True):
            variable.value = x
