"""Runs the program as it was written where a NaN would be lost in the rewritten one."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from layouts.jax_compat import ClosedJaxpr, jaxpr_as_fun


def unless_nan(
    results: list[Any], checked: Sequence[Any], original: ClosedJaxpr, args: Sequence[Any]
) -> list[Any]:
    """`results`, or `original(*args)` if one of `checked` holds a NaN."""
    # A sum is the cheapest test. Infinities of both signs set it off too, which only costs time.
    found = jnp.stack([jnp.isnan(each.sum(dtype="float32")) for each in checked])
    return jax.lax.cond(_any(found), lambda: list(jaxpr_as_fun(original)(*args)), lambda: results)


@jax.custom_batching.custom_vmap
def _any(flags: jax.Array) -> jax.Array:
    """Over the whole batch under vmap, where a `cond` on each example's flag would run both branches."""
    return flags.any()


_any.def_vmap(lambda _size, _is_batched, flags: (_any(flags), False))
