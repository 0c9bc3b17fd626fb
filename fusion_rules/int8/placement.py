"""Decides which tensors are held in 8 bits, and puts the conversions into the program.

Each is quantized as early as it can be, so that the op that produces it can store bytes.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from fusion_rules.fusing.connected import components
from fusion_rules.graph import views
from fusion_rules.graph.graph import Graph, Node, Value
from fusion_rules.graph.primitives import SELECTIONS
from fusion_rules.int8.layers import WeightedLayer
from fusion_rules.rewriting.replacing import replace_node


class Held(NamedTuple):
    """`readers` get a tensor from its 8-bit form, which has the range of the layer with this number."""

    readers: list[Node]
    layer: int


class Conversions(NamedTuple):
    """What to put into the program. The last argument of each is a layer's number."""

    quantize: Callable[[jax.Array, int], Any]  # gives what is stored
    dequantize: Callable[[Any, np.dtype, int], jax.Array]
    weights: Callable[[int], tuple[Any, Any]]  # gives the layer's weights and bias


class Placement:
    """`layers` are those that run in 8 bits, by number."""

    def __init__(self, graph: Graph, layers: dict[int, WeightedLayer]) -> None:
        self._graph, self._layers = graph, layers
        self._numbers = {layer.node: number for number, layer in layers.items()}
        self._links: list[tuple[int, int]] = []
        self._held: dict[Value, Held] = {}
        for node in reversed(graph.live_nodes()):
            if node in self._numbers:
                self._hold(node.inputs[0], node, self._numbers[node])
            elif node.outputs and self._is_only_read_as_bytes(node.output) and _keeps_bytes(node):
                for value in node.inputs:
                    self._hold(value, node, self._held[node.output].layer)

    def groups(self) -> list[list[int]]:
        """The layers that share a range, as they read one tensor or rearrangements of it."""
        return components(self._layers, self._links)

    def _hold(self, value: Value, reader: Node, layer: int) -> None:
        held = self._held.setdefault(value, Held([], layer))
        self._links.append((held.layer, layer))
        # A residual connection reads the bytes too, but only a layer's own input is sure to be in range.
        adds = [user for user in value.users if user.name in ("add", "jaxops.add")]
        readers = [reader, *adds] if reader in self._numbers else [reader]
        held.readers.extend(each for each in readers if each not in held.readers)

    def _is_only_read_as_bytes(self, value: Value) -> bool:
        held = self._held.get(value)
        return held is not None and not value.is_output and set(value.users) <= set(held.readers)

    def rewrite(self, conversions: Conversions) -> None:
        # Planned first, since each rewrite gives the nodes after it new inputs.
        plans = {node: self._reads(node) for held in self._held.values() for node in held.readers}
        stored: dict[Value, Value] = {}  # by the tensor as it first was
        for node in self._graph.live_nodes():
            if node in plans:
                self._rewrite(node, plans[node], stored, conversions)

    def _reads(self, node: Node) -> dict[int, Value]:
        """The operands that `node` gets from their 8-bit form, by position."""
        held = ((position, value) for position, value in enumerate(node.inputs) if value in self._held)
        return {position: value for position, value in held if node in self._held[value].readers}

    def _rewrite(
        self, node: Node, reads: dict[int, Value], stored: dict[Value, Value], conversions: Conversions
    ) -> None:
        number, inputs = self._numbers.get(node), list(node.inputs)
        made: dict[Value, Any] = {}  # the tensors that this node is the first to read
        for position, value in reads.items():
            inputs[position] = stored.get(value, inputs[position])

        def replacement(operands: list[Any]) -> list[Any]:
            for position, value in reads.items():
                layer, x = self._held[value].layer, operands[position]
                if value not in stored and value not in made:
                    made[value] = conversions.quantize(x, layer)
                dtype = value.dtype if number is None else np.dtype(np.float32)
                operands[position] = conversions.dequantize(made.get(value, x), dtype, layer)
            if number is None:
                return [node.rebind(*operands), *made.values()]
            return [self._layers[number].applied(operands[0], *conversions.weights(number)), *made.values()]

        results = replace_node(node, replacement, inputs)
        stored.update(zip(made, results[1:], strict=True))


def _keeps_bytes(node: Node) -> bool:
    if node.name == "resize":
        # Shrinking averages, so the result's range could be far too narrow for the source.
        source = node.inputs[0]
        is_larger = all(map(operator.ge, node.output.shape, source.shape))
        return is_larger and source.dtype == node.output.dtype and source.producer is not None
    return node.name in SELECTIONS or views.is_reshape(node)
