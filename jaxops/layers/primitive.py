"""The `layer` equation. Only the pass makes it, and the pass takes derivatives from the original program."""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.codegen.targets import host_target
from jaxops.core.derivatives import jvp_of, transpose_of
from jaxops.layers.definition import Inputs, compute
from jaxops.layers.kernels.kernel import layer_kernel
from jaxops.layers.layer import Layer
from jaxops.layers.sharding import logical_spec, one_shard, typed_result_spec
from jaxops.runtime import platforms
from jaxops.runtime.cpu import calls
from jaxops.runtime.sharding import Spread, automatic_axes
from layouts import jax_compat
from layouts.jax_compat import LoweringContext, ShapedArray
from layouts.layout import PhysicalAxis


def apply_layer(layer: Layer, *arguments: Any) -> jax.Array:
    return layer_p.bind(*arguments, layer=layer)


def _definition(layer: Layer, in_float64: bool = False) -> Callable[..., jax.Array]:
    def plain(*arguments: jax.Array) -> jax.Array:
        function = functools.partial(compute, layer, sums_in_float64=in_float64)
        if split := next((each for x in arguments if any((each := jax.typeof(x).sharding).spec)), None):
            # JAX's types cannot follow every split through the definition, such as that of a matmul's rows.
            result = split.update(spec=typed_result_spec(layer, arguments))
            function = jax.sharding.auto_axes(function, axes=split.mesh.explicit_axes, out_sharding=result)
        return function(*arguments)

    return plain


def _result_type(*arguments: ShapedArray, layer: Layer) -> ShapedArray:
    if any(not each.sharding.mesh.empty for each in arguments):
        return jax.make_jaxpr(_definition(layer))(*arguments).out_avals[0]
    return ShapedArray(layer.target.physical_shape(layer.output_shape), layer.post_ops.dtype)


@jax_compat.cached(1024)
def _jitted(layer: Layer) -> Callable[..., jax.Array]:
    return jax.jit(functools.partial(apply_layer, layer))


def _lower(ctx: LoweringContext, *arguments: Any, layer: Layer) -> Any:
    return jax_compat.lower_function(ctx, _definition(layer), *arguments)


def _lower_in_float64(ctx: LoweringContext, *arguments: Any, layer: Layer) -> Any:
    """XLA's integer convolutions are missing on a GPU, and very slow on a CPU. Float64 sums them exactly."""
    return jax_compat.lower_function(ctx, _definition(layer, in_float64=True), *arguments)


def _lower_on_cpu(ctx: LoweringContext, *arguments: Any, layer: Layer) -> Any:
    reason = platforms.why_not_here(ctx, "cpu") or platforms.why_unavailable("cpu")
    if not reason and (spread := Spread.at_lowering(ctx)):
        result: Any = ctx.avals_out[0]
        spec = logical_spec(
            layer, result.sharding.spec, [each.axis for each in layer.target.physical_axes], spread
        )
        if not isinstance(spec, str):
            shard, specs, result_spec = one_shard(layer, spec, spread)
            kernels = spread.on_each_shard(_kernel(ctx, shard), specs, result_spec)
            return jax_compat.lower_function(ctx, kernels, *arguments)
        reason = spec
    if reason:
        logging.getLogger(__name__).debug("jaxops: %s runs as plain JAX, since %s", layer, reason)
        return _lower_in_float64(ctx, *arguments, layer=layer)
    return jax_compat.lower_function(ctx, _kernel(ctx, layer), *arguments)


def _kernel(ctx: LoweringContext, layer: Layer) -> Callable[..., jax.Array]:
    target = host_target()
    assert target is not None
    result = jax.ShapeDtypeStruct(layer.target.physical_shape(layer.output_shape), layer.post_ops.dtype)
    return functools.partial(calls.call, jax_compat.keeper(ctx), layer_kernel(layer, target), result)


def _may_be_split_inside(x: jax.Array, new_axis: int | None, batch: int) -> bool:
    """XLA would gather such a batch to merge it with the new axis. On an automatic mesh, no type tells."""
    sharding = jax.typeof(x).sharding
    if batch > 1 and automatic_axes(sharding.mesh):
        return True
    return any(names and place != new_axis for place, names in enumerate(sharding.spec))


def _batch(arguments: Any, axes: Any, *, layer: Layer) -> tuple[jax.Array, int]:
    """Folds the new axis into the layer's own batch, where the layouts have that outermost."""
    inputs, mapped = Inputs.of(layer, arguments), Inputs.of(layer, axes)
    count, batch = 0 if mapped.data is None else inputs.data.shape[mapped.data], layer.shape[0]
    folds = all(
        each.physical_axes[0] == PhysicalAxis(0) and 0 not in each.blocks
        for each in (layer.source, layer.target)
    )
    folds &= not any(_may_be_split_inside(x, axis, batch) for x, axis in zip(arguments, axes, strict=True))
    if not (folds and isinstance(count, int) and count) or any(axis is not None for axis in mapped.weights):
        return jax.vmap(_definition(layer), tuple(axes))(*arguments), 0

    def folded(x: jax.Array, axis: int | None) -> jax.Array:
        x = jax_compat.batch_to_front(x, axis)
        return jnp.broadcast_to(x, (count, batch, *x.shape[2:])).reshape(count * batch, *x.shape[2:])

    operands = [
        x if axis is None and x.shape[0] == 1 else folded(x, axis)
        for x, axis in zip(inputs.operands, mapped.operands, strict=True)
    ]
    shapes = tuple((len(x), *shape[1:]) for x, shape in zip(operands, layer.operand_shapes, strict=True))
    scale = [folded(inputs.scale, mapped.scale)] if layer.is_scaled else []
    layer = replace(layer, shape=(count * batch, *layer.shape[1:]), operand_shapes=shapes)
    result = apply_layer(layer, folded(inputs.data, mapped.data), *inputs.weights, *scale, *operands)
    return result.reshape(count, batch, *result.shape[1:]), 0


layer_p = jax_compat.define_primitive(
    "layer",
    abstract_eval=_result_type,
    impl=lambda *arguments, layer: _jitted(layer)(*arguments),
    lowering=_lower,
    batch=_batch,
    jvp=lambda primals, tangents, *, layer: jvp_of(_definition(layer), primals, tangents),
    transpose=lambda cotangent, *arguments, layer: transpose_of(_definition(layer), cotangent, arguments),
)
jax_compat.register_lowering(layer_p, _lower_on_cpu, "cpu")
jax_compat.register_lowering(layer_p, _lower_in_float64, "cuda")
