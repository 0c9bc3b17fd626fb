"""Counts what a plan asks of the GPU. `costs` puts a price on each of these amounts."""

from __future__ import annotations

import math
from typing import NamedTuple

from jaxops.core.counts import ceil_div
from jaxops.resizing.kernels.cuda.memory import WORD_BYTES
from jaxops.resizing.kernels.cuda.plan import Box, Phase, Plan
from jaxops.runtime.cuda.device import SECTOR_BYTES, VECTOR_BYTES, WARP

_LINE_BYTES = 128
_SMALL_TILE_BYTES = 16 * 1024
_SCATTERED_BANK_TURNS = 2.7  # of a warp whose words fall in banks at random


class Work(NamedTuple):
    """The instructions of one share of a phase."""

    shares: float = 0
    gathered_lanes: float = 0
    products: float = 0
    guards: float = 0
    global_loads: float = 0
    shared_loads: float = 0
    table_loads: float = 0
    unpackings: float = 0
    shifted_words: float = 0
    addresses: float = 0
    steps: float = 0
    moves: float = 0
    stores: float = 0
    packings: float = 0
    post_ops: float = 0


class Traffic(NamedTuple):
    """A warp's turns at the L1 cache, which also holds shared memory."""

    global_reads: float = 0
    shared_reads: float = 0
    table_reads: float = 0
    global_writes: float = 0
    shared_writes: float = 0


class Waits(NamedTuple):
    """What a thread waits for, one after the other."""

    shares: float = 0
    global_trips: float = 0
    scattered_trips: float = 0
    sliding_trips: float = 0
    spreading_trips: float = 0
    global_loads: float = 0
    table_trips: float = 0
    shared_trips: float = 0


class Demands(NamedTuple):
    """The threads' work between two barriers."""

    items: int
    work: Work
    traffic: Traffic
    waits: Waits
    registers: float = 0


class Bytes(NamedTuple):
    """What a block moves to and from memory. A piece is a contiguous run of bytes."""

    needed: float
    overlap: float  # also read by a neighbour
    reread: float  # read again for another output
    written: float
    bulk: float  # large tiles scatter the accesses of the blocks that run together
    blocks: float
    pieces_read: float
    pieces_written: float
    partial_sectors: float
    drifting_partial_sectors: float  # whose other part is written much later


def demands(plan: Plan) -> list[Demands]:
    return [*(_phase_demands(plan, number) for number in range(len(plan.phases))), *_realignment(plan)]


def moved_bytes(plan: Plan) -> Bytes:
    first, row, tile = plan.phases[0], plan.grid.row_axis, plan.boxes[-1]
    read, needed, loaded = list(plan.boxes[0]), 1.0, float(math.prod(plan.boxes[1][:-1]) * plan.boxes[0][-1])
    for axis in range(row + 1):
        if axis in first.axes and axis != row:  # along a row, skipped inputs share sectors with others
            read[axis] = min(read[axis], tile[axis] * plan.taps(axis))
            is_read_once = axis == first.walk and (first.slides or first.spreads)
            loaded *= _new_inputs(plan, axis) if is_read_once else plan.taps(axis)
        needed *= min(tile[axis] * _step(plan, axis), read[axis])
    source, partial = plan.dtypes[0].itemsize, _partial_sectors(plan)
    written = math.prod(tile) * plan.dtypes[-1].itemsize
    moved = needed * source + written
    return Bytes(
        needed=needed * source,
        overlap=(math.prod(read) - needed) * source,
        reread=max(0, loaded - math.prod(read)) * source,
        written=written,
        bulk=moved * math.log2(1 + moved / _SMALL_TILE_BYTES),
        blocks=1,
        pieces_read=_pieces(tuple(read), plan.input_shape),
        pieces_written=_pieces(tile, plan.output_shape),
        partial_sectors=partial,
        drifting_partial_sectors=0
        if plan.realigns
        else partial * math.log2(plan.phases[-1].steps(tile)) * (2 if len(plan.phases) == 1 else 1),
    )


class _Reads(NamedTuple):
    """How often one share of a phase loads its lanes, and what it does with them."""

    steps: int
    samples: float
    fetches: float  # of a new input for a sliding window
    products: float  # for each lane
    table_loads: float
    row_table_loads: float  # for each lane
    rounds: int  # of loops over taps


def _reads(plan: Plan, phase: Phase, steps: int) -> _Reads:
    count, fetches, products, rounds = float(steps), 0.0, 0.0, 1
    table_loads: dict[int, float] = {}
    for axis, unrolled in reversed(plan.unrolling(phase).items()):
        taps = plan.taps(axis)
        if phase.spreads and axis == phase.walk:
            tables = plan.spread_tables(axis)
            chunks = steps + len(tables) - 1
            count = chunks * tables[0].taps
            products, table_loads[axis] = (
                count * len(tables),
                chunks * (1 + len(tables) * ceil_div(tables[0].taps, 4)),
            )
            continue
        table_loads[axis] = (1 + taps / 4) * (
            count if unrolled < taps else steps if axis == phase.walk else 1
        )
        rounds *= ceil_div(taps, unrolled)
        count *= taps
        products += 0 if plan.problem.copies else count
        if phase.slides and axis == phase.walk:
            count = fetches = taps + (steps - 1) * _new_inputs(plan, axis)
    along_row = table_loads.pop(plan.grid.row_axis, 0)
    return _Reads(steps, count, fetches, products, sum(table_loads.values()), along_row, rounds)


def _phase_demands(plan: Plan, number: int) -> Demands:
    problem, phase, box, items = plan.problem, plan.phases[number], plan.boxes[number + 1], plan.items(number)
    source, result = plan.dtypes[number].itemsize, plan.dtypes[number + 1].itemsize
    reads_global, writes_global = number == 0, number == len(plan.shared_shapes)
    lanes, at_once, gathers = phase.lanes, plan.steps_at_once(phase, box), plan.grid.row_axis in phase.axes
    reads = _reads(plan, phase, ceil_div(phase.steps(box), at_once) * at_once)
    vector_bytes, cursors = phase.width * source, lanes if gathers else phase.groups
    is_ragged = reads_global and not gathers and plan.input_shape[-1] % phase.width != 0

    if gathers:
        loads, load_turns = reads.samples * lanes, _gather_turns(plan, phase, source, items[-1], reads_global)
    else:
        parts = (
            phase.width
            if vector_bytes < WORD_BYTES
            else ceil_div(vector_bytes, VECTOR_BYTES) * (1 + is_ragged)
        )
        loads, load_turns = (
            reads.samples * phase.groups * parts,
            _vector_turns(vector_bytes, items[-1], reads_global),
        )
    stores = reads.steps * phase.groups * ceil_div(phase.width * result, VECTOR_BYTES)
    store_turns = stores * _vector_turns(phase.width * result, items[-1], writes_global)
    window, trips = 0, reads.steps / at_once
    if phase.slides:
        window = plan.taps(phase.walk)
        trips = reads.fetches - window + 1
    elif phase.spreads:
        window = len(plan.spread_tables(phase.walk))
        trips += window - 1
    trips *= reads.rounds
    computes, is_guarded = bool(phase.axes) and not problem.copies, not problem.zero_weights_suffice
    work = Work(
        shares=1,
        gathered_lanes=gathers * lanes,
        products=reads.products * lanes,
        guards=reads.products * is_guarded * (lanes if gathers else 1),
        global_loads=loads * reads_global,
        shared_loads=loads * (not reads_global),
        table_loads=reads.table_loads + reads.row_table_loads * lanes,
        unpackings=reads.samples * lanes * (computes and source < WORD_BYTES and (is_guarded or not gathers)),
        shifted_words=reads.samples * phase.groups * (3 + vector_bytes / WORD_BYTES) * is_ragged,
        addresses=max(trips, reads.steps * reads.rounds) * cursors * (1 + reads_global),
        steps=reads.steps / at_once + reads.fetches,
        moves=reads.fetches * (plan.taps(phase.walk) - 1) * lanes,
        stores=stores,
        packings=reads.steps * lanes * (result < WORD_BYTES and (computes or gathers)),
        post_ops=reads.steps * lanes * len(problem.post_ops.steps) * (number == len(plan.phases) - 1),
    )
    traffic = Traffic(
        global_reads=loads * load_turns * reads_global,
        shared_reads=loads * load_turns * (not reads_global),
        table_reads=reads.table_loads
        + reads.row_table_loads * lanes * (1 + phase.width / plan.grid.channels),
        global_writes=store_turns * writes_global,
        shared_writes=store_turns * (not writes_global),
    )
    waits = Waits(
        shares=1,
        global_trips=trips * reads_global,
        scattered_trips=trips * reads_global * (gathers or is_ragged),
        sliding_trips=trips * reads_global * phase.slides,
        spreading_trips=trips * phase.spreads,
        global_loads=loads * reads_global,
        table_trips=reads.steps / at_once * (phase.walk in phase.axes),
        shared_trips=trips * (not reads_global),
    )
    in_flight = loads / trips * (1 if gathers else ceil_div(min(vector_bytes, VECTOR_BYTES), WORD_BYTES))
    held = lanes * (window + plan.unrolling(phase).get(plan.grid.row_axis, 0) + bool(phase.axes)) + cursors
    held += phase.spreads * 4 * window  # a chunk's weights
    return Demands(math.prod(items), work, traffic, waits, 22 + 0.8 * held + min(in_flight, 24) / 2)


def _realignment(plan: Plan) -> list[Demands]:
    if not plan.realigns:
        return []
    (*rows, length), width = plan.pieces, plan.piece_width
    words, waits = width * plan.dtypes[-1].itemsize / WORD_BYTES, Waits(shared_trips=1)
    copying = Work(shares=0.7, shared_loads=2, shifted_words=3 + words, stores=1)
    middle = Demands(math.prod(rows) * (length // width + 2), copying, Traffic(0, 2 * words, 0, words), waits)
    ends = Demands(
        math.prod(rows) * 2 * width, Work(shares=1, stores=1), Traffic(0, 1, 0, WARP / width), waits
    )
    return [middle, ends] if plan.has_ragged_pieces else [middle]


def _partial_sectors(plan: Plan) -> float:
    """A warp's store leaves a sector unfinished wherever one of its contiguous runs ends inside one."""
    tile, shape, itemsize = plan.boxes[-1], plan.output_shape, plan.dtypes[-1].itemsize
    if plan.realigns:
        run, stride, warp = plan.pieces[-1], math.prod(shape[len(plan.pieces) - 1 :]), math.inf
    else:
        phase, axis = plan.phases[-1], len(tile) - 1
        run, warp = min(tile[-1], plan.items(len(plan.phases) - 1)[-1] * phase.width), WARP * phase.width
        while (
            axis and run == math.prod(shape[axis:]) and not (axis - 1 == phase.walk and phase.steps(tile) > 1)
        ):
            axis -= 1
            run *= tile[axis]
        stride = math.prod(shape[axis:])
    misaligned = 1 - math.gcd(SECTOR_BYTES, run * itemsize, stride * itemsize) / SECTOR_BYTES
    ends = 2 * math.prod(tile) * (1 / run + 1 / warp)
    return ends * misaligned * (2 if plan.realigns and plan.has_ragged_pieces else 1)


def _pieces(box: Box, shape: Box) -> int:
    partial = [axis for axis, length in enumerate(box) if length < shape[axis]]
    return math.prod(box[: max(partial, default=0)])


def _step(plan: Plan, axis: int) -> float:
    """How far the window moves from one output to the next."""
    return plan.input_shape[axis] / plan.output_shape[axis]


def _new_inputs(plan: Plan, axis: int) -> float:
    return min(_step(plan, axis), plan.taps(axis))


def _vector_turns(vector_bytes: int, across: int, is_global: bool) -> float:
    """`across` threads are neighbours in a row, and each row takes cache lines of its own."""
    turns = max(1, WARP * vector_bytes / _LINE_BYTES)
    return max(turns, WARP / across) if is_global else turns


def _gather_turns(plan: Plan, phase: Phase, itemsize: int, across: int, is_global: bool) -> float:
    """Neighbouring threads read so many words apart: over several cache lines, or in the same banks."""
    channels = plan.grid.channels
    step = _step(plan, plan.grid.row_axis) if channels < WARP * phase.width else 1
    words = phase.width * itemsize / WORD_BYTES * step
    if is_global:
        return min(WARP, words + max(0.7, WARP / across - 0.3))
    if words <= 1:
        return 1 if across >= WARP else 1.5
    if channels == 1 and words == round(words):
        return math.gcd(round(words), WARP)
    return min(math.ceil(words), _SCATTERED_BANK_TURNS)
