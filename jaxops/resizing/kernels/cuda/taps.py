"""One pass in device code: its table, and the weighted sums that it makes."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxops.codegen.function import Index
from jaxops.codegen.values import F32, I32, U8, U16, U32, Value, multiply_add, select
from jaxops.core.counts import ceil_div
from jaxops.resizing.kernels.cuda.memory import Lanes, load_aligned
from jaxops.resizing.kernels.grid import Axis
from jaxops.resizing.kernels.problem import Problem, round_sums
from jaxops.runtime.cuda.device import VECTOR_BYTES, KernelWriter

# The samples under the tap whose number is the sum of these terms.
Samples = Callable[[Sequence[Index]], Lanes]

# Converting an integer to a float is slow, but a small unsigned one is already a float: a subnormal, which
# is 2**149 times too small and which GPUs multiply at full speed. Two powers of two make up the difference.
_WEIGHT_SCALE, _SUM_SCALE = 2.0**100, 2.0**49


class Taps:
    """A pass over samples of `sample_dtype`. `per_round` is all of its taps, or a power of two to loop by."""

    def __init__(
        self,
        writer: KernelWriter,
        problem: Problem,
        axis: Axis,
        sample_dtype: np.dtype,
        reads_input: bool,
        lanes: int,
        per_round: int,
    ) -> None:
        assert axis.table is not None
        weights = axis.table.weights
        self._code, self._problem, self._rounding = writer.code, problem, axis.rounding
        self._outputs, self.count = weights.shape
        self._lanes, self._round, self._reads_input = lanes, per_round, reads_input
        is_unsigned = sample_dtype in (U8, U16) and problem.zero_point == 0 and problem.gain == 1
        self._as_subnormals = problem.work_dtype == F32 and is_unsigned and _has_modest_weights(problem)
        self._can_be_absent = (weights == 0).any(axis=0) & (not problem.zero_weights_suffice)
        self._first = writer.table(axis.table.first.astype(I32))

        # Chunks of taps fill one load each, and those of neighbouring outputs are neighbours in memory.
        dtype = I32 if problem.copies else problem.work_dtype
        self._chunk = min(VECTOR_BYTES // dtype.itemsize, 1 << (per_round - 1).bit_length())
        padded = np.zeros((self._outputs, ceil_div(self.count, self._chunk), self._chunk), dtype)
        scale = _WEIGHT_SCALE if self._as_subnormals else 1
        padded.reshape(self._outputs, -1)[:, : self.count] = weights * scale
        self._has_weights = not problem.copies or self._can_be_absent.any()
        self._weights = writer.table(padded.swapaxes(0, 1) if self._has_weights else padded[:0])

    def first(self, output: Value) -> Value:
        return self._first[output].resized(output.dtype)

    def prepared(self, samples: Lanes) -> Lanes:
        """Samples in the form that sums take."""
        if self._as_subnormals:
            return [x.resized(U32).view(F32) for x in samples]
        return [self._problem.widened(x, self._reads_input) for x in samples]

    def summer(self, outputs: Sequence[Value]) -> Callable[[Samples], Lanes]:
        """Makes sums of prepared samples, for an output per lane or one for them all.

        The weights of an unrolled pass are loaded here, once for any number of sums.
        """
        if not self._has_weights:
            return lambda samples: samples([0])
        if self._round < self.count:
            return lambda samples: self.finished(self._loop(outputs, samples))
        weights = self._load(outputs, 0, self.count)
        return lambda samples: self.finished(self._add(None, weights, samples, 0, self._can_be_absent))

    def added(self, sums: Lanes | None, output: Value, samples: Samples) -> Lanes:
        """Unfinished `sums`, plus all the taps of an unrolled pass."""
        return self._add(sums, self._load([output], 0, self.count), samples, 0, self._can_be_absent)

    def _load(self, outputs: Sequence[Value], start: Index, count: int) -> list[Lanes]:
        """The weights of `count` taps, for each output. `start` is a multiple of the chunk."""
        row, taps, loaded = self._weights + start * self._outputs, range(0, count, self._chunk), []
        for output in outputs:
            chunks = (row + output * self._chunk + tap * self._outputs for tap in taps)
            loaded.append([weight for chunk in chunks for weight in load_aligned(chunk, self._chunk)])
        return loaded

    def _add(
        self, sums: Lanes | None, weights: list[Lanes], samples: Samples, start: Index, absences: np.ndarray
    ) -> Lanes:
        for tap, can_be_absent in enumerate(absences):
            added = []
            for lane, x in enumerate(samples([start, tap])):
                weight, total = weights[lane % len(weights)][tap], sums[lane] if sums else x.like(0)
                term = x if self._problem.copies else multiply_add(x, weight, total)
                added.append(select(weight.differs(0), term, total) if can_be_absent else term)
            sums = added
        assert sums is not None
        return sums

    def _loop(self, outputs: Sequence[Value], samples: Samples) -> Lanes:
        rounds, rest = divmod(self.count, self._round)
        absences = np.full(self._round, self._can_be_absent.any())
        zero = self._code.constant(0, self._problem.work_dtype)
        variables = [self._code.variable(zero) for _ in range(self._lanes)]
        for start in self._code.range(outputs[0].like(0), rounds * self._round, self._round):
            weights = self._load(outputs, start, self._round)
            sums = self._add([each.value for each in variables], weights, samples, start, absences)
            for variable, total in zip(variables, sums, strict=True):
                variable.value = total
        sums, done = [each.value for each in variables], self.count - rest
        return self._add(sums, self._load(outputs, done, rest), samples, done, absences[:rest])

    def finished(self, sums: Lanes) -> Lanes:
        if self._as_subnormals:
            sums = [x * _SUM_SCALE for x in sums]
        return [round_sums(x, self._rounding) for x in sums] if self._rounding else sums


def _has_modest_weights(problem: Problem) -> bool:
    return all(abs(each.table.weights).max() < 2**20 for each in problem.passes)
