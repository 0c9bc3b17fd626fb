"""The equations with bodies that the pass enters, and how each takes a rewritten body back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from fusion_rules.graph import Graph, Node
from layouts import jax_compat


class Body(NamedTuple):
    program: ClosedJaxpr
    operands: Sequence[int]  # which operand of the equation feeds each input
    fixed_count: int  # how many leading inputs are their operand on every run of the body
    axis_sizes: dict[Any, int] | None = None


def bodies_of(eqn: JaxprEqn) -> list[Body]:
    """Calls with a custom derivative have none: their rule would go on running the old body."""
    params, count = eqn.params, len(eqn.invars)
    match eqn.primitive.name:
        case "jit" | "remat2":
            return [Body(jax_compat.as_closed(params["jaxpr"]), range(count), count)]
        case "scan":
            return [Body(params["jaxpr"], range(count), jax_compat.scan_const_count(params))]
        case "cond":
            return [Body(branch, range(1, count), count - 1) for branch in params["branches"]]
        case "while":
            tests, steps = params["cond_nconsts"], params["body_nconsts"]
            return [
                Body(params["cond_jaxpr"], [*range(tests), *range(tests + steps, count)], tests),
                Body(params["body_jaxpr"], range(tests, count), steps),
            ]
        case "shard_map":
            sizes = {axis: params["mesh"].shape[axis] for axis in params["newly_manual_axes"]}
            return [Body(jax_compat.as_closed(params["jaxpr"]), range(count), count, sizes)]
    return []


def rebind_with_bodies(node: Node, *operands: Any) -> Any:
    """Applies `node` to `operands`, with its bodies as they are now."""
    params = node.params
    if node.eqn.primitive.name == "shard_map":
        return jax.shard_map(
            lambda *shards: tuple(node.bodies[0].evaluate(*shards)),
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=tuple(params["out_specs"]),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(*operands)
    programs = [
        _retraced(graph, body.program) for graph, body in zip(node.bodies, bodies_of(node.eqn), strict=True)
    ]
    match node.eqn.primitive.name:
        case "cond":
            return node.rebind(*operands, branches=tuple(programs))
        case "while":
            return node.rebind(*operands, cond_jaxpr=programs[0], body_jaxpr=programs[1])
        case "remat2":
            consts, prevent_cse = programs[0].consts, params["prevent_cse"]
            if isinstance(prevent_cse, tuple):
                prevent_cse = (False,) * len(consts) + prevent_cse
            jaxpr = jax_compat.with_constants_as_inputs(programs[0])
            return node.rebind(*consts, *operands, jaxpr=jaxpr, prevent_cse=prevent_cse)
    return node.rebind(*operands, jaxpr=programs[0])


def _retraced(graph: Graph, original: ClosedJaxpr) -> ClosedJaxpr:
    return graph.trace(graph.evaluate, original.in_avals) if graph.is_changed else original
