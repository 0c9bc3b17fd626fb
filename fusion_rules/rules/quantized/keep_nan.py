"""Keeps a NaN that reaches a split `fake_quantize`, whose integers have no place for one.

Its input is checked at run time, unless it is provably finite. A NaN makes the program run as it was written.
"""

from collections.abc import Iterator

from fusion_rules.analysis.dequantization import Dequantization
from fusion_rules.analysis.intervals import interval_of
from fusion_rules.graph.equations import nested_equations
from fusion_rules.graph.graph import Graph, Node, Value, once_per_sweep
from fusion_rules.rewriting.patterns import Match, pattern
from fusion_rules.rewriting.rules import Rule, Stage, guard


@guard
def nan_can_be_kept(dequantizations: list[Dequantization], node: Node) -> str | None:
    inputs = [each.nodes[-1].inputs[0] for each in dequantizations if each.is_fake]
    if inputs and not _can_run_again(node.graph) and not all(map(interval_of, inputs)):
        return (
            "integers cannot hold a NaN, and a function with effects or collectives cannot be rerun for one"
        )
    return None


@once_per_sweep
def _can_run_again(graph: Graph) -> bool:
    """Devices would disagree on whether to, so one could wait forever in a collective."""
    eqns = nested_equations(graph.original.jaxpr)
    return not any(eqn.effects or "axis_name" in eqn.params for eqn in eqns)


@pattern("jaxops.fake_quantize")
def _unchecked_split(node: Node) -> Iterator[Match]:
    x, is_split = node.inputs[0], node.params["op"].output_params is not None
    if is_split and x not in node.graph.checked and _can_run_again(node.graph) and not interval_of(x):
        yield Match([node], {"node": node, "x": x})


def _check(node: Node, x: Value) -> None:
    node.graph.checked.append(x)
    x.is_output = True


RULES = (
    Rule(
        "keep-nan",
        _unchecked_split,
        (),
        _check,
        lambda: "its input is checked on every call; a NaN there makes the function run as it was written",
        Stage.KERNELS,
        annotates=True,
    ),
)
