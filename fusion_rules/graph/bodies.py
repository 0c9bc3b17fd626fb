"""The equations with bodies that the pass enters, and how each takes a rewritten body back."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from fusion_rules.graph.fingerprint import fingerprint
from fusion_rules.graph.graph import Node
from layouts import jax_compat
from layouts.jax_compat import ClosedJaxpr, Jaxpr, JaxprEqn

Result = TypeVar("Result")

_last_rewrites: weakref.WeakKeyDictionary[Jaxpr, tuple[Hashable, ClosedJaxpr]] = weakref.WeakKeyDictionary()


class Body(NamedTuple):
    program: ClosedJaxpr
    operands: Sequence[int]  # which operand of the equation feeds each input
    fixed_count: int  # how many leading inputs are their operand on every run of the body


def bodies_of(eqn: JaxprEqn) -> list[Body]:
    """Calls with a custom derivative have none: their rule would go on running the old body."""
    params, count = eqn.params, len(eqn.invars)
    match eqn.primitive.name:
        case "jit" | "remat2" | "shard_map":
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
    return []


def inside(node: Node, action: Callable[[], Result]) -> Result:
    """Calls `action` under the settings in which the bodies of `node` were traced."""
    if node.name != "shard_map":
        return action()
    # Only shard_map itself can set up its mesh, its axis names and its checks.
    results: list[Result] = []
    with jax_compat.settings_of(node.eqn):
        jax.make_jaxpr(_shard_map(node, lambda: results.append(action()), (), None))()
    return results.pop()


def _shard_map(node: Node, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    params = node.params
    settings = {"axis_names": params["newly_manual_axes"], "check_vma": params["check_vma"]}
    return jax.shard_map(function, mesh=params["mesh"], in_specs=in_specs, out_specs=out_specs, **settings)


def rebind_with_bodies(node: Node, is_eager: bool, *operands: Any) -> Any:
    """Applies `node` to `operands`, with its bodies as they are now."""
    params = node.params
    if node.name == "shard_map":
        specs = tuple(params["in_specs"]), tuple(params["out_specs"])
        return _shard_map(node, lambda *shards: tuple(node.bodies[0].evaluate(*shards)), *specs)(*operands)
    pairs = list(zip(node.bodies, bodies_of(node.eqn), strict=True))
    programs = [
        jax.make_jaxpr(graph.evaluate)(*body.program.in_avals) if graph.is_changed else body.program
        for graph, body in pairs
    ]
    # As operands, packed weights are shared with other bodies, and are no part of any cache's key.
    consts = list({id(const): const for program in programs for const in program.consts}.values())
    programs = [_taking(consts, program) for program in programs]
    if is_eager:
        programs = [_reused(body.program, new) for (_, body), new in zip(pairs, programs, strict=True)]
    match node.eqn.primitive.name:
        case "cond":
            return node.rebind(operands[0], *consts, *operands[1:], branches=tuple(programs))
        case "while":
            tests, counts = params["cond_nconsts"], ("cond_nconsts", "body_nconsts")
            changed = {key: params[key] + len(consts) for key in counts}
            operands = (*consts, *operands[:tests], *consts, *operands[tests:])
            return node.rebind(*operands, cond_jaxpr=programs[0], body_jaxpr=programs[1], **changed)
    changed = jax_compat.call_params(node.eqn, programs[0], len(consts))
    return node.rebind(*consts, *operands, **changed)


def _taking(consts: Sequence[Any], program: ClosedJaxpr) -> ClosedJaxpr:
    """`program` with these arrays, which include those that it closes over, as its first inputs."""
    if not consts:
        return program

    def body(*inputs: Any) -> list[Any]:
        given = dict(zip(map(id, consts), inputs, strict=False))
        own = [given[id(const)] for const in program.consts]
        return jax_compat.eval_jaxpr(program.jaxpr, own, *inputs[len(consts) :])

    return jax.make_jaxpr(body)(*map(jax.typeof, consts), *program.in_avals)


def _reused(original: ClosedJaxpr, program: ClosedJaxpr) -> ClosedJaxpr:
    """Outside jit, JAX compiles a loop for each new jaxpr object, so an equal old one is worth more."""
    key = fingerprint(program)
    last = _last_rewrites.get(original.jaxpr)  # read once, since another thread may store another
    if last and last[0] == key:
        return last[1]
    _last_rewrites[original.jaxpr] = key, program
    return program
