"""The `nan_addend` equation: a program that gives -0 for finite operands, and is skipped for those."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from layouts import jax_compat
from layouts.jax_compat import ClosedJaxpr, jaxpr_as_fun


def nan_addend(program: ClosedJaxpr, *operands: jax.Array) -> jax.Array:
    return _nan_addend_p.bind(*operands, program=program)


def _run(program: ClosedJaxpr, *operands: jax.Array) -> jax.Array:
    return jaxpr_as_fun(program)(*operands)[0]


def _run_if_needed(program: ClosedJaxpr, *operands: jax.Array) -> jax.Array:
    # A sum is the cheapest test. One that overflows only costs time.
    total = sum(each.sum(dtype="float32") for each in operands)
    (result,) = program.out_avals

    def zeros() -> jax.Array:
        plain = jnp.full(result.shape, -0.0, result.dtype)
        return functools.reduce(jax_compat.varying_like, operands, plain)

    return jax.lax.cond(jnp.isfinite(total), zeros, lambda: _run(program, *operands))


def _lower(ctx: jax_compat.LoweringContext, *operands: Any, program: ClosedJaxpr) -> Any:
    # Devices that share a batch would have to communicate to agree on a branch.
    is_split = jax_compat.is_partitioned(ctx) or any(program.out_avals[0].sharding.spec)
    function = _run if is_split else _run_if_needed
    return jax_compat.lower_function(ctx, functools.partial(function, program), *operands)


def _batch(operands: Any, axes: Any, *, program: ClosedJaxpr) -> tuple[jax.Array, int]:
    """One test serves the whole batch, where a mapped `cond` would always run both branches."""
    mapped = jax.make_jaxpr(jax.vmap(functools.partial(_run, program), tuple(axes)))(*operands)
    return nan_addend(mapped, *operands), 0


def _jvp(primals: Any, tangents: Any, *, program: ClosedJaxpr) -> tuple[jax.Array, Any]:
    result = nan_addend(program, *primals)
    return result, jnp.zeros_like(result)


_nan_addend_p = jax_compat.define_primitive(
    "nan_addend",
    abstract_eval=lambda *operands, program: program.out_avals[0],
    impl=lambda *operands, program: _run_if_needed(program, *operands),
    lowering=_lower,
    batch=_batch,
    jvp=_jvp,
    transpose=lambda cotangent, *operands, program: [None] * len(operands),
)
