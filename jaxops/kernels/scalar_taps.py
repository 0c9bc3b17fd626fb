"""A tap table in generated code, for loops in which every lane of a vector has the same taps."""

import numpy as np

from jaxops.kernels.ir.constants import Constants
from jaxops.kernels.ir.function import Index
from jaxops.kernels.ir.values import I32, I64, Value, unsigned
from jaxops.kernels.problem import Problem
from jaxops.resizing.taps import TapTable


class ScalarTaps:
    """Every output has `count` taps, each with its own index, and no sum needs a branch or a mask.

    Zero times an infinite sample would be NaN. So an absent tap reads the output's heaviest input again,
    with a weight of the same sign that is too small to change a finite sum.
    """

    def __init__(self, constants: Constants, table: TapTable, problem: Problem, unrolled: bool) -> None:
        dtype, indices, weights = problem.work_dtype, table.indices, table.weights
        absent = weights == 0
        if not problem.zero_weights_suffice and not problem.copies and absent.any():
            heaviest = abs(weights).argmax(axis=1)[:, None]
            negligible = np.take_along_axis(weights, heaviest, axis=1) * 2.0 ** (-8 * dtype.itemsize)
            indices = np.where(absent, table.first[:, None] + heaviest, indices)
            weights = np.where(absent, negligible, weights)
        self.count: Index = table.taps if unrolled or table.taps == 1 else constants.integer(table.taps)
        self._indices = constants.array(indices.astype(I32))
        self._weights = None if problem.copies else constants.array(weights.astype(dtype))
        self._masks = None
        if not problem.zero_weights_suffice and (empty := absent.all(axis=1)).any():
            self._masks = constants.array((empty.astype(I64) - 1).astype(unsigned(dtype.itemsize)))

    def index(self, output: Index, tap: Index) -> Value:
        return self._indices[output * self.count + tap].resized(I64)

    def weight(self, output: Index, tap: Index) -> Value:
        assert self._weights is not None
        return self._weights[output * self.count + tap]

    def zero_if_empty(self, output: Index, total: Value) -> Value:
        """An output with no taps at all is zero, whatever its stand-in input holds."""
        if self._masks is None:
            return total
        return (total.view(self._masks.dtype) & self._masks[output]).view(total.dtype)
