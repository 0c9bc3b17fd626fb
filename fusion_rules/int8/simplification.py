"""The rewrites that come before layers are measured or rounded. They leave constant weights constant."""

from collections.abc import Container, Iterator
from dataclasses import replace

import jax

from fusion_rules.graph.graph import Graph, Node
from fusion_rules.int8.layers import WeightedLayer, weighted_layers
from fusion_rules.rewriting.engine import Engine
from fusion_rules.rewriting.patterns import Match, pattern
from fusion_rules.rewriting.rules import Stage, guard, rule
from fusion_rules.rules.folding import Link, fold_batch_norm
from layouts import jax_compat


@guard
def constant_scales(links: list[Link]) -> str | None:
    if all(link.affine.operand.source.is_constant for link in links if link.affine.scales):
        return None
    return "a scale arrives at run time, and int8 weights must be constant"


@pattern("dot_general")
def _matrix_first(node: Node) -> Iterator[Match]:
    (matrix, x), ((summed, _), (batch, _)) = node.inputs, node.params["dimension_numbers"]
    if matrix.is_constant and not x.is_constant and matrix.ndim == 2 and len(summed) == 1 and not batch:
        yield Match([node], {"node": node, "matrix": matrix, "x": x})


@rule("swap-matmul", _matrix_first, keeps_derivatives=True)
def _swap_matmul(node: Node, matrix: jax.Array, x: jax.Array) -> jax.Array:
    """the weights become the second operand, as int8 kernels take them"""
    summed, batch = node.params["dimension_numbers"]
    return jax.numpy.moveaxis(node.rebind(x, matrix, dimension_numbers=(summed[::-1], batch)), -1, 0)


@pattern("remat2")
def _checkpoint(node: Node) -> Iterator[Match]:
    yield Match([node], {"node": node, "operands": list(node.inputs)})


@rule("open-checkpoint", _checkpoint, keeps_derivatives=True)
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
        guarded = replace(fold_batch_norm, guards=(*fold_batch_norm.guards, constant_scales))
        found = {}
        for place, layer in enumerate(weighted_layers(graph)):
            node, count = layer.node, len(graph.created)
            while folds and (places is None or place in places) and self._try(guarded, node):
                node = next(each for each in graph.created[count:] if each.name == node.name)
                count = len(graph.created)
            found[node] = place
        return {found[layer.node]: layer for layer in weighted_layers(graph)}
