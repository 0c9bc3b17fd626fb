"""`fuse-input` for layers and operands: a kernel does a few cheap steps as it loads an array."""

from collections.abc import Iterator

import jax
import numpy as np

from fusion_rules.fusing.kernels import has_kernel
from fusion_rules.fusing.units import Read
from fusion_rules.graph.graph import Group, Node, Value
from fusion_rules.graph.primitives import INTEGER_LAYERS, PRODUCTS
from fusion_rules.graph.sources import label_of, mention
from fusion_rules.rewriting.patterns import Match, pattern
from fusion_rules.rewriting.rules import Stage, annotation, rule
from jaxops.codegen.post_op_emitter import MAX_STEPS
from jaxops.core.casting import saturating_cast


def _as_gate(node: Node, layer: Node) -> tuple[Value, Read] | None:
    """The data and its factor per image and channel, if `node` multiplies these, as in squeeze-excite."""
    frame = layer.layer.source
    has_one_dtype = all(x.dtype == node.output.dtype for x in node.inputs)
    if node.name != "mul" or frame.shape[2:] == (1, 1) or not has_one_dtype:
        return None
    for data, factor in (node.inputs, node.inputs[::-1]):
        gate = Read.of(factor, frame)
        if data.shape == frame.lengths and gate.frame.shape[2:] == (1, 1):
            return data, gate
    return None


def _layer_that_loads(value: Value) -> Node | None:
    layer = value.only_user
    is_data = layer and layer.layer and layer.inputs[0] is value and value not in layer.inputs[1:]
    return layer if is_data and layer and layer.name in (*PRODUCTS, *INTEGER_LAYERS) else None


@pattern("mul")
def _quantized_gates(node: Node) -> Iterator[Match]:
    quantize = node.output.only_user
    if not quantize or quantize.name != "jaxops.quantize" or len(quantize.inputs) > 1:
        return
    layer, params = _layer_that_loads(quantize.output), quantize.params["op"].output_params
    if not layer or params.zero_point != layer.layer.layer.zero_point or node.output.dtype != np.float32:
        return
    if found := _as_gate(node, layer):
        data, (gate, frame) = found
        yield Match([node, quantize], {"x": data, "gate": gate, "shape": frame.lengths, "quantize": quantize})


@rule(
    "fuse-input",
    _quantized_gates,
    describe=lambda quantize: f"the step of {mention(quantize)} went into the factor before it",
    stage=Stage.FUSE,
)
def quantize_by_gate(x: jax.Array, gate: jax.Array, shape: tuple[int, ...], quantize: Node) -> jax.Array:
    """A gate and the `quantize` before an int8 layer become one multiply-add."""
    params = quantize.params["op"].output_params
    steps = x * (gate / float(params.scale)).reshape(shape) + float(params.zero_point)
    return saturating_cast(steps, quantize.output.dtype)


@pattern(*PRODUCTS, *INTEGER_LAYERS)
def _gated_layers(layer: Node) -> Iterator[Match]:
    last = layer.inputs[0].producer
    if not last or not _layer_that_loads(last.output):
        return
    loads = last.group.nodes if last.group else [last]
    is_cheap = all(node.post_ops and node.post_ops.is_cheap for node in loads) and len(loads) <= 4
    if is_cheap and (found := _as_gate(loads[0], layer)):
        is_gate_alone = all(x.is_literal or x.producer in loads for node in loads[1:] for x in node.inputs)
        if is_gate_alone and found[0].dtype.kind not in "iub":
            yield Match([*loads, layer], {"layer": layer, "loads": loads, "data": found[0]})


@annotation(
    "fuse-input",
    _gated_layers,
    describe=lambda loads: f"{mention(loads[0])} is applied as the layer loads",
    stage=Stage.LOADS,
)
def load_gated(layer: Node, loads: list[Node], data: Value) -> None:
    """A convolution or matmul multiplies by a factor per image and channel as it loads its data."""
    group = layer.group or Group(layer)
    group.loads, group.loaded = loads, data
    group.labels.insert(0, f"{label_of(loads[0])} on load")
    group.claim([*loads, layer])


@pattern("jaxops.dequantize")
def _dequantized_operands(node: Node) -> Iterator[Match]:
    reader = node.output.only_user
    group = reader.group if reader and not node.group and len(node.inputs) == 1 else None
    if not (group and has_kernel(group.anchor) and reader in group.post_ops and node.post_ops):
        return
    if (
        node.output.shape == group.anchor.output.shape
        and group.step_count + len(node.post_ops.steps) <= MAX_STEPS
    ):
        yield Match([node], {"node": node, "group": group, "steps": len(node.post_ops.steps)})


@annotation(
    "fuse-input",
    _dequantized_operands,
    describe=lambda node, group: f"{mention(node)} is applied as {mention(group.anchor)} loads that operand",
    stage=Stage.LOADS,
    keeps_derivatives=True,
)
def load_dequantized(node: Node, group: Group, steps: int) -> None:
    """A kernel dequantizes a post-op's operand, such as a residual in 8 bits, as it loads it."""
    group.operand_loads.append(node)
    group.step_count += steps
    group.claim([node])


RULES = (quantize_by_gate, load_gated, load_dequantized)
