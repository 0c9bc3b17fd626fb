"""Predicts a plan's time from what it asks of memory, of the instruction issue and of the L1 cache.

The prices were fitted to timings of thousands of plans on an H100 and an H200. They only have to rank plans.
"""

from __future__ import annotations

import operator
from typing import NamedTuple

from jaxops.core.counts import ceil_div
from jaxops.resizing.kernels.cuda.demands import Bytes, Traffic, Waits, Work, demands, moved_bytes
from jaxops.resizing.kernels.cuda.plan import Plan
from jaxops.runtime.cuda.device import WARP, Gpu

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
        shares=3.37,
        gathered_lanes=0.648,
        products=0.143,
        guards=0.0316,
        global_loads=1.05,
        shared_loads=0.0379,
        table_loads=0.297,
        unpackings=0.0281,
        shifted_words=0.634,
        addresses=0.0983,
        steps=0.507,
        moves=0.0236,
        stores=0.183,
        packings=0.0397,
        post_ops=1.12,
    ),
    Traffic(
        global_reads=0.461, shared_reads=0.801, table_reads=1.55, global_writes=0.33, shared_writes=0.788
    ),
    Waits(
        shares=52.8,
        global_trips=124.0,
        scattered_trips=46.1,
        sliding_trips=32.4,
        spreading_trips=40.9,
        global_loads=11.4,
        table_trips=269.0,
        shared_trips=17.6,
    ),
    Bytes(
        needed=0.0522,
        overlap=0.00726,
        reread=0.00813,
        written=0.0472,
        bulk=0.00985,
        blocks=20.4,
        pieces_read=0.736,
        pieces_written=2.1,
        partial_sectors=1.33,
        drifting_partial_sectors=0.0973,
    ),
    launch=4440.0,
    sharpness=2.03,
    block_start=71.8,
    instruction_wait=32.4,
    tail=0.319,
)


def cycles(plan: Plan, gpu: Gpu, prices: Prices = PRICES) -> float:
    blocks, threads, shared_bytes = plan.launch
    issue = cache = registers = 0.0
    latency = prices.block_start
    for each in demands(plan):
        instructions, warps = _total(each.work, prices.work), ceil_div(each.items, WARP)
        issue += warps * instructions
        cache += warps * _total(each.traffic, prices.traffic)
        waits = _total(each.waits, prices.waits) + instructions * prices.instruction_wait
        latency += ceil_div(each.items, threads) * waits
        registers = max(registers, each.registers)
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
