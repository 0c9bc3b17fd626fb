"""What convolutions, matmuls and pools share as anchors: a window that slides over data in any layout."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxops.codegen.targets import usable_target
from jaxops.layers.geometry import Geometry, Shape
from jaxops.layers.kernels.kernel import layer_kernel
from jaxops.layers.kernels.problem import Problem
from jaxops.runtime.cpu import calls
from jaxops.runtime.ffi_target import Keep
from jaxops.runtime.fused import Anchor, Arguments, Fused
from jaxops.runtime.op import Call, Shards
from jaxops.runtime.sharding import Spec, Spread, automatic_axes, broadcast_spec
from layouts import Layout, jax_compat
from layouts.definition import to_logical, to_physical
from layouts.jax_compat import ShapedArray
from layouts.layout import PhysicalAxis


@dataclass(frozen=True, repr=False, kw_only=True)
class Layer(Geometry, Anchor):
    """Spare lanes of the data and of the result may hold anything."""

    shape: Shape
    dtype: np.dtype
    result_dtype: np.dtype  # that the sums are rounded to
    source: Layout
    target: Layout

    def __repr__(self) -> str:
        window = "x".join(str(each.size) for each in self.slides)
        source, result = f"{self.shape} {self.source}", f"{self.output_shape} {self.target}"
        return f"{window} {type(self).__name__.lower()} {source} -> {result}"

    @property
    def weight_count(self) -> int:
        return len(self.weight_arrays)

    @abstractmethod
    def in_logical_order(self, data: jax.Array, *weights: jax.Array, platform: str) -> jax.Array:
        """The definition, for data and a result that are (batch, channels, ...)."""

    def result_type(self, data: ShapedArray) -> ShapedArray:
        return ShapedArray(self.target.physical_shape(self.output_shape), self.result_dtype)

    def apply(self, data: jax.Array, *weights: jax.Array, platform: str) -> jax.Array:
        def definition(data: jax.Array, *weights: jax.Array) -> jax.Array:
            logical = to_logical(data, self.source, self.shape)
            return to_physical(self.in_logical_order(logical, *weights, platform=platform), self.target)

        sharding = jax.typeof(data).sharding
        if not any(sharding.spec):
            return definition(data, *weights)
        # JAX's types cannot follow every split through the definition, such as that of a matmul's rows.
        names = {each.axis: name for name, each in zip(sharding.spec, self.source.physical_axes) if name}  # noqa: B905
        spec = PartitionSpec(*(names.get(each.axis) for each in self.target.physical_axes))
        result = sharding.update(spec=spec)
        untyped = jax.sharding.auto_axes(definition, axes=sharding.mesh.explicit_axes, out_sharding=result)
        return untyped(data, *weights)

    def why_no_kernel(self, call: Call) -> str | None:
        return None if call.platform == "cpu" else "layers have kernels only for CPUs"

    def kernel(self, op: Fused, keep: Keep, platform: str, *arrays: jax.Array) -> jax.Array:
        kernel = layer_kernel(Problem.of(self, op, [each.shape for each in arrays]), usable_target())
        result = jax.ShapeDtypeStruct(self.target.physical_shape(self.output_shape), op.post_ops.dtype)
        return calls.call(keep, kernel, result, *arrays)

    def split(self, typed: PartitionSpec, axes: Sequence[int | None], spread: Spread) -> Spec | str:
        """The logical spec of the result, or why kernels cannot split it. `axes` are those of `typed`.

        They split the first axis that is longer than 1, if the window does not move along it.
        """
        shape, rank = self.output_shape, len(self.shape)
        batch = next((axis for axis in range(rank) if axis != 1 and shape[axis] != 1), 0)
        is_apart = batch == 0 or self.slides[batch - 2].is_pointwise
        free = [0] if is_apart and batch not in (*self.source.blocks, *self.target.blocks) else []
        order = [batch, *(axis for axis in range(rank) if axis != batch)]
        names = {axis: each for axis, each in zip(axes, typed.partitions, strict=False) if each}
        typed = typed.update(partitions=map(names.get, order))
        spec = spread.spec_for([shape[axis] for axis in order], typed, free)
        return spec if isinstance(spec, str) else tuple(spec[order.index(axis)] for axis in range(rank))

    def shards(self, op: Fused, call: Call, spread: Spread) -> Shards | str:
        axes = [each.axis for each in self.target.physical_axes]
        spec = self.split(call.result.sharding.spec, axes, spread)
        if isinstance(spec, str):
            return spec

        def specs_in(layout: Layout, types: Sequence[ShapedArray]) -> list[Spec]:
            physical = tuple(spec[each.axis] for each in layout.physical_axes)
            return [broadcast_spec(each.shape, physical) for each in types]

        types = op.by_role(call.types)
        data, *load_operands = specs_in(self.source, [types.data, *types.load_operands])
        result, *operands = specs_in(self.target, [call.result, *types.operands])
        shard = replace(self, shape=spread.shard_shape(self.shape, spec))
        specs = Arguments(data, [()] * self.weight_count, load_operands, operands)
        return Shards(replace(op, anchor=shard), specs.flat(), result)

    def mapped(self, op: Fused, arrays: Sequence[Any], axes: Sequence[int | None]) -> jax.Array | None:
        """Folds the new axis into the layer's own batch, where the layouts have that outermost."""
        count, batch, layouts = arrays[0].shape[axes[0]], self.shape[0], (self.source, self.target)
        if not all(each.physical_axes[0] == PhysicalAxis(0) and 0 not in each.blocks for each in layouts):
            return None
        maps_weights = any(axis is not None for axis in op.by_role(axes).weights)
        if not isinstance(count, int) or not count or maps_weights:
            return None
        if any(_may_be_split_inside(x, axis, batch) for x, axis in zip(arrays, axes, strict=True)):
            return None

        def folded(x: jax.Array, axis: int | None) -> jax.Array:
            if axis is None and math.prod(x.shape[:1]) == 1:
                return x
            x = jax_compat.batch_to_front(x, axis)
            return jnp.broadcast_to(x, (count, batch, *x.shape[2:])).reshape(count * batch, *x.shape[2:])

        weights = range(1, 1 + self.weight_count)
        arguments = [x if n in weights else folded(x, axes[n]) for n, x in enumerate(arrays)]
        result = replace(op, anchor=replace(self, shape=(count * batch, *self.shape[1:])))(*arguments)
        return result.reshape(count, batch, *result.shape[1:])


def _may_be_split_inside(x: jax.Array, new_axis: int | None, batch: int) -> bool:
    """XLA would gather such a batch to merge it with the new axis. On an automatic mesh, no type tells."""
    sharding = jax.typeof(x).sharding
    if batch > 1 and automatic_axes(sharding.mesh):
        return True
    return any(names and place != new_axis for place, names in enumerate(sharding.spec))
