"""The `fused_resize` equation: a resize whose kernel applies post-ops before it stores.

The equation also carries the post-ops as the user wrote them. Derivatives come from that jaxpr,
so they are the original program's, custom rules included.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.core.derivatives import jvp_of, transpose_of
from jaxops.core.post_ops import PostOps
from jaxops.resizing.lowering import lower_resize, register_kernels
from jaxops.resizing.primitive import resize_p, resized_type
from jaxops.resizing.resampling import Resampling
from layouts import jax_compat
from layouts.jax_compat import ClosedJaxpr, ShapedArray, jaxpr_as_fun


def fused_resize(
    x: jax.Array, *operands: jax.Array, resampling: Resampling, backend: str, original: ClosedJaxpr
) -> jax.Array:
    """`original(resize(x), *operands)` as one equation.

    `original` is elementwise and captures no arrays, its one result has the shape of the resized data,
    and each operand broadcasts to that shape as in NumPy.
    """
    post_ops = PostOps.from_jaxpr(original)
    return fused_resize_p.bind(
        x, *operands, resampling=resampling, backend=backend, post_ops=post_ops, original=original
    )


def _unfused(x: jax.Array, *operands: jax.Array, original: ClosedJaxpr, **resize_params: Any) -> jax.Array:
    return jaxpr_as_fun(original)(resize_p.bind(x, **resize_params), *operands)[0]


def _result_type(*_: ShapedArray, original: ClosedJaxpr, **__: Any) -> ShapedArray:
    return original.out_avals[0]


def _run(*args: jax.Array, resampling: Resampling, backend: str, post_ops: PostOps, original: Any) -> Any:
    return _jitted(resampling, backend, post_ops, original.out_avals[0].weak_type)(*args)


@jax_compat.cached(1024)
def _jitted(resampling: Resampling, backend: str, post_ops: PostOps, weak: bool) -> Callable[..., jax.Array]:
    """Keyed on the post-ops' content, since every eager call of an optimized function has a new jaxpr."""

    def resize(x: jax.Array, *operands: jax.Array) -> jax.Array:
        resized = resized_type(jax.typeof(x), resampling=resampling)
        original = jax.make_jaxpr(lambda *args: jax_compat.with_weak_type(post_ops(*args), weak))(
            resized, *operands
        )
        return fused_resize_p.bind(
            x, *operands, resampling=resampling, backend=backend, post_ops=post_ops, original=original
        )

    return jax.jit(resize)


def _batch(
    args: Any, axes: Any, *, resampling: Resampling, original: ClosedJaxpr, **params: Any
) -> tuple[jax.Array, int]:
    if axes[0] is None:
        # One resize serves the whole batch, so fusing would repeat it.
        run = functools.partial(_unfused, resampling=resampling, backend=params["backend"], original=original)
        return jax.vmap(run, tuple(axes))(*args), 0
    x = jax_compat.batch_to_front(args[0], axes[0])
    operands, shapes = [], []
    for operand, axis in zip(args[1:], axes[1:], strict=True):
        shapes.append(None if axis is None else operand.shape[:axis] + operand.shape[axis + 1 :])
        if axis is not None:
            operand = jax_compat.batch_to_front(operand, axis)
            operand = jnp.expand_dims(operand, range(1, 1 + x.ndim - operand.ndim))
        operands.append(operand)

    def batched(resized: jax.Array, *aligned: jax.Array) -> jax.Array:
        restored = [
            each if shape is None else each.reshape(each.shape[0], *shape)
            for each, shape in zip(aligned, shapes, strict=True)
        ]
        in_axes = (0, *(None if shape is None else 0 for shape in shapes))
        return jax.vmap(jaxpr_as_fun(original), in_axes)(resized, *restored)[0]

    resampling = resampling.batched()
    traced = jax.make_jaxpr(batched)(resized_type(jax.typeof(x), resampling=resampling), *operands)
    return fused_resize_p.bind(x, *operands, resampling=resampling, original=traced, **params), 0


def _jvp(primals: Any, tangents: Any, *, post_ops: PostOps, **params: Any) -> tuple[jax.Array, Any]:
    return jvp_of(functools.partial(_unfused, **params), primals, tangents)


def _transpose(cotangent: Any, *args: Any, post_ops: PostOps, **params: Any) -> list[Any]:
    return transpose_of(functools.partial(_unfused, **params), cotangent, args)


fused_resize_p = jax_compat.define_primitive(
    "fused_resize",
    abstract_eval=_result_type,
    impl=_run,
    lowering=lower_resize,
    batch=_batch,
    jvp=_jvp,
    transpose=_transpose,
)
register_kernels(fused_resize_p)
