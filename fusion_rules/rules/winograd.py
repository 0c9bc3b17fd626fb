"""`use-winograd` gives a 3x3 convolution transformed weights, with which it needs fewer multiplications."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fusion_rules.analysis.exactness import as_filters, sums_can_be_exact
from fusion_rules.graph.graph import Node
from fusion_rules.graph.sources import mention
from fusion_rules.graph.storage import storage_of
from fusion_rules.rewriting.patterns import Match, pattern
from fusion_rules.rewriting.rules import Stage, annotation, guard
from fusion_rules.rules.folding import precision_allows
from jaxops.codegen.targets import usable_target
from jaxops.layers.kernels.contrast import SAFE_RANGE
from jaxops.layers.kernels.plan import best_winograd
from jaxops.layers.weights import WinogradBlocks

_CHANCE_ZEROS = 1 / 32  # of a filter, from rounding trained weights


@pattern("conv_general_dilated")
def _candidates(node: Node) -> Iterator[Match]:
    if node.layer and (blocks := best_winograd(node.layer.layer, usable_target())):
        weights, filters = node.inputs[1], None
        if storage_of(node.graph).holds(weights):
            filters = as_filters(np.asarray(weights.constant), node.params["dimension_numbers"].rhs_spec[0])
        yield Match([node], {"anchor": node, "blocks": blocks, "filters": filters})


@guard
def known_finite_weights(anchor: Node, filters: np.ndarray | None) -> str | None:
    """The weights are closed over, finite, and of no extreme size."""
    if filters is None:
        return f"the weights of {mention(anchor)} are not closed over, so every call would transform them"
    if not 1 / SAFE_RANGE < abs(filters).max(initial=0) < SAFE_RANGE:
        return f"the weights of {mention(anchor)} are not finite, or their transforms could leave their range"
    return None


@guard
def inexact_anyway(anchor: Node, filters: np.ndarray) -> str | None:
    """Each filter has many digits, both signs and no mask, so no program relies on its exact sums."""
    if np.any((filters.min(axis=1) >= 0) | (filters.max(axis=1) <= 0)) or sums_can_be_exact(filters):
        return f"{mention(anchor)} has filters of one sign or of few digits, whose exactness would be lost"
    if np.mean(filters == 0, axis=1).max() > _CHANCE_ZEROS:
        return f"{mention(anchor)} has masked filters, and the inputs that they skip would reach its results"
    return None


def _describe(blocks: WinogradBlocks) -> str:
    tile = blocks.tile
    return f"{tile}x{tile} outputs share {(tile + 2) ** 2} products instead of {9 * tile**2}"


@annotation(
    "use-winograd",
    _candidates,
    requires=[precision_allows, known_finite_weights, inexact_anyway],
    describe=_describe,
    stage=Stage.FUSE,
    follows="Winograd's minimal filtering",
)
def use_winograd(anchor: Node, blocks: WinogradBlocks) -> None:
    """A float32 3x3 convolution with a kernel uses Winograd's method, where a cost model expects a gain."""
    anchor.layer = anchor.layer._replace(layer=replace(anchor.layer.layer, weights=blocks))


RULES = (use_winograd,)
