"""`Problem`: what one layer kernel has to compute."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from jaxops.core.post_ops import PostOps
from jaxops.layers.geometry import Geometry, Shape
from jaxops.runtime.fused import Fused
from layouts import Layout


class Problem(NamedTuple):
    """The shapes are the logical ones of the operands."""

    layer: Geometry
    post_ops: PostOps
    operand_shapes: tuple[Shape, ...] = ()
    loads: PostOps | None = None
    load_shapes: tuple[Shape, ...] = ()

    @classmethod
    def of(cls, layer: Geometry, op: Fused, physical_shapes: Sequence[Shape]) -> Self:
        shapes = op.by_role(physical_shapes)
        operands = tuple(_logical(each, layer.output_shape, layer.target) for each in shapes.operands)
        loaded = tuple(_logical(each, layer.shape, layer.source) for each in shapes.load_operands)
        return cls(layer, op.post_ops, operands, op.loads, loaded)

    def as_one_row(self) -> Self:
        """A pointwise layer does not care where rows end, and one long row fills register tiles best."""
        layer = self.layer
        if not layer.is_pointwise:
            return self
        pixels = list(range(2, len(layer.shape)))
        is_channels_last = all(each.physical_axes[-1] == (1, None) for each in (layer.source, layer.target))
        can_join_batch = is_channels_last and layer.source.physical_axis(0) == 0
        operands = *self.operand_shapes, *self.load_shapes
        for joined in [[0, *pixels], pixels] if can_join_batch else [pixels]:
            if all(_varies_along_all_or_none(each, layer.shape, joined) for each in operands):
                return self._joining(joined)
        return self

    def _joining(self, axes: list[int]) -> Self:
        def flat(shape: Shape) -> Shape:
            row = math.prod(shape[axis] for axis in axes)
            return 1 if 0 in axes else shape[0], shape[1], *[1] * (len(shape) - 3), row

        return self._replace(
            layer=replace(self.layer, shape=flat(self.layer.shape)),  # type: ignore[type-var]
            operand_shapes=tuple(map(flat, self.operand_shapes)),
            load_shapes=tuple(map(flat, self.load_shapes)),
        )


def _varies_along_all_or_none(operand: Shape, shape: Shape, axes: list[int]) -> bool:
    return all(operand[axis] == shape[axis] for axis in axes) or all(operand[axis] == 1 for axis in axes)


def _logical(physical: Shape, whole: Shape, layout: Layout) -> Shape:
    """Of an operand that broadcasts against data of the logical shape `whole`."""
    varying = {each.axis for each, length in zip(layout.physical_axes[::-1], physical[::-1]) if length > 1}  # noqa: B905
    return tuple(length if axis in varying else 1 for axis, length in enumerate(whole))
