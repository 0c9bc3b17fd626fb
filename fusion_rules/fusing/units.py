"""The pieces that the pass emits. Each can compute its result from arrays in any layout."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax

from fusion_rules.fusing.chains import Chain
from fusion_rules.fusing.frames import CHANNELS_LAST, Frame
from fusion_rules.fusing.layers import Reading
from fusion_rules.graph import views
from fusion_rules.graph.graph import Group, Node, Value
from fusion_rules.graph.storage import storage_of
from jaxops.elementwise.anchor import Identity
from jaxops.resizing.anchor import Resize
from jaxops.runtime.fused import Anchor, Fused
from jaxops.runtime.op import op_of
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


class Inputs(NamedTuple):
    """The arrays for a unit's reads. The data and the load operands are in `data_layout`."""

    data_layout: Any
    data: list[Any]
    load_operands: list[Any]
    operands: list[Any]
    weights: list[Any]


@dataclass(eq=False)
class Unit(ABC):
    """`data` is read whole. `load_operands` are broadcast against it, and `operands` against the result."""

    nodes: list[Node]
    frame: Frame
    data: list[Read]
    operands: list[Read] = field(default_factory=list)
    load_operands: list[Read] = field(default_factory=list)
    layer: Reading | None = None

    def __post_init__(self) -> None:
        self.last = self.nodes[-1]
        self.anchor = self.last.group.anchor if len(self.nodes) > 1 and self.last.group else self.last
        self.result = self.last.output

    @property
    def reads(self) -> list[Read]:
        return [*self.data, *self.operands]

    def data_layout(self, held_in: Layout | None, layout: Any) -> Any:
        """The layout to read the data in, given the one that it is held in and that of the result."""
        return layout

    def traced_weights(self) -> list[Value]:
        return []

    @abstractmethod
    def compute(self, layout: Any, inputs: Inputs) -> jax.Array: ...


class View(Unit):
    """A transpose or a change of unit axes, which moves nothing inside a region."""

    def compute(self, layout: Layout, inputs: Inputs) -> jax.Array:
        return inputs.data[0]


class LoneStep(Unit):
    def compute(self, layout: Layout, inputs: Inputs) -> jax.Array:
        assert self.last.post_ops is not None
        like = next(x for x in inputs.operands if x.shape == layout.physical_shape(self.frame.shape))
        return self.last.post_ops.applied_like(like, inputs.operands)


class Concatenation(Unit):
    def compute(self, layout: Layout, inputs: Inputs) -> jax.Array:
        axis = self.frame.axes[self.last.params["dimension"]]
        assert axis is not None
        return jax.lax.concatenate(inputs.data, layout.physical_axis(axis))


class Fusion(Unit):
    """A group as one fused op. It is the only emitter of those, for every kind of anchor."""

    def __init__(self, group: Group, source: Frame | None = None, layer: Reading | None = None) -> None:
        """Outside a region, the group has no `source` frame, and its arrays keep their shapes."""
        built = op_of(group.anchor.eqn)
        self._built = built if isinstance(built, Fused) else None
        if group.anchor.post_ops:
            nodes = [group.anchor, *group.post_ops]
            data = start = next(x for x in group.anchor.inputs if x.shape == group.anchor.output.shape)
        else:
            nodes, start, data = group.post_ops, group.anchor.output, group.loaded or group.anchor.inputs[0]
        source = layer.source if layer else source or Frame.as_it_is(data.shape)
        self.post_ops, self._loads = Chain(start, nodes, group.operand_loads), Chain(data, group.loads)
        start_frame = layer.result if layer else source.with_lengths(start.shape)
        frame, operands = _follow(self.post_ops, start, start_frame, nodes)
        if self._built:
            operands = [*(Read.of(each, frame) for each in group.anchor.inputs[1:]), *operands]
        load_operands = [Read.of(each, source) for each in self._loads.readers]
        super().__init__(group.nodes, frame, [Read(data, source)], operands, load_operands, layer)
        self._weights = group.anchor.inputs[1] if layer and layer.layer.weights else None
        self._has_loads = bool(group.loads)

    def data_layout(self, held_in: Layout | None, layout: Any) -> Any:
        """Layers read any layout, but pools, depthwise layers and quantizing need channels side by side."""
        if not self.layer:
            return layout
        layer, plain = self.layer.layer, self.data[0].frame.order
        needs_lanes = layer.is_lanewise or (layer.is_integer and self._has_loads)
        return held_in or (layout if needs_lanes and plain != CHANNELS_LAST else plain)

    def traced_weights(self) -> list[Value]:
        weights = self._weights
        return [weights] if weights and not storage_of(self.anchor.graph).holds(weights) else []

    def compute(self, layout: Any, inputs: Inputs) -> jax.Array:
        anchor, built = self._anchor(inputs.data_layout, layout), self._built
        post_ops = self.post_ops.post_ops(built.post_ops if built else None)
        loads = self._loads.post_ops() if self._has_loads else None
        op = Fused(anchor, post_ops, loads, built.backend if built else "auto")
        weights = self._packed(anchor, inputs.weights)
        return op(*inputs.data, *weights, *inputs.load_operands, *inputs.operands)

    def _anchor(self, source: Any, target: Any) -> Anchor:
        if self.layer:
            return replace(self.layer.layer, source=source, target=target)
        if not self._built:
            return Identity()
        if target is None:
            return self._built.anchor
        resampling, axes = self.anchor.resampling, self.data[0].frame.axes
        passes = (replace(each, axis=target.physical_axis(axes[each.axis])) for each in resampling.passes)
        return Resize(replace(resampling, passes=tuple(passes)))

    def _packed(self, layer: Any, traced: list[Any]) -> list[Any]:
        """Layers that share closed-over weights, as in an unrolled loop, share the packed copy."""
        if not (self.layer and self._weights):
            return []
        axes = self.layer.weight_axes

        def pack(weights: Any) -> list[Any]:
            return layer.weights.pack(layer, weights.transpose(axes))

        form = layer.weights, axes, layer.groups, layer.taps_per_step
        return pack(*traced) if traced else storage_of(self.anchor.graph).made_once(self._weights, form, pack)


def _follow(chain: Chain, start: Value, frame: Frame, nodes: Sequence[Node]) -> tuple[Frame, list[Read]]:
    """The frame of the chain's result, and its operands, each in the frame of the node that reads it."""
    frames = {start: frame}
    for node in nodes:
        frame = next(frames[value] for value in node.inputs if value in frames)
        frame = frames[node.output] = frame if node.post_ops else frame.after(node) or frame
    return frame, [Read.of(value, frames[reader.output]) for value, reader in chain.readers.items()]
