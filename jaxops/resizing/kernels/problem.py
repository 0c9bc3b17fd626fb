"""`Problem`: what one resize kernel has to compute, on any target."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxops.codegen.conversions import clamp_to, convert
from jaxops.codegen.values import BOOL, F32, F64, Value, intrinsic, unsigned
from jaxops.core.casting import is_float, is_integer
from jaxops.core.post_ops import PostOps
from jaxops.resizing.resampling import Resampling, Rounding, TabledPass

_MAX_PASSES = 3  # with more, neighbouring tiles would redo too much of each other's work
_MAX_FLOAT32_TAPS = 512  # longer sums lose too many bits


@dataclass(frozen=True)
class Problem:
    shape: tuple[int, ...]
    input_dtype: np.dtype
    passes: tuple[TabledPass, ...]
    accumulator: np.dtype | None
    dtype: np.dtype  # of the resized values, which the post-ops receive
    post_ops: PostOps
    operand_shapes: tuple[tuple[int, ...], ...] = ()  # of the same rank as the data
    zero_point: float = 0
    gain: float = 1

    @classmethod
    def chain(
        cls,
        shape: tuple[int, ...],
        input_dtype: np.dtype,
        resampling: Resampling,
        post_ops: PostOps,
        operand_shapes: list[tuple[int, ...]],
    ) -> list[Problem]:
        """The problems that carry out `resampling`, each on the last one's result. Usually there is one."""
        (passes, pads), accumulator = resampling.tabled_passes(), resampling.accumulator
        if accumulator == F32 and any(each.table.taps > _MAX_FLOAT32_TAPS for each in passes):
            accumulator = F64
        if not resampling.is_ordered:
            passes.sort(key=lambda each: each.table.output_length / each.table.input_length)
        groups = [
            tuple(each[start : start + _MAX_PASSES])
            for each in (passes, pads)
            for start in range(0, len(each), _MAX_PASSES)
        ] or [()]
        whole = cls(shape, input_dtype, (*passes, *pads), accumulator, resampling.dtype, post_ops)
        whole = replace(whole, zero_point=resampling.zero_point, gain=resampling.gain)
        return replace(whole, operand_shapes=tuple(operand_shapes)).split(groups)

    def split(self, groups: Sequence[tuple[TabledPass, ...]]) -> list[Problem]:
        """One problem for each group of passes. Operands have to be broadcast to the last one's shapes."""
        shape, dtype, parts = self.shape, self.input_dtype, []
        between = self.input_dtype if self.accumulator is None else self.accumulator
        for group in groups[:-1]:
            parts.append(Problem(shape, dtype, group, self.accumulator, between, PostOps((between,))))
            shape, dtype = parts[-1].output_shape, between
        last = replace(self, shape=shape, input_dtype=dtype, passes=groups[-1], zero_point=0, gain=1)
        parts.append(replace(last, operand_shapes=tuple(map(last._operand_shape, self.operand_shapes))))
        return [replace(parts[0], zero_point=self.zero_point, gain=self.gain), *parts[1:]]

    @cached_property
    def output_shape(self) -> tuple[int, ...]:
        lengths = {each.axis: each.table.output_length for each in self.passes}
        return tuple(lengths.get(axis, length) for axis, length in enumerate(self.shape))

    @property
    def inner_axes(self) -> range:
        """The axes after the last resized one. Kernels treat them as one."""
        return range(max((each.axis for each in self.passes), default=-1) + 1, len(self.shape))

    @property
    def copies(self) -> bool:
        return self.accumulator is None

    @property
    def work_dtype(self) -> np.dtype:
        """What samples are in registers: sums, or else plain bits."""
        return unsigned(self.input_dtype.itemsize) if self.accumulator is None else self.accumulator

    @property
    def source_dtype(self) -> np.dtype:
        """What a kernel loads its input as."""
        return self.work_dtype if self.copies else self.input_dtype

    def stored_dtype(self, rounding: Rounding | None) -> np.dtype:
        """What the results of a pass are in memory, on their way to the next one."""
        if rounding and rounding.saturate_to is not None:
            return np.dtype(rounding.saturate_to)
        return self.work_dtype

    def widened(self, sample: Value, is_input: bool) -> Value:
        """As sums take it. It is one of the input, or else of an earlier pass."""
        wide = convert(sample, self.work_dtype)
        if is_input and self.zero_point:
            wide -= self.zero_point
        return wide * self.gain if is_input and self.gain != 1 else wide

    def typed(self, sample: Value) -> Value:
        """A copy's plain bits in the input's dtype again. A sum stays as it is."""
        if not self.copies:
            return sample
        return sample.differs(0) if self.input_dtype == BOOL else sample.view(self.input_dtype)

    @property
    def zero_weights_suffice(self) -> bool:
        """Whether a zero weight cancels any sample. It does not cancel NaN, and copies never multiply."""
        return not self.copies and not is_float(self.input_dtype)

    @property
    def is_ordered(self) -> bool:
        return any(each.rounding for each in self.passes)

    @cached_property
    def is_bounded(self) -> bool:
        """Whether every sum is known to be finite and to fit in 32 bits."""
        gains = (abs(each.table.weights).sum(axis=1).max() for each in self.passes)
        return (
            is_integer(self.input_dtype)
            and self.gain * math.prod(gains) * 256**self.input_dtype.itemsize < 2**30
        )

    def _operand_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """An operand varies along all of the inner axes or along none."""
        shape = (1,) * (len(self.shape) - len(shape)) + shape
        start = self.inner_axes.start
        return shape[:start] + self.shape[start:] if set(shape[start:]) - {1} else shape


def round_sums(sums: Value, rounding: Rounding) -> Value:
    """As `definition.round_sums`."""
    if sums.dtype.kind == "f":
        sums = intrinsic("round", sums * 2.0**-rounding.shift)
    elif rounding.shift:
        sums = (sums + (1 << rounding.shift - 1)) >> rounding.shift
    return sums if rounding.saturate_to is None else clamp_to(sums, rounding.saturate_to)
