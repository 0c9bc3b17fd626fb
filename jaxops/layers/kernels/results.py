"""Applies the post-ops to a tile of sums, and stores it."""

from collections.abc import Iterable, Sequence

from jaxops.codegen.conversions import convert
from jaxops.codegen.function import Index
from jaxops.codegen.values import Pointer, Value
from jaxops.layers.kernels.plan import Plan
from jaxops.layers.kernels.tensor import Steps, Tensor, moved

# Longer post-ops, such as an exponential, run in a loop, which keeps the code small.
_MAX_UNROLLED_STEPS = 8
_CONVERSION_STEPS = 6  # more for an int8 layer, whose sums and residual are dequantized and then quantized


class Results:
    def __init__(self, plan: Plan, result: Pointer, operands: Sequence[Pointer]) -> None:
        self._plan, layer, problem = plan, plan.layer, plan.problem
        self._result = Tensor.of(result, layer.output_shape, layer.target)
        self._post_ops = Steps(problem.post_ops, operands, problem.operand_shapes, layer.target)

    def store_tile(
        self,
        corner: Sequence[Index],
        sums: Sequence[Value],
        shape: Sequence[int],
        wanted: Sequence[Index] = (),
    ) -> None:
        """`sums` has `shape`: rows, columns and vectors. `wanted` limits the rows and columns."""
        code, lanes, post_ops = sums[0].code, self._plan.lanes, self._plan.problem.post_ops
        tile = code.stack(sums[0].dtype, len(sums) * lanes)  # in registers, if no loop indexes it
        for number, total in enumerate(sums):
            (tile + number * lanes).store(total)
        most = _MAX_UNROLLED_STEPS + _CONVERSION_STEPS * self._plan.layer.is_integer
        is_unrolled = len(post_ops.steps) <= most and post_ops.is_cheap

        def each(count: Index) -> Iterable[Index]:
            if isinstance(count, int) and (is_unrolled or count == 1):
                return range(count)
            return code.range(0, count)

        image, channel, *place = corner
        rows, columns = wanted or shape[:2]
        for vector in each(shape[2]):
            for row in each(rows):
                for column in each(columns):
                    total = (tile + ((row * shape[1] + column) * shape[2] + vector) * lanes).load(lanes)
                    index = image, channel + vector * lanes, *moved(place, row, column)
                    rounded = convert(total, post_ops.input_dtypes[0])
                    self._result.store(index, self._post_ops.apply(rounded, index))
