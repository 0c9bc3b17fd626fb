"""The pieces that a region is made of. Each can compute its result from arrays in any layout."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fusion_rules.fusing.frames import CHANNELS_LAST, Frame
from fusion_rules.fusing.layers import Anchor
from fusion_rules.fusing.resize_groups import resize_then
from fusion_rules.graph import views
from fusion_rules.graph.graph import Node, Value
from fusion_rules.graph.storage import storage_of
from jaxops.core.post_ops import Argument, Constant, PostOps, Step
from jaxops.layers.layer import Layer
from jaxops.layers.primitive import apply_layer
from jaxops.layers.weights import pack_weights
from layouts import Layout


class Read(NamedTuple):
    """An array that a unit reads, before any broadcast."""

    value: Value
    frame: Frame

    @classmethod
    def of(cls, value: Value, reader: Frame) -> Read:
        """`value` is an operand of an elementwise op whose result has the frame `reader`."""
        source, lengths = views.unbroadcast(value, len(reader.lengths))
        return cls(value, reader) if lengths == reader.lengths else cls(source, reader.with_lengths(lengths))


class Chain:
    """The elementwise nodes that follow an anchor, as post-ops. Nodes between them may change unit axes."""

    def __init__(self, start: Value, frame: Frame, nodes: Sequence[Node]) -> None:
        self._start = start
        # A residual that is held in 8 bits is dequantized as it is loaded.
        self.conversions = list(dict.fromkeys(_conversions_for(nodes, start)))
        nodes = [*self.conversions, *nodes]
        self._nodes = [(node, list(node.inputs)) for node in nodes]  # as replacements rewire the nodes
        self.reads: dict[Value, Read] = {}
        frames = {start: frame}
        for node in nodes:
            frame = next((frames[value] for value in node.inputs if value in frames), frame)
            frame = frames[node.output] = frame if node.post_ops else frame.after(node) or frame
            for value in node.inputs:
                if value not in frames and not value.is_literal:
                    self.reads[value] = Read.of(value, frame)
        self.frame = frame

    def post_ops(self) -> PostOps:
        """Its inputs are the anchor's result and then the `reads`."""
        inputs, steps = [self._start, *self.reads], list[Step]()
        arguments: dict[Value, Argument] = {value: number for number, value in enumerate(inputs)}

        def append(step: Step, *operands: Argument) -> Argument:
            steps.append(step._replace(arguments=operands))
            return len(inputs) + len(steps) - 1

        result: Argument = 0
        for node, values in self._nodes:
            operands = [Constant.of(x.data, x.dtype) if x.is_literal else arguments[x] for x in values]
            result = (
                node.post_ops.interpret(operands, lambda each: each, append) if node.post_ops else operands[0]
            )
            arguments[node.output] = result
        return PostOps(tuple(value.dtype for value in inputs), tuple(steps), result)


def _conversions_for(nodes: Sequence[Node], start: Value) -> Iterator[Node]:
    for value in (value for node in nodes for value in node.inputs):
        source = value.producer
        if not source or source.name != "jaxops.dequantize" or source.group:
            continue
        if len(source.inputs) == 1 and value.only_user and value.shape == start.shape:
            yield source


class Inputs(NamedTuple):
    """The arrays for a unit's `data`, `operands` and `other_inputs`."""

    data: list[Any]
    data_layout: Layout
    operands: list[Any]
    others: list[Any]


@dataclass(eq=False)
class Unit(ABC):
    """`data` is read whole, and `operands` are broadcast against the result."""

    nodes: list[Node]
    frame: Frame
    data: list[Read]
    operands: list[Read] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.last = self.nodes[-1]
        self.result = self.last.output

    @property
    def reads(self) -> list[Read]:
        return [*self.data, *self.operands]

    def data_layout(self, read: Read, held_in: Layout | None, layout: Layout) -> Layout:
        """The layout that the unit takes `read` in, if it is held in one and the result is in `layout`."""
        return layout

    def other_inputs(self) -> list[Value]:
        return []

    @abstractmethod
    def compute(self, layout: Layout, inputs: Inputs) -> jax.Array: ...


class View(Unit):
    """A transpose or a change of unit axes, which moves nothing inside a region."""

    def compute(self, layout: Layout, inputs: Inputs) -> jax.Array:
        return inputs.data[0]


class Elementwise(Unit):
    def compute(self, layout: Layout, inputs: Inputs) -> jax.Array:
        assert self.last.post_ops is not None
        shape = layout.physical_shape(self.frame.shape)
        return self.last.post_ops.applied_like(
            next(x for x in inputs.operands if x.shape == shape), inputs.operands
        )


class Concatenation(Unit):
    def compute(self, layout: Layout, inputs: Inputs) -> jax.Array:
        axis = self.frame.axes[self.last.params["dimension"]]
        assert axis is not None
        return jax.lax.concatenate(inputs.data, layout.physical_axis(axis))


@dataclass(eq=False, kw_only=True)
class Resize(Unit):
    chain: Chain

    def compute(self, layout: Layout, inputs: Inputs) -> jax.Array:
        logical, axes = self.nodes[0].params["resampling"], self.data[0].frame.axes
        passes = tuple(
            replace(each, axis=layout.physical_axis(axes[each.axis] or 0)) for each in logical.passes
        )
        return resize_then(
            self.chain.post_ops(),
            *inputs.data,
            *inputs.operands,
            resampling=replace(logical, passes=passes),
            backend=self.nodes[0].params["backend"],
        )


@dataclass(eq=False, kw_only=True)
class LayerUnit(Unit):
    anchor: Anchor
    chain: Chain
    weights: Value | None = None
    scale: Read | None = None
    step: float | None = None  # that an int8 layer quantizes its scaled data by

    def data_layout(self, read: Read, held_in: Layout | None, layout: Layout) -> Layout:
        """Kernels read any layout, but pools, depthwise layers and quantizing need channels side by side."""
        plain = read.frame.order
        assert plain is not None
        if held_in or plain == CHANNELS_LAST or not (self.anchor.layer.is_lanewise or self.step):
            return held_in or plain
        return layout

    def other_inputs(self) -> list[Value]:
        traced = (
            [self.weights] if self.weights and not storage_of(self.last.graph).holds(self.weights) else []
        )
        return [*traced, *([self.scale.value] if self.scale else [])]

    def compute(self, layout: Layout, inputs: Inputs) -> jax.Array:
        layer = replace(
            self.anchor.layer,
            post_ops=self.chain.post_ops(),
            source=inputs.data_layout,
            target=layout,
            operand_shapes=tuple(read.frame.shape for read in self.operands),
            is_scaled=self.scale is not None,
        )
        packed = []
        if self.weights and storage_of(self.last.graph).holds(self.weights):
            packed = list(self._packed_once(layer, self.weights))
        elif self.weights:
            packed = pack_weights(layer, inputs.others[0].transpose(self.anchor.weight_axes))
        if self.scale:
            batch, channels = self.scale.frame.shape[:2]
            factors = inputs.others[-1] / self.step if self.step else inputs.others[-1]
            packed.append(jnp.broadcast_to(factors.reshape(batch, channels), layer.shape[:2]))
        return apply_layer(layer, *inputs.data, *packed, *inputs.operands)

    def _packed_once(self, layer: Layer, weights: Value) -> list[Any]:
        """Layers that share weights, as in an unrolled loop, share the packed copy."""
        axes, window = self.anchor.weight_axes, [(each.size, each.dilation) for each in layer.slides]
        form = axes, *window, layer.weights_order, layer.groups, layer.winograd
        storage = storage_of(self.last.graph)
        return storage.made_once(weights, form, lambda x: pack_weights(layer, x.transpose(axes)))
