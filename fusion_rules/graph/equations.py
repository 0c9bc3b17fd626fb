"""What the pass needs to know about single equations."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import jax

import jaxops
import layouts
from fusion_rules.graph.primitives import CUSTOM_DERIVATIVES, JITTED_ANCHORS
from jaxops.core.post_ops import ELEMENTWISE, ElementwiseOp, NotElementwise, PostOps
from jaxops.resizing.anchor import Resize
from jaxops.runtime.fused import Fused
from layouts import jax_compat
from layouts.jax_compat import Jaxpr, JaxprEqn, ShapedArray, jaxprs_in_params, origin_of, settings_of

LIBRARY_FOLDERS = tuple(
    os.path.dirname(package.__file__ or "") + os.sep for package in (jax, jaxops, layouts)
)


def name_of(eqn: JaxprEqn) -> str:
    """The primitive's name, or the function's for a library's own op, such as "relu" or "jaxops.add"."""
    if isinstance(op := eqn.params.get("op"), ElementwiseOp):
        return f"jaxops.{op.name}"
    if isinstance(op, Fused) and isinstance(op.anchor, Resize):
        return "fused_resize"
    if eqn.primitive.name in CUSTOM_DERIVATIVES or eqn.primitive.name == "jit":
        body = eqn.params.get("call_jaxpr") or eqn.params["jaxpr"]
        name = origin_of(body)[0]
        if is_from_library(body) and _is_one_op(eqn, name):
            return name
    return eqn.primitive.name


def _is_one_op(call: JaxprEqn, name: str) -> bool:
    """Whether users think of this call as one op, as they do of `jnp.clip`."""
    if name in JITTED_ANCHORS:
        return True
    # `jax.jit(jax.grad(lax.div))` is called "div" too, and rules would take it for the primitive.
    if name in ELEMENTWISE or hasattr(jax_compat.primitives, f"{name}_p"):
        return False
    post_ops = as_post_ops(call) if is_pure(call) else None
    return post_ops is not None and len(post_ops.steps) > 0


def is_from_library(body: Any) -> bool:
    """Whether this is the jaxpr of a function that JAX or jaxops defines, as opposed to the user."""
    return origin_of(body)[1].startswith(LIBRARY_FOLDERS)


def nested_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """The equations of `jaxpr` and of the bodies in it, with a repeated body once."""
    pending, seen = [jaxpr], {jaxpr}
    while pending:
        eqns = list(map(jax_compat.as_classic, pending.pop().eqns))
        yield from eqns
        bodies = dict.fromkeys(body for eqn in eqns for body in jaxprs_in_params(eqn.params))
        unseen = [each for each in bodies if each not in seen]
        seen.update(unseen)
        pending += unseen


def within(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equation, and those of any bodies that it has."""
    yield eqn
    for body in jaxprs_in_params(eqn.params):
        yield from nested_equations(body)


def is_pure(eqn: JaxprEqn) -> bool:
    """Whether the equation only maps arrays to arrays, so that it may be moved or dropped."""
    return not eqn.effects and all(isinstance(atom.aval, ShapedArray) for atom in (*eqn.invars, *eqn.outvars))


def as_post_ops(eqn: JaxprEqn) -> PostOps | None:
    if eqn.primitive.name in ("broadcast_in_dim", "reshape"):
        return None
    try:
        with settings_of(eqn):
            return PostOps.from_equation(eqn)
    except NotElementwise:
        return None


def mesh_of(eqn: JaxprEqn) -> jax.sharding.AbstractMesh:
    with settings_of(eqn):
        return jax.sharding.get_abstract_mesh()


def is_plain_transfer(eqn: JaxprEqn) -> bool:
    """Whether this is a device_put that names no device, which is how NumPy data may enter a trace."""
    return eqn.primitive.name == "device_put" and all(each is None for each in eqn.params["devices"])


def has_custom_vjp(eqns: Iterable[JaxprEqn]) -> bool:
    return any(each.primitive.name == "custom_vjp_call" for eqn in eqns for each in within(eqn))
