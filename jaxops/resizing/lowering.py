"""Lowers a resize and its post-ops: to a generated kernel where one applies, or else to the definition."""

import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.codegen.post_op_emitter import why_no_code
from jaxops.codegen.values import DTYPES
from jaxops.core.post_ops import PostOps
from jaxops.resizing import definition
from jaxops.resizing.kernels.problem import Problem
from jaxops.resizing.resampling import Resampling
from jaxops.runtime import platforms
from jaxops.runtime.sharding import Spec, Spread, broadcast_spec
from layouts import jax_compat
from layouts.jax_compat import LoweringContext, Primitive, ShapedArray


def why_not_post_op(post_ops: PostOps) -> str | None:
    """Why kernels have no code for these post-ops, if so."""
    if len(post_ops.input_dtypes) > platforms.MAX_INPUTS:
        return f"a kernel reads at most {platforms.MAX_INPUTS} arrays"
    return why_no_code(post_ops)


def why_no_kernel(
    x: ShapedArray, *, resampling: Resampling, backend: str, platform: str, post_ops: PostOps | None = None
) -> str | None:
    """Why this resize runs as plain JAX, if it does. Export and partitioning show only when JAX lowers."""
    shape = (*x.shape, *resampling.output_shape(x.shape))
    if backend == "xla":
        return 'the backend is set to "xla"'
    if reason := platforms.why_unavailable(platform):
        return reason
    if any(map(jax.export.is_symbolic_dim, shape)):
        return "the shape is symbolic"
    if 0 in shape:
        return "the array is empty"
    if not resampling.passes:
        return "no axis is resized"
    if x.dtype not in DTYPES:
        return f"kernels have no code for dtype {x.dtype}"
    return why_not_post_op(post_ops or PostOps((resampling.dtype,)))


def result_spec(result: Any, resampling: Resampling, spread: Spread) -> Spec | str:
    """How kernels share a resize between devices, or why they cannot."""
    free = set(range(result.ndim)) - {each.axis for each in resampling.passes}
    return spread.spec_for(result.shape, result.sharding.spec, free)


def lower_resize(
    ctx: LoweringContext,
    *args: Any,
    resampling: Resampling,
    post_ops: PostOps | None = None,
    on_gpu: bool = False,
    **_: Any,
) -> Any:
    result: Any = ctx.avals_out[0]

    def plain(x: jax.Array, *operands: jax.Array) -> jax.Array:
        # The user's settings are for the user's code. Wide sums and run-time tables need 64 bits.
        with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            resized = definition.resample(x, resampling)
            if not post_ops:
                return resized
            if jax.typeof(resized).sharding.spec != result.sharding.spec:  # An operand is split further.
                resized = jax.sharding.reshard(resized, result.sharding)
            return post_ops.applied_like(resized, (resized, *operands), on_gpu=on_gpu)

    return jax_compat.lower_function(ctx, plain, *args)


def register_kernels(primitive: Primitive) -> None:
    for platform in platforms.KERNEL_PLATFORMS:
        jax_compat.register_lowering(primitive, functools.partial(_lower_on, platform), platform)


def _lower_on(
    platform: str,
    ctx: LoweringContext,
    *args: Any,
    resampling: Resampling,
    backend: str,
    post_ops: PostOps | None = None,
    **_: Any,
) -> Any:
    types: Any = ctx.avals_in
    reason = platforms.why_not_here(ctx, platform) or why_no_kernel(
        types[0], resampling=resampling, backend=backend, platform=platform, post_ops=post_ops
    )

    def kernels(x: jax.Array, *operands: jax.Array) -> jax.Array:
        shapes = [operand.shape for operand in operands]
        steps = post_ops or PostOps((resampling.dtype,))
        with jax.enable_x64(True):
            for problem in Problem.chain(x.shape, x.dtype, resampling, steps, shapes):
                broadcast = map(jnp.broadcast_to, operands, problem.operand_shapes)
                x = platforms.run_resize(jax_compat.keeper(ctx), platform, problem, x, *broadcast)
        return x

    if not reason and (spread := Spread.at_lowering(ctx)):
        spec = result_spec(ctx.avals_out[0], resampling, spread)
        if not isinstance(spec, str):
            specs = [broadcast_spec(each.shape, spec) for each in types]
            return jax_compat.lower_function(ctx, spread.on_each_shard(kernels, specs, spec), *args)
        reason = spec
    if reason:
        logging.getLogger(__name__).debug("jaxops: resize %s runs as plain JAX, since %s", resampling, reason)
        return lower_resize(ctx, *args, resampling=resampling, post_ops=post_ops, on_gpu=platform == "cuda")
    return jax_compat.lower_function(ctx, kernels, *args)
