"""The rewrites that come before layers are measured or rounded. They leave constant weights constant."""

from collections.abc import Container
from dataclasses import replace

import jax

from fusion_rules.graph.graph import Graph, Node, Value
from fusion_rules.int8.layers import WeightedLayer, weighted_layers
from fusion_rules.rewriting.engine import Engine
from fusion_rules.rewriting.patterns import op
from fusion_rules.rewriting.rules import Stage, guard, rule
from fusion_rules.rules.folding import CAN_FOLD, Link, fold_batch_norm
from fusion_rules.rules.quantized.integer_layers import has_plain_weights
from layouts import jax_compat


@guard
def constant_scales(links: list[Link]) -> str | None:
    if all(link.affine.operand.source.is_constant for link in links if link.affine.scales):
        return None
    return "a scale arrives at run time, and int8 weights must be constant"


def _is_matrix_first(node: Node, matrix: Value, x: Value) -> bool:
    return matrix.is_constant and not x.is_constant and has_plain_weights(node, matrix)


@rule(
    "swap-matmul",
    op("dot_general", "matrix", "x", node="node").where(_is_matrix_first),
    keeps_derivatives=True,
)
def _swap_matmul(node: Node, matrix: jax.Array, x: jax.Array) -> jax.Array:
    """the weights become the second operand, as int8 kernels take them"""
    summed, batch = node.params["dimension_numbers"]
    return jax.numpy.moveaxis(node.rebind(x, matrix, dimension_numbers=(summed[::-1], batch)), -1, 0)


@rule("open-checkpoint", op("remat2", "*operands", node="node"), keeps_derivatives=True)
def _open_checkpoint(node: Node, operands: list[jax.Array]) -> list[jax.Array]:
    """a checkpoint means nothing to inference, so its layers join the others"""
    body = jax_compat.as_closed(node.params["jaxpr"])
    return jax_compat.eval_jaxpr(body.jaxpr, body.consts, *operands)


class Simplifier(Engine):
    """A layer's place is its index before any folding, which may change the order of layers."""

    def simplify(self, graph: Graph) -> list[WeightedLayer]:
        """Returns the layers by place, with no scales folded into them."""
        early = [each for each in self.rules if each.stage <= Stage.SIMPLIFY]
        engine = Engine([_open_checkpoint, _swap_matmul, *early], self.why_keep_derivatives, self.records)
        engine.run(graph)
        self.changed_derivatives |= engine.changed_derivatives
        return weighted_layers(graph)

    def fold(self, graph: Graph, places: Container[int] | None = None) -> dict[int, WeightedLayer]:
        """Folds scales into the layers at these places, or all. Returns each layer by place, in new order."""
        folds = any(each.name == fold_batch_norm.name for each in self.rules)
        guarded = replace(fold_batch_norm, guards=(*CAN_FOLD, constant_scales))
        found = {}
        for place, layer in enumerate(weighted_layers(graph)):
            node, count = layer.node, len(graph.created)
            while folds and (places is None or place in places) and self._try(guarded, node):
                node = next(each for each in graph.created[count:] if each.name == node.name)
                count = len(graph.created)
            found[node] = place
        return {found[layer.node]: layer for layer in weighted_layers(graph)}
