"""The one register-tiled inner loop, which serves dense, grouped and pointwise convolution and matmul."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxops.codegen.conversions import convert
from jaxops.codegen.dots import Dot
from jaxops.codegen.function import Index
from jaxops.codegen.values import I64, Pointer, Value
from jaxops.layers.geometry import LANES
from jaxops.layers.kernels.long_sums import sum_in_loop, zero_for
from jaxops.layers.kernels.tensor import Stride


class Upcoming(NamedTuple):
    """Weights that will be needed soon. Fetching a few with each term hides the time that memory takes."""

    start: Pointer
    per_term: int

    @classmethod
    def part_of(cls, start: Pointer, width: int, terms: int, part: Index, parts: int) -> "Upcoming":
        """Shares `terms * width` weights out over `parts` sums."""
        per_term = min(-(-width // parts), 4 * LANES)
        return cls(start + part * (per_term * terms), per_term)


def sum_products(
    start: Pointer,
    pixels: Sequence[int],
    offsets: Pointer,
    terms: int,
    weights: Sequence[Pointer],
    lanes: int,
    upcoming: Sequence[Upcoming],
    dot: Dot,
) -> list[Value]:
    """For each pixel and then each vector of weights, the sum of `start[offsets[k] + pixel] * weights[k]`."""

    def add_term(term: Index, sums: list[Value]) -> list[Value]:
        for each in upcoming:
            for line in range(0, each.per_term, LANES):
                (each.start + (term * each.per_term + line)).prefetch()
        samples = start + offsets[term].resized(I64)
        vectors = [convert((each + term * LANES).load(lanes), start.dtype) for each in weights]
        added: list[Value] = []
        for pixel in pixels:
            sample = samples[pixel].splat(lanes)
            for vector in vectors:
                added.append(dot.add(sample, vector, sums[len(added)]))
        return added

    zero = start.code.constant(zero_for(terms), start.dtype, lanes)
    return sum_in_loop(terms, [zero] * (len(pixels) * len(weights)), add_term)


def weight_vectors(packed: Pointer, terms: int, channel: Index, vectors: int, lanes: int) -> list[Pointer]:
    """Where the weights start for each vector of output channels from `channel` on."""
    stride = Stride(LANES, terms * LANES, 1)
    return [packed + stride.offset(channel + vector * lanes) for vector in range(vectors)]
