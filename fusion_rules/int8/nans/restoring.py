"""Puts back the NaNs that a program loses where it converts floats to 8 bits.

Between int8 layers every value is finite, so only what enters such a stretch is checked. Where a value leaves
it, NaN is added at the places that a NaN or an infinity would have reached. Those places are worked out only
if there is one, and all other elements keep their bits.
"""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusion_rules.analysis.intervals import interval_of
from fusion_rules.graph.graph import Graph, Node, Value
from fusion_rules.graph.primitives import SELECTIONS
from fusion_rules.int8.nans.addend import nan_addend
from fusion_rules.int8.nans.masks import Mask, mask_function
from fusion_rules.rewriting.replacing import replace_node
from jaxops.core.casting import is_float
from layouts import jax_compat

_CONVERSIONS = ("jaxops.quantize", "jaxops.dequantize")


def restore_nans(graph: Graph, inserted: Collection[Node]) -> None:
    """`inserted` holds the conversions that the function as written does not have."""
    stretches = _Stretches(graph, inserted)
    # All are traced first, since each replacement changes the nodes that the later ones would read.
    exits = [(value, *stretches.addend(value)) for value in stretches.exits()]
    for value, sources, addend in exits:
        _add(value, [each.current for each in sources], addend, stretches.carriers(value))


class _Stretches:
    def __init__(self, graph: Graph, inserted: Collection[Node]) -> None:
        self._conversions = {node for node in inserted if node.name in _CONVERSIONS}
        self._checks: set[Node] = set()  # the conversions whose input may not be finite
        # The nodes whose result is finite although it may stand for a NaN, and how they pass one on
        self._masking: dict[Node, Callable[..., Mask]] = {}
        self._finite: set[Value] = set()
        self._after_check: set[Value] = set()
        for node in graph.live_nodes():
            if not self._after_check.isdisjoint(node.inputs):
                self._after_check.update(node.outputs)
            is_conversion = node in self._conversions
            masking = (lambda mask, *_: mask) if is_conversion else mask_function(node)
            if masking is None or node.output.is_constant:
                continue
            if is_conversion and not self._is_finite(node.inputs[0]):
                self._checks.add(node)
                self._after_check.add(node.output)
            elif not all(map(self._is_finite, node.inputs)):
                continue
            elif not any(each.producer in self._masking for each in node.inputs):
                self._finite.add(node.output)
                continue
            self._masking[node] = masking
            self._finite.add(node.output)

    def _is_finite(self, value: Value) -> bool:
        if value in self._finite:
            return True
        # What leaves a stretch gets its NaNs back, which the intervals of its integers do not show.
        return value not in self._after_check and interval_of(value) is not None

    def exits(self) -> list[Value]:
        values = (node.output for node in self._masking)
        return [x for x in values if x.is_output or any(user not in self._masking for user in x.users)]

    def carriers(self, value: Value) -> list[Node]:
        return [user for user in value.users if user in self._masking]

    def addend(self, value: Value) -> tuple[list[Value], Any]:
        """The checked values that `value` comes from, and the program that gives its mask from them."""
        wanted, nodes = {value}, []
        for node in reversed(self._masking):
            if node.output in wanted:
                nodes.append(node)
                wanted.update(() if node in self._checks else node.inputs)
        sources = list(dict.fromkeys(node.inputs[0] for node in nodes if node in self._checks))

        def addend(*arrays: jax.Array) -> jax.Array:
            given = dict(zip(sources, arrays, strict=True))
            floats: dict[Value, jax.Array] = {}  # as they are without rounding, where that is cheap to know
            masks: dict[Value, Mask] = {}
            for node in reversed(nodes):
                data, result = node.inputs[0], node.output
                if node in self._checks:
                    floats[result] = given[data]
                elif data in floats and node in self._conversions:
                    floats[result] = floats[data]
                elif data in floats and len(node.inputs) == 1 and node.name in SELECTIONS:
                    floats[result] = node.rebind(floats[data])  # A max pool may well drop a -inf.
                if result in floats:
                    masks[result] = ~jnp.isfinite(floats[result])
                else:
                    masks[result] = self._masking[node](*map(masks.get, node.inputs))
            # Adding -0 changes no number, not even a zero's sign.
            return jnp.where(masks[value], floats.get(value, np.nan), -0.0).astype(value.dtype)

        assert value.producer is not None and is_float(value.dtype)
        with jax_compat.settings_of(value.producer.eqn):
            return sources, jax.make_jaxpr(addend)(*(each.aval for each in sources))


def _add(value: Value, sources: list[Value], addend: Any, carriers: list[Node]) -> None:
    """Every reader of `value` but `carriers` gets it with its NaNs."""
    node = value.producer
    assert node is not None

    def replacement(operands: list[jax.Array], checked: list[jax.Array]) -> list[jax.Array]:
        plain = node.rebind(*operands)
        return [plain + nan_addend(addend, *checked), plain]

    restored, plain = replace_node(node, replacement, node.inputs, sources)
    for user in carriers:
        user.inputs = [plain if each is restored else each for each in user.inputs]
        del restored.users[user]
        plain.users[user] = None
