"""Runs an optimized program outside jit.

Each call traces afresh, as `jax.grad` does, so it sees the weights that the function closes over now.
Programs that differ only in those weights share one executable.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from fusion_rules.graph import equations
from fusion_rules.graph.fingerprint import fingerprint
from layouts import jax_compat
from layouts.jax_compat import ClosedJaxpr, Jaxpr, JaxprEqn


@dataclass(frozen=True)
class _Key:
    fingerprint: Any
    jaxpr: Jaxpr = field(compare=False)


def run_eagerly(program: ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
    if all(map(_can_compile, equations.nested_equations(program.jaxpr))):
        jaxpr = jax_compat.with_constants_as_inputs(program)  # The cache must not keep the weights alive.
        with contextlib.suppress(NotImplementedError):  # A primitive may have an eager rule and no lowering.
            return _compiled(_Key(fingerprint(program), jaxpr))(*program.consts, *args)
    return jax_compat.eval_jaxpr(program.jaxpr, program.consts, *args)


@jax_compat.cached(128)
def _compiled(key: _Key) -> Callable[..., list[Any]]:
    def optimized(*args: Any) -> list[Any]:
        return jax_compat.eval_jaxpr(key.jaxpr, (), *args)

    return jax.jit(optimized)


def _can_compile(eqn: JaxprEqn) -> bool:
    """Callbacks are new in every trace, and a placement means something else inside jit."""
    if eqn.primitive.name in ("jit", "device_put"):
        return jax_compat.is_plain_jit(eqn) or equations.is_plain_transfer(eqn)
    return "callback" not in eqn.params
