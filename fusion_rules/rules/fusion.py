"""Fuses elementwise steps into the op that produces their input, by the conditions of clDNN and ACL."""

import functools
from collections.abc import Iterator

from fusion_rules.analysis import recognition
from fusion_rules.fusing.kernels import kernel_for
from fusion_rules.fusing.steps import FusionStep, steps_at
from fusion_rules.graph.graph import Group, Node
from fusion_rules.graph.sources import mention
from fusion_rules.rewriting.patterns import Match, Pattern
from fusion_rules.rewriting.rules import Rule, Stage, guard
from jaxops.codegen.post_op_emitter import MAX_STEPS
from jaxops.elementwise.op import Traced
from jaxops.runtime.platforms import MAX_INPUTS

FSV32_NETWORK = "fs_b_yx_fsv32_network"

_NOT_ELTWISE = ("jaxops.activation", "jaxops.quantize", "jaxops.dequantize", "jaxops.fake_quantize")


@guard
def not_broadcast(step: FusionStep) -> str | None:
    before, after = step.data.shape, step.nodes[-1].output.shape
    if before != after:
        return f"the result of {mention(step.producer)} is broadcast from {before} to {after}"
    return None


@guard
def float16_eltwise(step: FusionStep) -> str | None:
    """clDNN's condition on an eltwise. Its legacy path fuses an activation of one input regardless."""
    anchor, result = step.anchor, step.anchor.output
    if result.dtype != "float16" or not _is_eltwise(anchor):
        return None
    if step.kind == "activation" and not step.operands:
        return None
    op = recognition.jaxops_op(anchor)
    batch = ((op and op.shape) or result.shape)[0]
    if op and op.layout == "fs_b_yx_fsv32":
        cause = "in fs_b_yx_fsv32"
    elif FSV32_NETWORK in anchor.graph.network_flags:
        cause = "in a network that uses fs_b_yx_fsv32"
    else:
        return None
    return None if batch == 1 else f"{mention(anchor)} is a float16 eltwise with batch {batch} {cause}"


def _is_eltwise(node: Node) -> bool:
    arrays = [value for value in recognition.data_inputs(node) if value.ndim]
    return bool(node.post_ops) and node.name not in _NOT_ELTWISE and len(arrays) > 1


@guard
def same_quantization(step: FusionStep) -> str | None:
    """ACL's condition on an activation after a quantized op, with the two outputs really compared."""
    for node in step.nodes:
        op = recognition.jaxops_op(node)
        if op is None or node.name != "jaxops.activation" or op.input_params[0] is None:
            continue
        before, after = op.input_params[0], op.output_params
        if Traced.PARAMS in (before, after):
            return "the quantization parameters are traced, so they cannot be compared"
        if before != after:
            return f"{mention(step.producer)} gives {before}, but the activation gives {after}"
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
