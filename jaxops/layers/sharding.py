"""Shares a layer between devices by its batch, which for a matmul is its rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jaxops.layers.definition import Inputs
from jaxops.layers.layer import Layer, Shape, Slide
from jaxops.runtime.sharding import Spec, Spread, broadcast_spec
from layouts import Layout

_BATCH_AXES = (0, 2, 3)


def batch_axis(layer: Layer) -> int | None:
    """The first logical axis that is longer than 1, if the layer treats its entries apart."""
    axis = next((axis for axis in _BATCH_AXES if layer.output_shape[axis] != 1), 0)
    is_apart = axis == 0 or layer.slides[axis - 2] == Slide()
    return axis if is_apart and axis not in (*layer.source.blocks, *layer.target.blocks) else None


def typed_result_spec(layer: Layer, arguments: Sequence[Any]) -> PartitionSpec:
    """On an explicit mesh, the result is split as the data, its scale and the operands are."""
    inputs = Inputs.of(layer, [jax.typeof(each).sharding.spec for each in arguments])
    laid_out = [(inputs.data, layer.source), *((spec, layer.target) for spec in inputs.operands)]
    names = {
        axis.axis: each
        for spec, layout in laid_out
        for each, axis in zip(spec, layout.physical_axes, strict=False)
        if each
    }
    if layer.is_scaled and inputs.scale[0]:
        names[0] = inputs.scale[0]
    return PartitionSpec(*(names.get(each.axis) for each in layer.target.physical_axes))


def logical_spec(layer: Layer, typed: PartitionSpec, axes: Any, spread: Spread) -> Spec | str:
    """How kernels split the result, or why they cannot. `axes` are the logical axes of `typed`."""
    batch = batch_axis(layer)
    order = sorted(range(4), key=lambda axis: axis != batch)
    names = {axis: each for axis, each in zip(axes, typed.partitions, strict=False) if each}
    shape = [layer.output_shape[axis] for axis in order]
    spec = spread.spec_for(
        shape, typed.update(partitions=map(names.get, order)), [] if batch is None else [0]
    )
    return spec if isinstance(spec, str) else tuple(spec[order.index(axis)] for axis in range(4))


def one_shard(layer: Layer, spec: Spec, spread: Spread) -> tuple[Layer, list[Spec], Spec]:
    """The layer that each device runs, and the specs of its arguments and of its result."""

    def part(shape: Shape) -> Any:
        return spread.shard_shape(shape, broadcast_spec(shape, spec))

    def physical(shape: Shape, layout: Layout) -> Spec:
        return tuple(broadcast_spec(shape, spec)[each.axis] for each in layout.physical_axes)

    operands = [physical(shape, layer.target) for shape in layer.operand_shapes]
    specs = [physical(layer.shape, layer.source), *[()] * layer.weights_count, *[spec[:2]] * layer.is_scaled]
    shard = replace(layer, shape=part(layer.shape), operand_shapes=tuple(map(part, layer.operand_shapes)))
    return shard, [*specs, *operands], physical(layer.output_shape, layer.target)
