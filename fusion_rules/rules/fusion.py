"""Fuses elementwise steps into the op that produces their input, by the conditions of clDNN and ACL."""

import functools
from collections.abc import Iterator

from fusion_rules.fusing.kernels import has_kernel, why_not_step
from fusion_rules.fusing.steps import FusionStep, steps_at
from fusion_rules.graph.graph import Group, Node
from fusion_rules.graph.sources import mention
from fusion_rules.rewriting.patterns import Match, pattern
from fusion_rules.rewriting.rules import Rule, Stage, annotation, guard
from fusion_rules.rules.upstream import float16_eltwise, same_quantization
from jaxops.codegen.post_op_emitter import MAX_STEPS
from jaxops.runtime.platforms import MAX_INPUTS


@guard
def not_broadcast(step: FusionStep) -> str | None:
    """The step keeps the shape of the producer's result."""
    before, after = step.data.shape, step.nodes[-1].output.shape
    if before != after:
        return f"the result of {mention(step.producer)} is broadcast from {before} to {after}"
    return None


@guard
def kernel_support(step: FusionStep) -> str | None:
    """A kernel has code for the step. What came before it stays fused."""
    nodes = step.reshapes + step.nodes if has_kernel(step.anchor) else []
    reasons = (why_not_step(step.anchor, node) for node in nodes)
    return next(filter(None, reasons), None)


@guard
def kernel_size(step: FusionStep) -> str | None:
    """A kernel has at most 256 post-ops and reads at most 63 arrays."""
    if not has_kernel(step.anchor):
        return None
    group = step.producer.group or Group(step.anchor)
    built_in = step.anchor.params["op"].post_ops.steps if "op" in step.anchor.params else ()
    count = group.step_count + step.step_count + len(built_in)
    if count > MAX_STEPS:
        return f"the kernel would have {count} post-ops, and the limit is {MAX_STEPS}"
    if len(step.anchor.inputs) + len(group.operands | step.arrays) > MAX_INPUTS:
        return f"a kernel reads at most {MAX_INPUTS} arrays"
    return None


def _find(kind: str, node: Node) -> Iterator[Match]:
    for step in steps_at(node):
        if step.kind == kind:
            yield Match([step.producer, *step.reshapes, *step.nodes], {"step": step})


def _describe(step: FusionStep) -> str:
    how = "" if has_kernel(step.anchor) else ", as plain JAX"
    return f"{step.label} fused into {mention(step.anchor)}{how}"


def _fusion_rule(kind: str, what: str) -> Rule:
    def fuse(step: FusionStep) -> None:
        step.fuse()

    fuse.__doc__ = f"{what} fuses into the op that produces its input."
    return annotation(
        f"fuse-{kind}",
        pattern()(functools.partial(_find, kind)),
        requires=[not_broadcast, float16_eltwise, same_quantization, kernel_support, kernel_size],
        describe=_describe,
        stage=Stage.FUSE,
        keeps_derivatives=True,
        follows="clDNN and ACL",
    )(fuse)


RULES = (
    _fusion_rule("activation", "A function of one array, such as relu or gelu,"),
    _fusion_rule("scale", "A scale or a shift by constants"),
    _fusion_rule("eltwise", "An op with another array, such as a residual add,"),
    _fusion_rule("quantize", "A `quantize` or `fake_quantize`"),
    _fusion_rule("dequantize", "A `dequantize`"),
    _fusion_rule("cast", "A change of dtype"),
)
