"""Turns jaxprs into graphs. Nested jits are spliced in, so that patterns can cross their edges."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax

from fusion_rules.graph import equations
from fusion_rules.graph.bodies import Body, bodies_of, inside
from fusion_rules.graph.graph import Graph, Node, Value
from fusion_rules.graph.roles import mark_activations
from layouts import jax_compat
from layouts.jax_compat import ClosedJaxpr, JaxprEqn, Literal, SourceInfo, source_info_util


def read_program(program: ClosedJaxpr, inputs: list[Value], graph: Graph) -> Graph:
    graph.original, graph.inputs = program, inputs
    graph.outputs = _read(graph, program, inputs, graph.nodes, lambda eqn: eqn.source_info)
    graph.prune(graph.nodes)
    mark_activations(graph)
    return graph


def trace_replacement(old: Node, function: Callable[..., Any], inputs: Sequence[Value]) -> ClosedJaxpr:
    """Traces `function` where `old` stands. Its results get the weak types of `old`'s."""

    def typed(*arrays: jax.Array) -> list[Any]:
        results = jax.tree.leaves(function(*arrays))
        for index, (result, value) in enumerate(zip(results, old.outputs, strict=False)):
            if isinstance(value.aval, jax_compat.ShapedArray):
                array = result if isinstance(result, jax.Array) else jax.numpy.asarray(result)
                results[index] = jax_compat.with_weak_type(array, value.aval.weak_type)
        return results

    with jax_compat.settings_of(old.eqn), source_info_util.reset_name_stack():
        return jax.make_jaxpr(typed)(*(value.aval for value in inputs))


def splice(
    old: Node, program: ClosedJaxpr, inputs: Sequence[Value], like: Sequence[Node], whole: bool = False
) -> list[Value]:
    """Replaces `old` by the equations of `program`, which are neither entered nor split if `whole`.

    Each takes its source line and name scope from the node of `like` with its primitive, or else the last.
    Returns the results of `program`, which may have more than `old` has.
    """
    kin = {node.eqn.primitive: node for node in like}

    def locate(eqn: JaxprEqn) -> SourceInfo:
        return _within(kin.get(eqn.primitive, like[-1]).source_info, True, eqn)

    nodes: list[Node] = []
    results = _read(old.graph, program, inputs, nodes, locate, whole)
    old.graph.replace(old, nodes, results[: len(old.outputs)])
    return results


def _read(
    graph: Graph,
    program: ClosedJaxpr,
    inputs: Sequence[Value],
    nodes: list[Node],
    locate: Callable[[JaxprEqn], SourceInfo],
    whole: bool = False,
) -> list[Value]:
    """Appends the equations of `program` to `nodes`, and returns its results."""
    values = dict(zip(program.jaxpr.invars, inputs, strict=True))
    for var, const in zip(program.jaxpr.constvars, program.consts, strict=True):
        values[var] = Value(var.aval, data=const)

    def read(atom: Any) -> Value:
        if not isinstance(atom, Literal):
            return values[atom]
        literal = Value(atom.aval, data=atom.val)
        literal.is_literal = not literal.ndim
        return literal

    for eqn in map(jax_compat.as_classic, program.jaxpr.eqns):
        operands, source_info = list(map(read, eqn.invars)), locate(eqn)
        is_entered = not whole and equations.name_of(eqn) == eqn.primitive.name
        if is_entered and not graph.keeps_jits and jax_compat.is_plain_jit(eqn):
            inner, names = eqn.params["jaxpr"], source_info.name_stack.extend(f"jit({eqn.params['name']})")
            # A library's function is traced once, so the user's lines in its body are of the first call.
            within = partial(_within, source_info.replace(name_stack=names), equations.is_from_library(inner))
            results = _read(graph, inner, operands, nodes, within)
        else:
            node = Node(graph, eqn, operands, source_info)
            if is_entered:
                node.bodies = [inside(node, partial(_read_body, node, body)) for body in bodies_of(eqn)]
            graph.is_changed |= jax_compat.needs_rebinding(eqn)
            nodes.append(node)
            results = node.outputs
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, program.jaxpr.outvars))


def _within(call: SourceInfo, takes_line: bool, eqn: JaxprEqn) -> SourceInfo:
    traceback = call.traceback if takes_line else eqn.source_info.traceback
    return SourceInfo(traceback, call.name_stack + eqn.source_info.name_stack)


def _read_body(node: Node, body: Body) -> Graph:
    inputs = [Value(aval) for aval in body.program.in_avals]
    for value, index in zip(inputs[: body.fixed_count], body.operands, strict=False):
        operand = node.inputs[index]
        if operand.is_constant and operand.shape == value.shape:
            value.twin, value.is_constant = operand, True
            value.derivation = operand.source, operand.source_size
    return read_program(body.program, inputs, Graph(node.graph))
