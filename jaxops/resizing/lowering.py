"""Lowers a resize and its post-ops: to a generated kernel where one applies, or else to the definition."""

from typing import Any

import jax
from jax.extend.core import Primitive

from jaxops.fusion.post_ops import PostOps
from jaxops.resizing import definition
from jaxops.resizing.resampling import Resampling
from layouts import jax_compat
from layouts.jax_compat import LoweringContext, ShapedArray


def why_no_kernel(
    x: ShapedArray, *, resampling: Resampling, backend: str, platform: str, post_ops: PostOps | None = None
) -> str | None:
    """Why this resize runs as plain JAX, if it does. Export and partitioning show only when JAX lowers."""
    shape = (*x.shape, *resampling.output_shape(x.shape))
    if backend == "xla":
        return 'the backend is set to "xla"'
    if platform != "cpu":
        return f"there is no kernel for the {platform} platform"
    if any(map(jax.export.is_symbolic_dim, shape)):
        return "the shape is symbolic"
    if 0 in shape:
        return "the array is empty"
    return "the kernel generator is not written yet"


def why_not_post_op(post_ops: PostOps) -> str | None:
    """Why kernels have no code for these post-ops, if so."""
    return None


def lower_resize(
    ctx: LoweringContext, *args: Any, resampling: Resampling, post_ops: PostOps | None = None, **_: Any
) -> Any:
    def plain(x: jax.Array, *operands: jax.Array) -> jax.Array:
        # Wide sums and run-time tables need 64 bits whatever the user's setting.
        with jax.enable_x64(True):
            resized = definition.resample(x, resampling)
            return post_ops(resized, *operands) if post_ops else resized

    return jax_compat.lower_function(ctx, plain, *args)


def register_kernels(primitive: Primitive) -> None:
    pass
