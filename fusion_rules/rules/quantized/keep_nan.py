"""Keeps a NaN that reaches a split `fake_quantize`, whose integers have no place for one."""

from fusion_rules.analysis.dequantization import Dequantization
from fusion_rules.analysis.intervals import interval_of
from fusion_rules.graph.equations import nested_equations
from fusion_rules.graph.graph import Graph, Node, Value, once_per_sweep
from fusion_rules.rewriting.patterns import op
from fusion_rules.rewriting.rules import Stage, annotation, guard


@guard
def nan_can_be_kept(dequantizations: list[Dequantization], node: Node) -> str | None:
    """A `fake_quantize` is split only if its input is provably finite, or the function has no side effects or
    collectives and so can run again for a NaN.
    """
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


def _needs_check(node: Node, x: Value) -> bool:
    is_split = node.params["op"].output_params is not None
    return is_split and x not in node.graph.checked and _can_run_again(node.graph) and not interval_of(x)


@annotation(
    "keep-nan",
    op("jaxops.fake_quantize", "x", "*others", node="node").where(_needs_check),
    describe=lambda: (
        "its input is checked on every call; a NaN there makes the function run as it was written"
    ),
    stage=Stage.KERNELS,
)
def keep_nan(node: Node, x: Value) -> None:
    """The input of a split `fake_quantize` is checked on every call, unless it is provably finite, as scaled
    bytes and the results of int8 layers are. A NaN makes the function or loop body run as it was written.
    That costs a sum, and compiling the plain function too. Without this rule a NaN becomes one of the levels.
    """
    node.graph.checked.append(x)
    x.is_output = True


RULES = (keep_nan,)
