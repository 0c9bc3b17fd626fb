"""Counts what a plan asks of the GPU. `costs` puts a price on each of these amounts."""

import math
from typing import NamedTuple

from jaxops.core.counts import ceil_div, round_up
from jaxops.resizing.kernels.cuda.memory import WORD_BYTES
from jaxops.resizing.kernels.cuda.plan import Phase, Plan
from jaxops.runtime.cuda.device import SECTOR_BYTES, VECTOR_BYTES, WARP, Gpu

_REGISTERS, _SHARED_BYTES, _THREADS, _BLOCKS = 65536, 200 * 1024, 2048, 32  # of one multiprocessor
_LINE_BYTES = 128
_SMALL_TILE_BYTES = 16 * 1024
_SCATTERED_BANK_TURNS = 2.7  # of a warp whose words fall in banks at random

Amounts = dict[str, float]  # by the name of a term


class PhaseDemands(NamedTuple):
    """The threads' work between two barriers. The copy that realigns a result counts as phases too."""

    warps: int
    rounds: int  # the shares that one thread takes
    work: Amounts  # the instructions of one share
    traffic: Amounts  # a warp's turns at the L1 cache, which also holds shared memory
    waits: Amounts  # the loads that a thread waits for, one after the other


class Demands(NamedTuple):
    blocks: int  # on the busiest multiprocessor
    waves: float  # of blocks that it runs together
    phases: list[PhaseDemands]
    memory: Amounts  # what one block moves to and from it


def demands(plan: Plan, gpu: Gpu) -> Demands:
    blocks = ceil_div(plan.launch.blocks, gpu.processors)
    phases = [_phase_demands(plan, number) for number in range(len(plan.phases))]
    if plan.realigns:
        phases += _realigning_demands(plan)
    return Demands(blocks, max(1, blocks / _resident_blocks(plan)), phases, _memory_demands(plan))


def _resident_blocks(plan: Plan) -> float:
    registers = min(max(_registers(plan, phase) for phase in plan.phases), 255)
    by_registers = _REGISTERS / (plan.threads * registers)
    by_shared_memory = _SHARED_BYTES // (plan.launch.shared_bytes + 1024)
    return max(1, min(_BLOCKS, _THREADS // plan.threads, by_registers, by_shared_memory))


def _registers(plan: Plan, phase: Phase) -> float:
    """Roughly. Each lane holds a sum, its taps along the row, and a sliding window or the open sums."""
    held = 1 + plan.unrolling(phase).get(plan.grid.row_axis, 0)
    if phase.slides:
        held += plan.taps(phase.walk)
    if phase.spreads:
        held += len(plan.spread_tables(phase.walk))
    return 28 + phase.lanes * held


def _memory_demands(plan: Plan) -> Amounts:
    first, tile = plan.phases[0], plan.boxes[-1]
    read, needed, loaded = 1, 1.0, float(math.prod(plan.boxes[1][:-1]) * plan.boxes[0][-1])
    for axis, length in enumerate(plan.boxes[0]):
        # Skipped rows are never read, but the skipped inputs of a row share their sectors with others.
        if axis in first.axes and axis != plan.grid.row_axis:
            length = min(length, tile[axis] * plan.taps(axis))
            is_read_once = axis == first.walk and (first.slides or first.spreads)
            loaded *= _new_inputs(plan, axis) if is_read_once else plan.taps(axis)
        read *= length
        needed *= min(length, tile[axis] * _pitch(plan, axis))
    itemsize = plan.dtypes[0].itemsize
    moved = needed * itemsize + math.prod(tile) * plan.dtypes[-1].itemsize
    cut = max((axis for axis, length in enumerate(plan.output_shape) if tile[axis] < length), default=0)
    return {
        "needed_bytes": moved,
        "overlap_bytes": (read - needed) * itemsize,  # also read by a neighbour
        "reread_bytes": max(0, loaded - read) * itemsize,  # read again for another output
        "bulk": moved * math.log2(1 + moved / _SMALL_TILE_BYTES),  # Large tiles scatter the GPU's accesses.
        "blocks": 1,
        "pieces_written": math.prod(tile[:cut]),  # contiguous runs
        "partial_sectors": _partial_sectors(plan),
    }


class _Sums(NamedTuple):
    """What one lane of a share does."""

    samples: float
    products: float
    table_loads: float
    trips: float  # each loads some samples together


def _sums(plan: Plan, phase: Phase, steps: int, at_once: int) -> _Sums:
    """Works back from the outputs, since each pass asks the one before it for a sample per tap."""
    samples, products, table_loads = float(steps), 0.0, 0.0
    trips = steps / at_once
    for axis, unrolled in reversed(plan.unrolling(phase).items()):
        taps = plan.taps(axis)
        if axis == phase.walk and phase.spreads:
            tables = plan.spread_tables(axis)
            chunks = steps + len(tables) - 1
            samples = chunks * tables[0].taps
            products += samples * len(tables)
            table_loads += chunks * (1 + len(tables) * ceil_div(tables[0].taps, 4))
            trips = chunks
            continue
        lookups: float = steps if axis == phase.walk else 1
        if unrolled < taps:  # A loop over taps loads their weights again for each sum.
            lookups = samples
        if axis == plan.grid.row_axis:
            lookups *= phase.lanes * (1 + phase.width / plan.grid.channels)
        table_loads += lookups * (1 + taps / 4)
        trips *= ceil_div(taps, unrolled)
        samples *= taps
        products += samples
        if axis == phase.walk and phase.slides:
            samples = taps + (steps - 1) * _new_inputs(plan, axis)
            trips = samples - taps + 1
    return _Sums(samples, 0 if plan.problem.copies else products, table_loads, trips)


class _Loads(NamedTuple):
    """What it takes to load one sample for every lane."""

    instructions: int
    turns: float  # of each load, at the cache
    shifted_words: float = 0  # to cut a vector out of two aligned ones


def _vectors(plan: Plan, number: int) -> _Loads:
    phase = plan.phases[number]
    size = phase.width * plan.dtypes[number].itemsize
    is_ragged = number == 0 and plan.input_shape[-1] % phase.width != 0
    parts = ceil_div(size, VECTOR_BYTES) * (2 if is_ragged else 1)
    loads = phase.width if size < WORD_BYTES else parts
    shifted_words = 3 + size / WORD_BYTES if is_ragged else 0
    turns = max(_vector_turns(size), _rows_in_a_warp(plan, number)) if number == 0 else _vector_turns(size)
    return _Loads(phase.groups * loads, turns, phase.groups * shifted_words)


def _gathers(plan: Plan, number: int) -> _Loads:
    """Neighbouring threads read so many words apart: over several cache lines, or in the same banks."""
    phase = plan.phases[number]
    pitch = _pitch(plan, plan.grid.row_axis) if plan.grid.channels < WARP * phase.width else 1
    words = phase.width * plan.dtypes[number].itemsize / WORD_BYTES * pitch
    rows = _rows_in_a_warp(plan, number)
    if number == 0:
        turns = min(WARP, words + rows)
    elif words <= 1:
        turns = min(rows, 1.5)
    else:
        turns = min(math.ceil(words), _SCATTERED_BANK_TURNS)
    return _Loads(phase.lanes, turns)


def _rows_in_a_warp(plan: Plan, number: int) -> float:
    """Each of them lies in cache lines of its own."""
    return max(1, WARP / plan.items(number)[-1])


def _phase_demands(plan: Plan, number: int) -> PhaseDemands:
    phase, box, shares = plan.phases[number], plan.boxes[number + 1], plan.items(number)
    at_once = plan.steps_at_once(phase, box)
    steps = round_up(phase.steps(box), at_once)
    sums = _sums(plan, phase, steps, at_once)
    loads = _gathers(plan, number) if plan.grid.row_axis in phase.axes else _vectors(plan, number)
    is_first, is_last = number == 0, number == len(plan.phases) - 1
    work = {
        "shares": 1,
        "steps": steps / at_once + (sums.samples if phase.slides else 0),
        "products": sums.products * phase.lanes,
        "global_loads": sums.samples * loads.instructions if is_first else 0,
        "unpackings": sums.samples * phase.lanes if _unpacks(plan, number) else 0,
        "shifted_words": sums.samples * loads.shifted_words,
        "post_ops": steps * phase.lanes * len(plan.problem.post_ops.steps) if is_last else 0,
    }
    reads = sums.samples * loads.instructions * loads.turns
    stored_bytes = phase.width * plan.dtypes[number + 1].itemsize
    writes = steps * phase.groups * ceil_div(stored_bytes, VECTOR_BYTES) * _vector_turns(stored_bytes)
    traffic = {
        "global_reads": reads if is_first else 0,
        "shared_reads": 0 if is_first else reads,
        "shared_writes": writes if number < len(plan.shared_shapes) else 0,
        "table_reads": sums.table_loads,
    }
    waits = {
        "global_trips": sums.trips if is_first else 0,
        "shared_trips": 0 if is_first else sums.trips,
        "table_trips": steps / at_once if phase.walk in phase.axes else 0,
    }
    return _dealt(plan, math.prod(shares), work, traffic, waits)


def _unpacks(plan: Plan, number: int) -> bool:
    """Whether narrow samples take an instruction before their sum. A gathered integer arrives whole."""
    axes = plan.phases[number].axes
    if not axes or plan.problem.copies or plan.dtypes[number].itemsize >= WORD_BYTES:
        return False
    return not (plan.grid.row_axis in axes and plan.problem.zero_weights_suffice)


def _realigning_demands(plan: Plan) -> list[PhaseDemands]:
    (*rows, length), width = plan.pieces, plan.piece_width
    pieces, words = math.prod(rows), width * plan.dtypes[-1].itemsize / WORD_BYTES
    work, waits = {"shares": 1, "shifted_words": 3 + words}, {"shared_trips": 1.0}
    phases = [_dealt(plan, pieces * (length // width + 2), work, {"shared_reads": 2 * words}, waits)]
    if plan.has_ragged_pieces:  # Their ends are copied an element at a time.
        phases.append(_dealt(plan, pieces * 2 * width, {"shares": 1}, {"shared_reads": 1}, waits))
    return phases


def _dealt(plan: Plan, shares: int, work: Amounts, traffic: Amounts, waits: Amounts) -> PhaseDemands:
    return PhaseDemands(ceil_div(shares, WARP), ceil_div(shares, plan.threads), work, traffic, waits)


def _partial_sectors(plan: Plan) -> float:
    """A warp's store leaves a sector unfinished wherever one of its contiguous runs ends inside one."""
    tile, shape, last = plan.boxes[-1], plan.output_shape, plan.phases[-1]
    if plan.realigns:
        axis, run, warp = len(plan.pieces) - 1, plan.pieces[-1], math.inf
    else:
        across = plan.items(len(plan.phases) - 1)[-1]
        axis, run, warp = plan.grid.row_axis, min(tile[-1], across * last.width), WARP * last.width
        # Whole rows join up, unless a thread writes them one after the other.
        outermost = last.walk + 1 if last.steps(tile) > 1 else 0
        while axis > outermost and run == math.prod(shape[axis:]):
            axis -= 1
            run *= tile[axis]
    itemsize, stride = plan.dtypes[-1].itemsize, math.prod(shape[axis:])
    misaligned = 1 - math.gcd(SECTOR_BYTES, run * itemsize, stride * itemsize) / SECTOR_BYTES
    ends = 2 * math.prod(tile) * (1 / run + 1 / warp)
    stores_per_end = 2 if plan.realigns and plan.has_ragged_pieces else 1
    return ends * stores_per_end * misaligned


def _pitch(plan: Plan, axis: int) -> float:
    """How far the window moves from one output to the next."""
    return plan.input_shape[axis] / plan.output_shape[axis]


def _new_inputs(plan: Plan, axis: int) -> float:
    return min(_pitch(plan, axis), plan.taps(axis))


def _vector_turns(vector_bytes: int) -> float:
    return max(1, WARP * vector_bytes / _LINE_BYTES)
