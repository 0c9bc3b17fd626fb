"""`explain`."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fusion_rules.graph.equations import name_of, nested_equations
from fusion_rules.graph.graph import Graph
from fusion_rules.graph.primitives import ANCHORS, CUSTOM_DERIVATIVES
from fusion_rules.graph.sources import label_of, source_of
from fusion_rules.optimizing import tracing
from fusion_rules.optimizing.finishing import emit
from fusion_rules.optimizing.transform import Optimization, optimization_of
from fusion_rules.report.outline import Outline, is_counted
from fusion_rules.report.report import Decision, Report
from fusion_rules.rewriting.engine import Record
from fusion_rules.rewriting.rules import Rule, RuleSet
from fusion_rules.rules import DEFAULT_RULES


def explain(
    fn: Callable[..., Any], /, *args: Any, rules: Iterable[Rule] | None = None, **kwargs: Any
) -> Report:
    """What `optimize` does to `fn(*args, **kwargs)`, what it refuses to do, and why. Nothing is run.

    >>> print(explain(preprocess, jax.ShapeDtypeStruct((8, 1080, 1920, 3), "uint8")))

    Args:
      fn: a function, or a result of `optimize` or `to_int8`, jitted or not, whose settings then apply.
      args: its arguments. A `jax.ShapeDtypeStruct` can stand for an array.
      rules: the rules to apply, instead of `DEFAULT_RULES` or those that `fn` was optimized with.
      kwargs: its keyword arguments.
    """
    optimization = optimization_of(fn) or Optimization(fn, DEFAULT_RULES)
    if rules is not None:
        optimization = dataclasses.replace(optimization, rules=RuleSet(rules))
    optimization = optimization.for_call(args, kwargs)
    traced = tracing.trace(optimization.fn, args, kwargs, accepts_shapes=True)
    graph = traced.read(optimization.network_flags, optimization.layout)
    ops_before, records = sum(map(is_counted, graph.all_nodes())), list(_unentered_calls(graph))
    signatures = sorted({f"{node.name}/{len(node.inputs)}" for node in graph.all_nodes()})
    engine = optimization.engine(traced, records)
    engine.run(graph)
    decisions = tuple(
        Decision(rule, guard is None, reason, source_of(node), guard) for rule, node, guard, reason in records
    )
    outline = Outline(graph, records)
    emit(graph)
    ops = outline.ops()
    hints = tuple(
        f"{name} matched nowhere. The ops, each with its number of operands, are {', '.join(signatures)}."
        for name in optimization.rules.names
        if name not in DEFAULT_RULES.names and all(each.rule != name for each in decisions)
    )
    ops_after = sum(op.is_counted for op in ops)
    layers, error = optimization.precisions(engine)
    return Report(ops_before, ops_after, decisions, ops, layers, hints, error)


def _unentered_calls(graph: Graph) -> Iterator[Record]:
    for node in graph.all_nodes():
        if node.eqn.primitive.name in CUSTOM_DERIVATIVES and not node.post_ops:
            names = map(name_of, nested_equations(node.params["call_jaxpr"].jaxpr))
            if anchor := next((ANCHORS[name] for name in names if name in ANCHORS), None):
                reason = f"{label_of(node)} has a custom derivative, so the {anchor} in it stays as it is"
                yield Record("enter-call", node, "keeps-derivatives", reason)
