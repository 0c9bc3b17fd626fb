"""The `not_for_export` equation: the identity, unless `jax.export` lowers it."""

from typing import Any

import jax

from layouts import jax_compat


def not_for_export(x: Any, reason: str) -> jax.Array:
    """Only lowering tells an export from a call, and by then the layers' precision is settled."""
    return _not_for_export_p.bind(x, reason=reason)


def _lower(ctx: jax_compat.LoweringContext, x: Any, *, reason: str) -> list[Any]:
    if jax_compat.is_exporting(ctx):
        raise ValueError(
            f"this would export the float model, since {reason}; export where explain shows the layers in "
            "int8, or export fn itself"
        )
    return [x]


_not_for_export_p = jax_compat.define_primitive(
    "not_for_export",
    abstract_eval=lambda x, reason: x,
    impl=lambda x, reason: x,
    lowering=_lower,
    batch=lambda operands, axes, reason: (not_for_export(operands[0], reason), axes[0]),
    jvp=lambda primals, tangents, reason: (not_for_export(primals[0], reason), tangents[0]),
    transpose=lambda cotangent, x, reason: [cotangent],
)
