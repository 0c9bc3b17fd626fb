"""Predicts a plan's time from what it asks of memory, of the instruction issue and of the L1 cache.

The prices only have to rank plans. `benchmarks/tuning/fit_gpu.py` fits them, to timings on Hopper.
"""

from jaxops.resizing.kernels.cuda.demands import Amounts, Demands, demands
from jaxops.resizing.kernels.cuda.plan import Plan
from jaxops.runtime.cuda.device import Gpu

# In cycles of one multiprocessor. `demands.py` says what each term counts, and `priced` uses the last three.
PRICES = {
    "shares": 3.39,
    "steps": 0.297,
    "products": 0.209,
    "global_loads": 1.33,
    "unpackings": 0.191,
    "shifted_words": 0.657,
    "post_ops": 1.02,
    "global_reads": 0.208,
    "shared_reads": 0.895,
    "shared_writes": 0.831,
    "table_reads": 1.59,
    "global_trips": 125.0,
    "shared_trips": 89.1,
    "table_trips": 300.0,
    "needed_bytes": 0.0462,
    "overlap_bytes": 0.0133,
    "reread_bytes": 0.00688,
    "bulk": 0.00923,
    "blocks": 23.5,
    "pieces_written": 1.75,
    "partial_sectors": 1.08,
    "instruction_wait": 20.7,
    "launch": 5920.0,
    "tail": 0.256,
}


def cycles(plan: Plan, gpu: Gpu, prices: Amounts = PRICES) -> float:
    return priced(demands(plan, gpu), prices)


def priced(asked: Demands, prices: Amounts) -> float:
    """Only arithmetic, so that a fit can pass arrays."""
    issue = cache = latency = 0.0
    for phase in asked.phases:
        instructions = _total(phase.work, prices)
        issue += asked.blocks * phase.warps * instructions
        cache += asked.blocks * phase.warps * _total(phase.traffic, prices)
        waits = instructions * prices["instruction_wait"] + _total(phase.waits, prices)
        latency += asked.waves * phase.rounds * waits
    memory = asked.blocks * _total(asked.memory, prices)
    busy = (memory**2 + issue**2 + cache**2 + latency**2) ** 0.5  # The four overlap, but not fully.
    has_tail = asked.waves > 1  # A last wave of blocks leaves the GPU partly idle.
    return prices["launch"] + busy * (1 + has_tail * prices["tail"] / asked.waves)


def _total(amounts: Amounts, prices: Amounts) -> float:
    return sum([amount * prices[term] for term, amount in amounts.items()])
