"""`choose-layout` gives convolutions, matmuls and pools our CPU kernels, and their regions a blocked layout.

One rule marks each layer before post-ops fuse into it, and one reports on the regions afterwards.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fusion_rules.analysis.exactness import as_filters, sums_can_be_exact
from fusion_rules.fusing.finding import LAYER_DTYPES
from fusion_rules.fusing.layers import ANCHOR_NAMES, INTEGER_NAMES, Anchor, as_anchor
from fusion_rules.fusing.planning import Regions
from fusion_rules.fusing.units import LayerUnit, View
from fusion_rules.graph.graph import Graph, Node, once_per_sweep
from fusion_rules.graph.sources import label_of, mention
from fusion_rules.graph.storage import storage_of
from fusion_rules.rewriting.patterns import Match, Pattern, pattern
from fusion_rules.rewriting.rules import Guard, Rule, Stage, guard
from fusion_rules.rules.folding import precision_allows
from jaxops.codegen.targets import host_target
from jaxops.core.backends import current_backend
from jaxops.layers.kernels.contrast import SAFE_RANGE
from jaxops.layers.kernels.plan import best_winograd
from jaxops.layers.layer import Slide
from jaxops.runtime import platforms
from jaxops.runtime.sharding import UNKNOWN_SPLIT
from layouts import Layout
from layouts.jax_compat import ShapedArray

_MIN_MULTIPLY_ADDS = 2**14
_FEW_FEATURES, _MANY_CHANNELS = 6, 12
_WIDE_INPUT, _MAX_HALO_ELEMENTS = 64, 2**17
_MAX_WINDOW_PIXELS = 4096  # beyond what the image itself justifies; kernels copy a window's whole span
_MIN_MATMUL_COLUMNS = 12
_DEEP_MATMUL, _TALL_MATMUL = 768, 256
_CHANCE_ZEROS = 1 / 32  # of a filter, from rounding trained weights
_REGION_LAYOUTS = ("byxf", "b_fs_yx_fsv4", "b_fs_yx_fsv8", "b_fs_yx_fsv16", "b_fs_yx_fsv32", "fs_b_yx_fsv32")


def requested_layout(name: str) -> Layout:
    try:
        if Layout(name) in _REGION_LAYOUTS:
            return Layout(name)
    except ValueError:
        pass
    raise ValueError(
        f"layout={name!r} cannot hold a region; use one of {', '.join(map(repr, _REGION_LAYOUTS))}"
    )


@pattern(*ANCHOR_NAMES)
def _anchors(node: Node) -> Iterator[Match]:
    if node.name != "integer_pool" or has_integer_layers(node.graph):
        yield Match([node], {"node": node, "anchor": as_anchor(node)})


@once_per_sweep
def has_integer_layers(graph: Graph) -> bool:
    return any(node.name in INTEGER_NAMES for node in graph.nodes)


@guard
def has_cpu_kernels(node: Node) -> str | None:
    if current_backend() == "xla":
        return 'the backend is set to "xla"'
    target = node.graph.root.target
    if target.platform != "cpu":
        return f"XLA's own {label_of(node)} is the fast one on the {target.platform} platform"
    # Under jit, the shardings of the arguments show only when JAX lowers. So the layer decides then.
    if (reason := target.why_split(node)) not in (None, UNKNOWN_SPLIT):
        return reason
    return platforms.why_unavailable("cpu")


@guard
def is_a_layer(node: Node, anchor: Anchor | str) -> str | None:
    if reason := why_no_layer(node, anchor):
        return reason
    dtypes = {value.dtype for value in node.inputs}
    if node.name in INTEGER_NAMES or (node.name == "integer_pool" and node.output.dtype.itemsize == 1):
        return None
    if len(dtypes) > 1 or not (dtypes | {node.output.dtype}).issubset(LAYER_DTYPES):
        listed = " and ".join(sorted(map(str, dtypes | {node.output.dtype})))
        return f"{mention(node)} is on {listed}, and layer kernels take one of float32, float16 and bfloat16"
    return None


def why_no_layer(node: Node, anchor: Anchor | str) -> str | None:
    """The reasons that hold for every dtype."""
    if isinstance(anchor, str):
        return f"{mention(node)} stays with XLA, as {anchor}"
    precision = node.params.get("precision")
    if isinstance(precision, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        return f"{mention(node)} asks for the algorithm {precision}"
    if any(any(value.aval.sharding.spec.partitions) for value in node.inputs[1:]):
        return f"{mention(node)} has sharded weights"
    if not _shards_only_batches(node.graph):
        return f"{mention(node)} is in a program that shards an array by another axis than its first"
    if not all(value.size for value in (*node.inputs, node.output)):
        return f"{mention(node)} has an empty array"
    if math.prod(each.reach(1) for each in anchor.layer.slides) > _MAX_WINDOW_PIXELS + 4 * math.prod(
        anchor.layer.shape[2:]
    ):
        return f"the window of {mention(node)} lies mostly in the padding"
    return None


@once_per_sweep
def _shards_only_batches(graph: Graph) -> bool:
    """Any array may end up in a region, whose layout must not cut across shards."""
    values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
    arrays = (value.aval for value in values if isinstance(value.aval, ShapedArray))
    return not any(any(aval.sharding.spec.partitions[1:]) for aval in arrays)


@guard
def repays_a_kernel(node: Node, anchor: Anchor) -> str | None:
    if anchor.layer.multiply_adds >= _MIN_MULTIPLY_ADDS or node.graph.has_layers or node.graph.root.layout:
        return None
    return f"{mention(node)} is too small to repay generating a kernel"


@guard
def fills_vectors(node: Node, anchor: Anchor) -> str | None:
    """Kernels fill vectors with output channels. XLA can fill them with input channels instead."""
    layer = anchor.layer
    is_like_matmul = layer.shape[1] > _MANY_CHANNELS or layer.slides == (Slide(), Slide())
    is_narrowing = layer.groups == 1 and layer.features < _FEW_FEATURES and is_like_matmul
    if is_narrowing or layer.features == layer.shape[1] == 1:
        return f"{mention(node)} has too few output channels to fill a vector"
    return None


@guard
def beats_xla(node: Node, anchor: Anchor) -> str | None:
    layer = anchor.layer
    if node.graph.root.layout or node.name in INTEGER_NAMES:
        return None
    if reason := repays_a_kernel.check(node, anchor) or fills_vectors.check(node, anchor):
        return reason
    halo = math.prod(each.reach(1) for each in layer.slides) * layer.shape[1]
    is_dilated = layer.groups == 1 and any(each.dilation > 1 for each in layer.slides)
    if is_dilated and layer.shape[1] >= _WIDE_INPUT and halo > _MAX_HALO_ELEMENTS:
        return f"the window of {mention(node)} is spread too wide to stay in cache"
    if node.name == "dot_general":
        if not storage_of(node.graph).holds(node.inputs[1]):
            return f"the matrix of {mention(node)} is not closed over, and XLA packs it as fast as we would"
        if layer.features < _MIN_MATMUL_COLUMNS:
            return f"{mention(node)} is too narrow to fill a tile of registers"
        if layer.terms > _DEEP_MATMUL and node.output.size > _TALL_MATMUL * layer.features:
            return f"{mention(node)} is so deep and tall that XLA's own is as fast"
    return None


def _mark(node: Node, anchor: Anchor) -> None:
    node.layer, node.graph.has_layers = anchor, True


def _describe_mark(node: Node) -> str:
    if reason := node.graph.root.target.why_split(node):
        return f"{label_of(node)} becomes a layer, which runs as plain JAX since {reason}"
    return f"{label_of(node)} runs as a generated kernel"


@pattern("conv_general_dilated")
def _winograd_candidates(node: Node) -> Iterator[Match]:
    if node.layer and (target := host_target()) and (tile := best_winograd(node.layer.layer, target)):
        weights, filters = node.inputs[1], None
        if storage_of(node.graph).holds(weights):
            axis = node.params["dimension_numbers"].rhs_spec[0]
            filters = as_filters(np.asarray(weights.constant), axis)
        yield Match([node], {"node": node, "anchor": node, "tile": tile, "filters": filters})


@guard
def known_finite_weights(node: Node, filters: np.ndarray | None) -> str | None:
    if filters is None:
        return f"the weights of {mention(node)} are not closed over, so every call would transform them"
    if not 1 / SAFE_RANGE < abs(filters).max(initial=0) < SAFE_RANGE:
        return (
            f"the weights of {mention(node)} are not finite, or their transforms could leave float32's range"
        )
    return None


@guard
def inexact_anyway(node: Node, filters: np.ndarray) -> str | None:
    """Programs rely on such filters, as in counting a mask, to give exact zeros and no negative sums."""
    if np.any((filters.min(axis=1) >= 0) | (filters.max(axis=1) <= 0)) or sums_can_be_exact(filters):
        return f"{mention(node)} has filters of one sign or of few digits, whose exactness would be lost"
    if np.mean(filters == 0, axis=1).max() > _CHANCE_ZEROS:
        return f"{mention(node)} has masked filters, and the inputs that they skip would reach its results"
    return None


def _use_winograd(node: Node, tile: int) -> None:
    assert node.layer is not None
    node.layer = node.layer._replace(layer=replace(node.layer.layer, winograd=tile))


@pattern()
def _region_news(node: Node) -> Iterator[Match]:
    graph = node.graph
    if graph.has_layers and (sentences := _sentences(graph).get(node)):
        yield Match([node], {"sentence": "; ".join(sentences)})


@once_per_sweep
def _sentences(graph: Graph) -> dict[Node, list[str]]:
    regions = Regions(graph)
    # A reduction over a whole image becomes a layer only by joining a region.
    graph.remembered[Regions] = {
        unit.nodes[0]: unit.anchor
        for unit in regions.units
        if isinstance(unit, LayerUnit) and not unit.weights
    }
    sentences: dict[Node, list[str]] = {}
    for region in regions.regions:
        count, layout = sum(not isinstance(unit, View) for unit in region), regions.layout_of(region[0])
        span = (
            f"the {count} ops from here to {mention(region[-1].last)} keep" if count > 1 else "this op keeps"
        )
        sentences[region[0].last] = [f"{span} {'their results' if count > 1 else 'its result'} in {layout}"]
    for unit in regions.units:
        for reorder in regions.reorders([unit], regions.layout_of(unit)):
            news = f"reorder of {reorder.value} from {reorder.source} to {reorder.target}"
            sentences.setdefault(unit.last, []).append(news)
        if isinstance(unit, LayerUnit) and unit.scale:
            sentences.setdefault(unit.last, []).append(
                f"{mention(unit.nodes[0])} is applied as the layer loads"
            )
    return sentences


def _annotation(
    name: str,
    where: Pattern,
    guards: Sequence[Guard],
    action: Callable[..., Any],
    describe: Callable[..., str],
    stage: Stage,
) -> Rule:
    return Rule(name, where, tuple(guards), action, describe, stage, annotates=True)


RULES = (
    _annotation(
        "choose-layout",
        _anchors,
        [has_cpu_kernels, is_a_layer, beats_xla],
        _mark,
        _describe_mark,
        Stage.KERNELS,
    ),
    _annotation(
        "use-winograd",
        _winograd_candidates,
        [precision_allows, known_finite_weights, inexact_anyway],
        _use_winograd,
        lambda tile: f"{tile}x{tile} outputs share {(tile + 2) ** 2} products instead of {9 * tile**2}",
        Stage.FUSE,
    ),
    _annotation("choose-layout", _region_news, [], lambda: None, lambda sentence: sentence, Stage.LAYOUT),
)
