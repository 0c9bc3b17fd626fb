"""Finds the tiles that Winograd's method would spoil.

Its transforms spread the rounding error of a tile's largest input over all of the tile's outputs, and a NaN
or an infinity likewise. That is harmless only if each output's own window holds an input of similar size.
"""

import functools
import math

from jaxops.codegen.function import Index
from jaxops.codegen.values import F32, I32, Pointer, Value, maximum, select
from jaxops.layers.kernels.plan import Plan
from jaxops.layers.kernels.tensor import Tensor

_MAX_CONTRAST = 16
# Data and weights within this factor of 1 leave the transforms room to neither overflow nor vanish.
SAFE_RANGE = 2.0**40


def contrast_bytes(plan: Plan) -> int:
    return 4 * math.prod(plan.staged_shape[1:3])


class Contrast:
    """Magnitudes are held as integers, which keep the order of floats and put NaN above infinity."""

    def __init__(self, plan: Plan, memory: Pointer) -> None:
        self._plan, self._magnitudes = plan, memory.to(I32)

    def measure(self, staged: Tensor) -> None:
        """Stores each pixel's largest magnitude."""
        code, (planes, rows, columns, block) = staged.start.code, self._plan.staged_shape
        plane = rows * columns * block
        for pixel in code.range(0, rows * columns):
            most = code.variable(code.constant(0, I32, block))
            for offset in code.range(0, planes * plane, plane):
                bits = (staged.start + (offset + pixel * block)).load(block).view(I32)
                most.value = maximum(most.value, bits & 0x7FFFFFFF)
            self._magnitudes[pixel] = _across_lanes("smax", most.value)

    def is_low(self, top: Index, left: Index, height: Value, width: Value) -> Value:
        """For the tile at this place in the box, which may have fewer outputs than a whole one."""
        code, side, columns = height.code, self._plan.winograd, self._plan.staged_shape[2]
        starts = (self._magnitudes + ((top + row) * columns + left) for row in range(side + 2))
        rows = [_largest([(start + tap).load(side) for tap in range(3)]) for start in starts]
        windows = [_largest(rows[row : row + 3]) for row in range(side)]
        peak = _across_lanes("smax", _largest(windows))
        least = code.constant(0x7FFFFFFF, I32, side)
        for row, window in enumerate(windows):
            least = select((window < least) & (height > row), window, least)
        least = select(code.vector(range(side), I32) < width.resized(I32), least, peak)
        low, high = _across_lanes("smin", least).view(F32), peak.view(F32)
        is_in_range = (high < SAFE_RANGE) & (high > 1 / SAFE_RANGE)
        return peak.equals(0) | (is_in_range & (low * _MAX_CONTRAST >= high))


def _largest(vectors: list[Value]) -> Value:
    return functools.reduce(maximum, vectors)


def _across_lanes(operation: str, vector: Value) -> Value:
    code = vector.code
    return code.call(f"llvm.vector.reduce.{operation}.v{vector.lanes}i32", vector, like=code.constant(0, I32))
