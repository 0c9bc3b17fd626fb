"""`Resampling`: the complete, hashable description of one resize, whatever convention it came from."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxops.core.arguments import Length
from jaxops.core.casting import is_integer
from jaxops.resizing.limits import check_passes
from jaxops.resizing.taps import Sampling, TapTable

_CLOSE_ZOOM = 4


@dataclass(frozen=True)
class Rounding:
    """What a fixed-point convention does to the sums of one pass.

    It divides by `2**shift`, rounds to a whole number with ties away from zero (upward for integer sums),
    and clamps to the range of the integer type `saturate_to`, if there is one.
    """

    shift: int = 0
    saturate_to: np.dtype | None = None


@dataclass(frozen=True)
class Pass:
    axis: int
    sampling: Sampling
    rounding: Rounding | None = None


class TabledPass(NamedTuple):
    axis: int
    table: TapTable
    rounding: Rounding | None


@dataclass(frozen=True)
class Resampling:
    """One pass per axis, then a saturating cast to `dtype`.

    `accumulator` is float32, float64, or int32 for tables of whole numbers. None means that every table
    picks one input, whose bits are copied. Passes run in the order given only if one of them rounds.
    Sums take each input as `(x - zero_point) * gain`, which keeps their zeros exact and their range small.
    Only integer data has a zero point, and either needs a table that is not the identity.
    """

    passes: tuple[Pass, ...]
    accumulator: np.dtype | None
    dtype: np.dtype
    transposed: bool = False
    zero_point: float = 0
    gain: float = 1

    def __post_init__(self) -> None:
        check_passes(self.passes)

    def __repr__(self) -> str:
        passes = ", ".join(f"{each.axis}: {each.sampling}" for each in self.passes)
        load = f" of (x - {self.zero_point:g}) * {self.gain:g}" if self.zero_point or self.gain != 1 else ""
        return f"{{{passes}}}{'.T' if self.transposed else ''}{load}"

    @property
    def is_ordered(self) -> bool:
        return any(each.rounding for each in self.passes)

    def output_shape(self, shape: tuple[Length, ...]) -> tuple[Length, ...]:
        result = list(shape)
        for each in self.passes:
            result[each.axis] = each.sampling.input_length if self.transposed else each.sampling.output_length
        return tuple(result)

    def keeps_offsets(self, rtol: float = 1e-5) -> bool:
        """Whether each output's weights are known to sum to one, so that an offset passes through."""

        def sums_to_one(each: Pass) -> bool:
            lengths = each.sampling.input_length, each.sampling.output_length
            if not all(isinstance(length, int) and length for length in lengths):
                return False
            one = 2.0 ** (each.rounding.shift if each.rounding else 0)
            return np.allclose(each.sampling.table().weights.sum(axis=1), one, rtol=rtol, atol=0)

        return not self.transposed and self.gain == 1 and all(map(sums_to_one, self.passes))

    def tabled_passes(self) -> tuple[list[TabledPass], list[TabledPass]]:
        """The passes that do something, and then any that only pad their result with zeros.

        Traced tables cannot be transposed, and are left as they are.
        """
        passes, pads = [], []
        for each in self.passes:
            table = each.sampling.table()
            if self.transposed and not table.is_traced:
                (start, stop), length = table.span, table.input_length
                # The inputs around a small crop would otherwise get as many taps as those inside it.
                if _CLOSE_ZOOM * (stop - start) < min(length, table.output_length):
                    padding = TapTable.picking(stop - start, np.arange(length) - start).trimmed()
                    pads.append(TabledPass(each.axis, padding, None))
                    table = table.unpadded(start, length - stop)
                table = table.transposed()
            if each.rounding or not table.is_identity:
                passes.append(TabledPass(each.axis, table, each.rounding))
        return passes, pads

    def batched(self) -> Resampling:
        """The same resize on data with one more leading axis."""
        return replace(self, passes=tuple(replace(each, axis=each.axis + 1) for each in self.passes))

    def transpose(self, input_dtype: np.dtype) -> Resampling:
        """The transposed map, from this one's result back to its floating-point input."""
        accumulator = (
            accumulator_for(self.dtype, input_dtype) if self.accumulator is None else self.accumulator
        )
        return Resampling(self.passes, accumulator, input_dtype, not self.transposed, gain=self.gain)


def accumulator_for(input_dtype: np.dtype, dtype: np.dtype) -> np.dtype:
    """float32, unless the input or the result holds more than that resolves."""
    wide_integers = is_integer(dtype) and is_integer(input_dtype) and input_dtype.itemsize >= 4
    return np.dtype(np.float64 if wide_integers or np.float64 in (input_dtype, dtype) else np.float32)
