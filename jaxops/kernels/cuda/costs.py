"""Predicts a plan's time from what it asks of memory, of the instruction issue and of the L1 cache.

The prices were fitted to timings of thousands of plans on an H100. They only have to rank plans.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from jaxops.kernels.cuda.device import VECTOR_BYTES, WARP, Gpu
from jaxops.kernels.cuda.memory import WORD_BYTES
from jaxops.kernels.cuda.plan import Plan, Stage, ceil_div

_LINE_BYTES = 128
_REGISTERS, _SHARED_BYTES, _THREADS, _BLOCKS = 65536, 200 * 1024, 2048, 32  # of one multiprocessor


class Work(NamedTuple):
    """What one thread does in one share of a stage; or, as prices, the cycles that each costs a warp."""

    shares: float = 0
    products: float = 0
    global_loads: float = 0
    shared_loads: float = 0
    table_loads: float = 0
    unpackings: float = 0
    shifted_words: float = 0
    addresses: float = 0
    steps: float = 0
    moves: float = 0
    stores: float = 0
    results: float = 0


class Traffic(NamedTuple):
    """A warp's turns at the L1 cache, which also holds shared memory."""

    global_reads: float = 0
    shared_reads: float = 0
    table_reads: float = 0
    global_writes: float = 0
    shared_writes: float = 0


class Waits(NamedTuple):
    """What a thread waits for, one after the other."""

    blocks: float = 0
    shares: float = 0
    memory: float = 0
    steps: float = 0
    instructions: float = 0


class Bytes(NamedTuple):
    """What a block moves. A piece is a contiguous run of bytes."""

    needed: float
    overlap: float
    written: float
    pieces_read: float
    pieces_written: float
    ragged_pieces_written: float


class Phase(NamedTuple):
    """The threads' work between two barriers."""

    items: int
    work: Work
    traffic: Traffic
    round_trips: float
    registers: float


class Prices(NamedTuple):
    work: Work
    traffic: Traffic
    waits: Waits
    bytes: Bytes
    launch: float
    sharpness: float  # how well the four resources overlap


PRICES = Prices(
    Work(12, 0.3, 0.5, 0.3, 0.5, 0.4, 1, 0.3, 2, 0.2, 1.5, 0.4),
    Traffic(1.2, 1, 1.2, 2, 1),
    Waits(1500, 400, 900, 60, 8),
    Bytes(0.08, 0.03, 0.08, 3, 3, 5),
    launch=4000,
    sharpness=3,
)


def cycles(plan: Plan, gpu: Gpu, prices: Prices = PRICES) -> float:
    blocks, threads, shared_bytes = plan.launch
    issue = cache = registers = 0.0
    latency = prices.waits.blocks
    for phase in phases(plan):
        instructions, warps = _total(phase.work, prices.work), ceil_div(phase.items, WARP)
        issue += warps * instructions
        cache += warps * _total(phase.traffic, prices.traffic)
        waits = Waits(0, 1, phase.round_trips, phase.work.steps, instructions)
        latency += ceil_div(phase.items, threads) * _total(waits, prices.waits)
        registers = max(registers, phase.registers)
    resident = resident_blocks(threads, registers, shared_bytes)
    turns = ceil_div(blocks, gpu.processors)
    memory = blocks / gpu.processors * _total(moved_bytes(plan), prices.bytes)
    times = memory, turns * issue, turns * cache, latency * (turns - 1 + resident) / resident
    return prices.launch + sum(each**prices.sharpness for each in times) ** (1 / prices.sharpness)


def resident_blocks(threads: int, registers: float, shared_bytes: int) -> float:
    by_registers = _REGISTERS / (threads * min(registers, 255))
    return max(1, min(_BLOCKS, _THREADS // threads, by_registers, _SHARED_BYTES // (shared_bytes + 1024)))


def phases(plan: Plan) -> list[Phase]:
    return [*map(_stage_phase, [plan] * len(plan.stages), range(len(plan.stages))), *_realignment(plan)]


def moved_bytes(plan: Plan) -> Bytes:
    read, needed = list(plan.boxes[0]), 1.0
    for axis, outputs in enumerate(plan.boxes[-1]):
        used = outputs * plan.taps(axis)
        if axis == plan.grid.row_axis:
            used = read[axis]  # memory is fetched in whole sectors
        elif axis in plan.stages[0].axes:
            read[axis] = min(read[axis], used)
        share = plan.input_shape[axis] * outputs / plan.output_shape[axis]
        needed *= min(share, read[axis])
    source, result = plan.dtypes[0].itemsize, plan.dtypes[-1].itemsize
    pieces = _pieces(plan.boxes[-1], plan.output_shape)
    return Bytes(
        needed * source,
        (math.prod(read) - needed) * source,
        math.prod(plan.boxes[-1]) * result,
        _pieces(tuple(read), plan.input_shape),
        pieces,
        pieces * (plan.output_shape[-1] * result % 32 != 0),
    )


def _pieces(box: tuple[int, ...], shape: tuple[int, ...]) -> int:
    partial = [axis for axis, length in enumerate(box) if length < shape[axis]]
    return math.prod(box[: max(partial, default=0)])


def _total(amounts: tuple[float, ...], prices: tuple[float, ...]) -> float:
    return sum(map(float.__mul__, map(float, prices), map(float, amounts)))


def _stage_phase(plan: Plan, number: int) -> Phase:
    stage, box, row = plan.stages[number], plan.boxes[number + 1], plan.grid.row_axis
    source, result = plan.dtypes[number].itemsize, plan.dtypes[number + 1].itemsize
    reads_global, writes_global = number == 0, number == len(plan.shared_shapes)
    lanes, steps, at_once = stage.lanes, stage.steps(box), plan.steps_at_once(stage, box)
    steps, unrolling = ceil_div(steps, at_once) * at_once, plan.unrolling(stage)

    # From the last pass inward: how often a thread needs a value of each level.
    reads, products, table_loads, row_table_loads, rounds, window, fetches = (
        float(steps),
        0.0,
        0.0,
        0.0,
        1,
        0,
        0.0,
    )
    for axis in reversed(stage.axes):
        taps = plan.taps(axis)
        loads = (1 + taps / 4) * (reads if unrolling[axis] < taps else steps if axis == stage.walk else 1)
        row_table_loads += loads * lanes * (axis == row)
        table_loads += loads * (axis != row)
        rounds *= ceil_div(taps, unrolling[axis])
        reads *= taps
        products += reads * lanes * (not plan.problem.copies)
        if stage.slides and axis == stage.walk:
            window, reads = taps, taps + (steps - 1) * min(_step(plan, axis), taps)
            fetches = reads

    gathers, vector_bytes = row in stage.axes, stage.width * source
    is_ragged = reads_global and not gathers and plan.input_shape[-1] % stage.width != 0
    if gathers:
        loads, turns = float(lanes), lanes * _gather_turns(plan, stage, source, reads_global)
    else:
        pieces = stage.width if vector_bytes < WORD_BYTES else ceil_div(vector_bytes, VECTOR_BYTES)
        loads = stage.groups * pieces * (1 + (is_ragged and vector_bytes >= WORD_BYTES))
        turns = loads * _vector_turns(vector_bytes, box[-1] * source, reads_global)
    stores = steps * stage.groups * ceil_div(stage.width * result, VECTOR_BYTES)
    store_turns = stores * _vector_turns(stage.width * result, box[-1] * result, writes_global)
    cursors = lanes if gathers else stage.groups
    is_last = number == len(plan.stages) - 1
    unpacks = source < WORD_BYTES and not plan.problem.copies and stage.axes != ()
    repacks = result < WORD_BYTES and (gathers or not plan.problem.copies) and stage.axes != ()
    work = Work(
        shares=1 + gathers * lanes / 4,
        products=products
        * (1 if plan.problem.zero_weights_suffice else 1 + (1 if gathers else 1 / lanes) / 2),
        global_loads=reads * loads * reads_global,
        shared_loads=reads * loads * (not reads_global),
        table_loads=table_loads + row_table_loads,
        unpackings=reads * lanes * unpacks * (not gathers or not plan.problem.zero_weights_suffice),
        shifted_words=reads * stage.groups * (3 + vector_bytes / WORD_BYTES) * is_ragged,
        addresses=(fetches or steps) * cursors * rounds * (1 + reads_global),
        steps=steps / at_once + fetches,
        moves=fetches * (window - 1) * lanes,
        stores=stores,
        results=steps * lanes * (2 * repacks + is_last * len(plan.problem.post_ops.steps)),
    )
    traffic = Traffic(
        reads * turns * reads_global,
        reads * turns * (not reads_global),
        table_loads + row_table_loads * min(16, 2 * stage.width / plan.grid.channels + 1),
        store_turns * writes_global,
        store_turns * (not writes_global),
    )
    in_flight = reads * loads * max(1, min(vector_bytes, VECTOR_BYTES) // WORD_BYTES * (not gathers))
    trips = max(fetches - window + 1 if stage.slides else steps / at_once, 1) * rounds
    registers = 20 + lanes * (window + at_once) + 2 * cursors + min(in_flight / trips, 16)
    registers += lanes * unrolling.get(row, 0)
    trips = max(trips, in_flight / 32) if reads_global else 0
    return Phase(math.prod(stage.items(box)), work, traffic, trips, registers)


def _realignment(plan: Plan) -> list[Phase]:
    if not plan.realigns:
        return []
    (*rows, length), width, itemsize = plan.boxes[-1], plan.stages[-1].width, plan.dtypes[-1].itemsize
    words = width * itemsize / WORD_BYTES
    middle = Work(shares=0.7, shared_loads=2, shifted_words=3 + words, stores=1)
    ends = Work(shares=0.7, shared_loads=2, stores=2)
    return [
        Phase(math.prod(rows) * (length // width), middle, Traffic(0, 2 * words, 0, words), 0, 0),
        Phase(math.prod(rows) * width, ends, Traffic(0, 2, 0, 2 * WARP / width), 0, 0),
    ]


def _step(plan: Plan, axis: int) -> float:
    """How far the window moves from one output to the next."""
    return plan.input_shape[axis] / plan.output_shape[axis]


def _vector_turns(vector_bytes: int, row_bytes: int, is_global: bool) -> float:
    turns = max(1, WARP * vector_bytes / _LINE_BYTES)
    return max(turns, min(WARP, WARP * vector_bytes / row_bytes)) if is_global else turns


def _gather_turns(plan: Plan, stage: Stage, itemsize: int, is_global: bool) -> float:
    """Neighbouring threads read so many words apart: over several cache lines, or in the same banks."""
    channels = plan.grid.channels
    step = _step(plan, plan.grid.row_axis)
    words = stage.width * itemsize / WORD_BYTES * (step if channels < WARP * stage.width else 1)
    if is_global:
        return min(WARP, words + 0.7) if words > 0.3 else 1
    if words <= 1:
        return 1
    if channels == 1 and words == round(words):
        return math.gcd(round(words), WARP)
    return min(math.ceil(words), 2.7)
