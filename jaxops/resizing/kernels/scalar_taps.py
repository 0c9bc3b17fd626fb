"""A tap table in generated code, for loops in which every lane of a vector has the same taps."""

from collections.abc import Callable

import numpy as np

from jaxops.codegen.constants import Constants
from jaxops.codegen.function import Index
from jaxops.codegen.values import I32, I64, Value, multiply_add, unsigned
from jaxops.resizing.kernels.problem import Problem
from jaxops.resizing.taps import TapTable


class ScalarTaps:
    """Every output has `count` taps, each with its own index, and no sum needs a branch or a mask.

    Zero times an infinite sample would be NaN. So an absent tap reads the output's heaviest input again,
    with a weight of the same sign that is too small to change a finite sum.
    """

    def __init__(self, constants: Constants, table: TapTable, problem: Problem, unrolled: bool) -> None:
        dtype, absent = problem.work_dtype, table.weights == 0
        indices = table.first.astype(I32)[:, None] + np.arange(table.taps, dtype=I32)
        weights = table.weights.astype(dtype)
        if not problem.zero_weights_suffice and not problem.copies and absent.any():
            heaviest = abs(weights).argmax(axis=1)[:, None]
            negligible = np.take_along_axis(weights, heaviest, axis=1) * 2.0 ** (-8 * dtype.itemsize)
            np.copyto(indices, np.take_along_axis(indices, heaviest, axis=1), where=absent)
            np.copyto(weights, negligible, where=absent)
        self.count: Index = table.taps if unrolled or table.taps == 1 else constants.integer(table.taps)
        self._indices = constants.array(indices)
        self._weights = None if problem.copies else constants.array(weights)
        self._masks = None
        if not problem.zero_weights_suffice and (empty := absent.all(axis=1)).any():
            self._masks = constants.array((empty.astype(I64) - 1).astype(unsigned(dtype.itemsize)))

    def index(self, output: Index, tap: Index) -> Value:
        return self._indices[output * self.count + tap].resized(I64)

    def weight(self, output: Index, tap: Index) -> Value:
        assert self._weights is not None
        return self._weights[output * self.count + tap]

    def weighted_sums(self, output: Index, samples: Callable[[Value], list[Value]]) -> list[Value]:
        """`samples(index)` loads one input for each of several sums that share this output's taps."""

        def add_tap(tap: Index, totals: list[Value] | None) -> list[Value]:
            loaded = samples(self.index(output, tap))
            if self._weights is None:
                return loaded
            weight = self.weight(output, tap)
            pairs = zip(loaded, totals or [loaded[0].like(0)] * len(loaded), strict=True)
            return [multiply_add(weight, *pair) for pair in pairs]

        return [self.zero_if_empty(output, total) for total in self._indices.code.fold(self.count, add_tap)]

    def zero_if_empty(self, output: Index, total: Value) -> Value:
        """An output with no taps at all is zero, whatever its stand-in input holds."""
        if self._masks is None:
            return total
        return (total.view(self._masks.dtype) & self._masks[output]).view(total.dtype)
