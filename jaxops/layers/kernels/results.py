"""Applies the post-ops to a tile of sums, and stores it."""

from collections.abc import Iterable, Sequence

from jaxops.codegen.conversions import convert
from jaxops.codegen.function import Index
from jaxops.codegen.values import Pointer, Value
from jaxops.layers.definition import operand_shape
from jaxops.layers.kernels.plan import Plan
from jaxops.layers.kernels.requantize import emit_requantizing
from jaxops.layers.kernels.tensor import Tensor

# Longer post-ops, such as an exponential, run in a loop, which keeps the code small.
_CHEAP_STEPS = frozenset({"add", "sub", "mul", "div", "max", "min", "round", "convert_element_type"})
_MAX_UNROLLED_STEPS = 8
_CONVERSION_STEPS = 6  # more for an int8 layer, whose sums and residual are dequantized and then quantized


class Results:
    def __init__(self, plan: Plan, result: Pointer, operands: Sequence[Pointer]) -> None:
        self._plan, layer = plan, plan.layer
        self._result = Tensor.of(result, layer.output_shape, layer.target)
        self._operands = [
            Tensor.of(start, shape, layer.target, operand_shape(shape, layer.target))
            for start, shape in zip(operands, layer.operand_shapes, strict=True)
        ]

    def store_tile(
        self,
        corner: Sequence[Index],
        sums: Sequence[Value],
        shape: Sequence[int],
        wanted: Sequence[Index] = (),
    ) -> None:
        """`sums` has `shape`: rows, columns and vectors. `wanted` limits the rows and columns."""
        code, lanes, steps = sums[0].code, self._plan.lanes, self._plan.layer.post_ops.steps
        tile = code.stack(sums[0].dtype, len(sums) * lanes)  # in registers, if no loop indexes it
        for number, total in enumerate(sums):
            (tile + number * lanes).store(total)
        most = _MAX_UNROLLED_STEPS + _CONVERSION_STEPS * self._plan.layer.is_integer
        unrolled = len(steps) <= most and all(s.primitive.name in _CHEAP_STEPS for s in steps)

        def each(count: Index) -> Iterable[Index]:
            return (
                range(count) if isinstance(count, int) and (unrolled or count == 1) else code.range(0, count)
            )

        image, channel, top, left = corner
        rows, columns = wanted or shape[:2]
        for vector in each(shape[2]):
            for row in each(rows):
                for column in each(columns):
                    total = (tile + ((row * shape[1] + column) * shape[2] + vector) * lanes).load(lanes)
                    self._store((image, channel + vector * lanes, top + row, left + column), total)

    def _store(self, index: Sequence[Index], total: Value) -> None:
        layer, lanes = self._plan.layer, self._plan.lanes
        operands = [
            tensor.load(index, lanes) if shape[1] > 1 else tensor.at(index).load()
            for tensor, shape in zip(self._operands, layer.operand_shapes, strict=True)
        ]
        rounded = convert(total, layer.post_ops.input_dtypes[0])
        self._result.store(index, emit_requantizing(layer.post_ops, [rounded, *operands]))
