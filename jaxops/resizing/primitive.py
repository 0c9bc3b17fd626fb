"""The `resize` equation: one linear primitive behind every convention. `anchor` lowers it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxops.core.casting import is_float
from jaxops.resizing.limits import check_limits
from jaxops.resizing.resampling import Resampling
from layouts import jax_compat
from layouts.backends import current_backend
from layouts.jax_compat import ShapedArray, Zero


def apply_resampling(x: jax.Array | np.ndarray, resampling: Resampling) -> jax.Array:
    """Runs `resampling` on `x`, as one equation."""
    if jax_compat.must_bind(x):
        return resize_p.bind(x, resampling=resampling, backend=current_backend())
    return _jitted(resampling, current_backend())(x)


@jax_compat.cached(1024)
def _jitted(resampling: Resampling, backend: str) -> Callable[..., jax.Array]:
    def resize(x: jax.Array) -> jax.Array:
        return resize_p.bind(x, resampling=resampling, backend=backend)

    return jax.jit(resize)


def resized_type(x: ShapedArray, *, resampling: Resampling, **_: Any) -> ShapedArray:
    check_limits(x.shape, resampling)
    shape = resampling.output_shape(x.shape)
    if (spec := x.sharding.spec).unreduced or spec.reduced:
        raise ValueError(
            f"the input has the sharding {spec}, with unreduced or reduced mesh axes; "
            "resolve them with jax.sharding.reshard before the resize"
        )
    for each in resampling.passes:
        before, after = x.shape[each.axis], shape[each.axis]
        if before == 0 and 0 not in shape and not resampling.transposed:
            raise ValueError(
                f"the input's axis {each.axis} is empty, so there is nothing to resize to size {after}; "
                "pass an input with at least one sample along it"
            )
        if (mesh_axes := spec[each.axis]) is not None:
            raise ValueError(
                f"the input's resized axis {each.axis} is sharded over {mesh_axes!r}; "
                "shard a batch or channel axis instead, or replicate this one with jax.sharding.reshard"
            )
    return x.update(shape=shape, dtype=resampling.dtype, weak_type=False)


def _batch(args: Any, axes: Any, *, resampling: Resampling, backend: str) -> tuple[jax.Array, int]:
    x = jax_compat.batch_to_front(args[0], axes[0])
    return resize_p.bind(x, resampling=resampling.batched(), backend=backend), 0


def _jvp(primals: Any, tangents: Any, *, resampling: Resampling, backend: str) -> tuple[jax.Array, Any]:
    bind = functools.partial(resize_p.bind, resampling=resampling, backend=backend)
    result = bind(*primals)
    if not is_float(resampling.dtype) or resampling.is_ordered or isinstance(tangents[0], Zero):
        return result, Zero(jax.typeof(result).to_tangent_aval())
    return result, bind(*tangents)


def _transpose(cotangent: Any, x: Any, *, resampling: Resampling, backend: str) -> list[Any]:
    if isinstance(cotangent, Zero):
        return [Zero(x.aval)]
    return [resize_p.bind(cotangent, resampling=resampling.transpose(x.aval.dtype), backend=backend)]


resize_p = jax_compat.define_primitive(
    "resize",
    abstract_eval=resized_type,
    impl=lambda x, *, resampling, backend: _jitted(resampling, backend)(x),
    batch=_batch,
    jvp=_jvp,
    transpose=_transpose,
)
