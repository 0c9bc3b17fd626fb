"""Fuses elementwise steps into the op that produces their input, by the conditions of clDNN and ACL."""

import functools
from collections.abc import Iterator

from fusion_rules.fusing.kernels import kernel_for
from fusion_rules.fusing.steps import FusionStep, steps_at
from fusion_rules.graph.graph import Group, Node
from fusion_rules.graph.sources import mention
from fusion_rules.rewriting.patterns import Match, Pattern
from fusion_rules.rewriting.rules import Rule, Stage, guard
from fusion_rules.rules.upstream import float16_eltwise, same_quantization
from jaxops.codegen.post_op_emitter import MAX_STEPS
from jaxops.runtime.platforms import MAX_INPUTS


@guard
def not_broadcast(step: FusionStep) -> str | None:
    before, after = step.data.shape, step.nodes[-1].output.shape
    if before != after:
        return f"the result of {mention(step.producer)} is broadcast from {before} to {after}"
    return None


@guard
def kernel_support(step: FusionStep) -> str | None:
    kernel = kernel_for(step.anchor)
    reasons = map(kernel.why_not_post_op, step.reshapes + step.nodes) if kernel else ()
    return next(filter(None, reasons), None)


@guard
def kernel_size(step: FusionStep) -> str | None:
    if not kernel_for(step.anchor):
        return None
    group = step.producer.group or Group(step.anchor)
    built_in = step.anchor.params.get("post_ops")
    count = group.step_count + step.step_count + (len(built_in.steps) if built_in else 0)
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
    how = "" if kernel_for(step.anchor) else ", as plain JAX"
    return f"{step.label} fused into {mention(step.anchor)}{how}"


def _fuse(step: FusionStep) -> None:
    step.fuse()


def _fusion_rule(kind: str) -> Rule:
    return Rule(
        f"fuse-{kind}",
        Pattern(frozenset(), functools.partial(_find, kind)),
        (not_broadcast, float16_eltwise, same_quantization, kernel_support, kernel_size),
        _fuse,
        _describe,
        Stage.FUSE,
        keeps_derivatives=True,
        annotates=True,
    )


RULES = tuple(map(_fusion_rule, ("activation", "scale", "eltwise", "quantize", "dequantize", "cast")))
