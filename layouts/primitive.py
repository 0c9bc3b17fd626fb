"""The `reorder` equation behind `pack`, `unpack` and `reorder`. It is linear, and its own transpose."""

from collections.abc import Callable
from typing import Any

import jax

from layouts import jax_compat
from layouts.backends import current_backend
from layouts.definition import reordered
from layouts.jax_compat import LoweringContext, ShapedArray, Zero
from layouts.layout import Layout


def apply_reorder(data: Any, source: Layout, target: Layout, shape: tuple[Any, ...]) -> jax.Array:
    """Physical data of logical `shape`, from one layout to another, as one equation."""
    if jax_compat.must_bind(data):
        return reorder_p.bind(data, source=source, target=target, shape=shape, backend=current_backend())
    return _jitted(source, target, shape, current_backend())(data)


@jax_compat.cached(1024)
def _jitted(source: Layout, target: Layout, shape: tuple[Any, ...], backend: str) -> Callable[..., jax.Array]:
    def reorder(data: jax.Array) -> jax.Array:
        return reorder_p.bind(data, source=source, target=target, shape=shape, backend=backend)

    return jax.jit(reorder, inline=True)


@jax_compat.cached(1024)
def definition(source: Layout, target: Layout, shape: tuple[Any, ...]) -> Callable[..., jax.Array]:
    """One function per reorder, so that JAX caches its traces."""
    return lambda data: jax_compat.with_weak_type(reordered(data, source, target, shape), False)


def _reordered_type(data: ShapedArray, *, backend: str, **params: Any) -> ShapedArray:
    return jax.make_jaxpr(definition(**params))(data).out_avals[0]


def _lower(ctx: LoweringContext, data: Any, *, backend: str, **params: Any) -> Any:
    return jax_compat.lower_function(ctx, definition(**params), data)


def _batch(args: Any, axes: Any, **params: Any) -> tuple[jax.Array, int]:
    return reorder_p.bind(jax_compat.batch_to_front(args[0], axes[0]), **params), 0


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, Any]:
    result = reorder_p.bind(*primals, **params)
    if isinstance(tangents[0], Zero) or tangents[0].dtype == jax.dtypes.float0:
        return result, Zero(jax.typeof(result).to_tangent_aval())
    return result, reorder_p.bind(*tangents, **params)


def _transpose(cotangent: Any, data: Any, *, source: Layout, target: Layout, **params: Any) -> list[Any]:
    if isinstance(cotangent, Zero):
        return [Zero(data.aval)]
    return [reorder_p.bind(cotangent, source=target, target=source, **params)]


reorder_p = jax_compat.define_primitive(
    "reorder",
    abstract_eval=_reordered_type,
    impl=lambda data, **params: _jitted(**params)(data),
    lowering=_lower,
    batch=_batch,
    jvp=_jvp,
    transpose=_transpose,
)
