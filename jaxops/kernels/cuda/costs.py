"""Predicts a plan's time from what it asks of memory, of the instruction issue and of the L1 cache.

The prices were fitted to timings of thousands of plans on an H100 and an H200. They only have to rank plans.
"""

from __future__ import annotations

import operator
from typing import NamedTuple

from jaxops.kernels.cuda.demands import Bytes, Traffic, Waits, Work, moved_bytes, phases
from jaxops.kernels.cuda.device import WARP, Gpu
from jaxops.kernels.cuda.plan import Plan, ceil_div

_REGISTERS, _SHARED_BYTES, _THREADS, _BLOCKS = 65536, 200 * 1024, 2048, 32  # of one multiprocessor


class Prices(NamedTuple):
    """In cycles of one multiprocessor."""

    work: Work
    traffic: Traffic
    waits: Waits
    bytes: Bytes
    launch: float
    sharpness: float  # how well the four resources overlap
    block_start: float
    instruction_wait: float
    tail: float  # the share of a last wave of blocks that is spent half idle


PRICES = Prices(
    Work(
        shares=2.64,
        gathered_lanes=1.26,
        products=0.187,
        guards=0.0566,
        global_loads=1.13,
        shared_loads=0.0722,
        table_loads=0.381,
        unpackings=0.0388,
        shifted_words=0.747,
        addresses=0.119,
        steps=0.738,
        moves=0.0558,
        stores=0.326,
        packings=0.0786,
        post_ops=1.38,
    ),
    Traffic(
        global_reads=0.613, shared_reads=0.861, table_reads=1.02, global_writes=0.879, shared_writes=0.648
    ),
    Waits(
        shares=56.3,
        global_trips=164.0,
        scattered_trips=73.6,
        sliding_trips=90.7,
        spreading_trips=50,
        global_loads=13.8,
        table_trips=245.0,
        shared_trips=21.2,
    ),
    Bytes(
        needed=0.0707,
        overlap=0.00573,
        reread=0.0154,
        written=0.0678,
        pieces_read=0.493,
        pieces_written=0.691,
        partial_sectors=0.866,
        drifting_partial_sectors=0.258,
    ),
    launch=4390.0,
    sharpness=2.16,
    block_start=117.0,
    instruction_wait=22.9,
    tail=0.349,
)


def cycles(plan: Plan, gpu: Gpu, prices: Prices = PRICES) -> float:
    blocks, threads, shared_bytes = plan.launch
    issue = cache = registers = 0.0
    latency = prices.block_start
    for phase in phases(plan):
        instructions, warps = _total(phase.work, prices.work), ceil_div(phase.items, WARP)
        issue += warps * instructions
        cache += warps * _total(phase.traffic, prices.traffic)
        waits = _total(phase.waits, prices.waits) + instructions * prices.instruction_wait
        latency += ceil_div(phase.items, threads) * waits
        registers = max(registers, phase.registers)
    turns = ceil_div(blocks, gpu.processors)
    waves = max(1, turns / resident_blocks(threads, registers, shared_bytes))
    memory = blocks / gpu.processors * _total(moved_bytes(plan), prices.bytes)
    times = memory, turns * issue, turns * cache, waves * latency
    busy = sum(each**prices.sharpness for each in times) ** (1 / prices.sharpness)
    return prices.launch + busy * (1 + prices.tail / waves * (waves > 1))


def resident_blocks(threads: int, registers: float, shared_bytes: int) -> float:
    by_registers = _REGISTERS / (threads * min(registers, 255))
    return max(1, min(_BLOCKS, _THREADS // threads, by_registers, _SHARED_BYTES // (shared_bytes + 1024)))


def _total(amounts: tuple[float, ...], prices: tuple[float, ...]) -> float:
    return sum(map(operator.mul, amounts, prices))
