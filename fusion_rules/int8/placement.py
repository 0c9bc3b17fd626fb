"""Decides which tensors are held in 8 bits, and puts the conversions into the program.

Each is quantized as early as it can be, so that the op that produces it can store bytes.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fusion_rules.fusing.connected import components
from fusion_rules.graph import views
from fusion_rules.graph.graph import Graph, Node, Value
from fusion_rules.graph.primitives import SELECTIONS
from fusion_rules.graph.reading import splice, trace_replacement
from fusion_rules.int8.layers import WeightedLayer


class Held(NamedTuple):
    """`readers` get a tensor from its 8-bit form, which has the range of the layer with this number."""

    readers: list[Node]
    layer: int


class Conversions(NamedTuple):
    """What to put into the program. Each `...` is a layer's number, then the arrays of its `operands`."""

    quantize: Callable[..., Any]  # (x, ...) gives what is stored
    dequantize: Callable[..., jax.Array]  # (stored, dtype, ...)
    weights: Callable[..., tuple[Any, Any]]  # (...) gives the layer's weights and bias
    operands: Callable[[int], Sequence[Value]] = lambda number: ()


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
            elif node.outputs and self._is_only_read_as_bytes(node.output) and _carries_bytes(node):
                for value in node.inputs:
                    self._hold(value, node, self._held[node.output].layer)

    def groups(self) -> list[list[int]]:
        """The layers that share a range, as they read one tensor or rearrangements of it."""
        return components(self._layers, self._links)

    def _hold(self, value: Value, reader: Node, layer: int) -> None:
        held = self._held.setdefault(value, Held([], layer))
        self._links.append((held.layer, layer))
        # A residual connection reads the bytes too, but only a layer's own input is sure to be in range.
        adds = [
            user for user in value.users if user.name in ("add", "jaxops.add") and reader in self._numbers
        ]
        held.readers.extend(each for each in (reader, *adds) if each not in held.readers)

    def _is_only_read_as_bytes(self, value: Value) -> bool:
        return (
            value in self._held and not value.is_output and set(value.users) <= {*self._held[value].readers}
        )

    def rewrite(self, conversions: Conversions) -> None:
        plans = {node: list(self._reads(node)) for held in self._held.values() for node in held.readers}
        stored: dict[Value, Value] = {}  # by the tensor as it first was
        for node in self._graph.live_nodes():
            if node in plans:
                self._rewrite(node, plans[node], stored, conversions)

    def _reads(self, node: Node) -> Iterator[tuple[int, Value]]:
        for position, value in enumerate(node.inputs):
            if value in self._held and node in self._held[value].readers:
                yield position, value

    def _rewrite(
        self, node: Node, reads: list[tuple[int, Value]], stored: dict[Value, Value], conversions: Conversions
    ) -> None:
        quantize, dequantize, weights, operands = conversions
        number, inputs = self._numbers.get(node), list(node.inputs)
        numbers = [self._held[value].layer for _, value in reads] + ([] if number is None else [number])
        fresh = list(dict.fromkeys(value for _, value in reads if value not in stored))
        for position, value in reads:
            inputs[position] = stored.get(value, inputs[position])
        extras = [value for each in numbers for value in operands(each)]
        unique = list(dict.fromkeys([*inputs, *extras]))

        def replacement(*given: jax.Array) -> list[Any]:
            arrays = dict(zip(unique, given, strict=True))

            def about(layer: int) -> list[Any]:
                return [layer, *(arrays[each] for each in operands(layer))]

            arguments, made = [arrays[each] for each in inputs], {}
            for position, value in reads:
                layer = self._held[value].layer
                if value in fresh and value not in made:
                    made[value] = quantize(arguments[position], *about(layer))
                dtype = value.dtype if number is None else np.dtype(np.float32)
                arguments[position] = dequantize(made.get(value, arguments[position]), dtype, *about(layer))
            if number is None:
                return [node.rebind(*arguments), *made.values()]
            return [self._layers[number].applied(arguments[0], *weights(*about(number))), *made.values()]

        results = splice(node, trace_replacement(node, replacement, unique), unique, [node])
        stored.update(zip(fresh, results[1:], strict=True))


def _carries_bytes(node: Node) -> bool:
    if node.name == "resize":
        # Shrinking averages, so the result's range could be far too narrow for the source.
        source = node.inputs[0]
        is_larger = all(
            after >= before for before, after in zip(source.shape, node.output.shape, strict=True)
        )
        return is_larger and source.dtype == node.output.dtype and source.producer is not None
    return node.name in SELECTIONS or views.is_reshape(node)
