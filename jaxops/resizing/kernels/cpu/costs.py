"""What the planner assumes that things cost, in cycles. `benchmarks/tuning/fit_cpu.py` fits the floats.

They only rank plans, so a processor on which they are off loses a little speed and nothing else.
"""

CACHE_LINE = 64
FIRST_CACHE, SECOND_CACHE = 40 << 10, 512 << 10  # bytes that a tile can count on

# For each register of values
BLEND_TAP = 0.75
WIDENING = 0.2
STORE = 0.9
WINDOW_LOAD = 0.8
PERMUTE = 0.55
TABLE_LOAD = 0.6
GATHERED_LANE = 0.55
TRANSPOSE_ROUND = 0.2
TRANSPOSED_TAP = 1.2

# For each cache line
REREAD = 0.75  # from the second cache
SECOND_CACHE_TRIP = 1.1  # there and back
THIRD_CACHE_TRIP = 3.0
MEMORY = 2.0

TILE = 30.0  # finding its place, and starting its loops
RUN_START = 10.0  # until the prefetcher follows a new run of memory


def share_beyond(size: float, capacity: int) -> float:
    """Roughly what part of a working set of `size` bytes misses a cache."""
    return min(max(size / capacity - 0.75, 0), 1)
