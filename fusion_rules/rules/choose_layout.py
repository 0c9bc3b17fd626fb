"""`choose-layout` gives convolutions, matmuls and pools our CPU kernels, and their regions a blocked layout.

One rule marks each layer before post-ops fuse into it, and one lays out the regions afterwards.
"""

import math
from collections.abc import Iterator

import jax

from fusion_rules.fusing.layers import LAYER_DTYPES, Reading, read_layer
from fusion_rules.fusing.planning import Regions, regions_of
from fusion_rules.fusing.units import Unit, View
from fusion_rules.graph.graph import Graph, Node, once_per_sweep
from fusion_rules.graph.primitives import INTEGER_LAYERS, POOLS, PRODUCTS
from fusion_rules.graph.sources import label_of, mention
from fusion_rules.graph.storage import storage_of
from fusion_rules.rewriting.patterns import Match, pattern
from fusion_rules.rewriting.rules import Stage, annotation, guard
from jaxops.runtime import platforms
from jaxops.runtime.sharding import UNKNOWN_SPLIT
from layouts import Layout
from layouts.backends import current_backend
from layouts.jax_compat import ShapedArray

_MIN_MULTIPLY_ADDS = 2**14
_FEW_FEATURES, _MANY_CHANNELS = 6, 12
_WIDE_INPUT, _MAX_HALO_ELEMENTS = 64, 2**17
_MAX_WINDOW_PIXELS = 4096  # beyond what the image itself justifies; kernels copy a window's whole span
_MIN_MATMUL_COLUMNS = 12
_DEEP_MATMUL, _TALL_MATMUL = 768, 256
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


@pattern(*PRODUCTS, *INTEGER_LAYERS, *POOLS, "integer_pool")
def _layers(node: Node) -> Iterator[Match]:
    if node.name != "integer_pool" or has_integer_layers(node.graph):
        yield Match([node], {"node": node, "reading": read_layer(node)})


@once_per_sweep
def has_integer_layers(graph: Graph) -> bool:
    return any(node.name in INTEGER_LAYERS for node in graph.nodes)


def _why_unsplit(node: Node) -> str | None:
    """Why kernels cannot share this layer between the program's devices, if they cannot."""
    spread = node.graph.root.placing.spread_of(node.eqn)
    if not spread or isinstance(reading := read_layer(node), str):
        return None
    spec = reading.layer.split(node.output.aval.sharding.spec, reading.result.axes, spread)
    return spec if isinstance(spec, str) else None


@guard
def has_cpu_kernels(node: Node) -> str | None:
    """The program runs on CPUs that have kernels, with nothing but the batch sharded."""
    if current_backend() == "xla":
        return 'the backend is set to "xla"'
    if (platform := node.graph.root.placing.platform) != "cpu":
        return f"XLA's own {label_of(node)} is the fast one on the {platform} platform"
    # Under jit, the shardings of the arguments show only when JAX lowers. So the layer decides then.
    if (reason := _why_unsplit(node)) not in (None, UNKNOWN_SPLIT):
        return reason
    return platforms.why_unavailable("cpu")


@guard
def is_a_layer(node: Node, reading: Reading | str) -> str | None:
    """[Kernels cover](networks.md#what-gets-a-kernel) its geometry and dtype."""
    if reason := why_no_layer(node, reading):
        return reason
    dtypes = {value.dtype for value in node.inputs}
    if node.name in INTEGER_LAYERS or (node.name == "integer_pool" and node.output.dtype.itemsize == 1):
        return None
    if len(dtypes) > 1 or not (dtypes | {node.output.dtype}).issubset(LAYER_DTYPES):
        listed = " and ".join(sorted(map(str, dtypes | {node.output.dtype})))
        return f"{mention(node)} is on {listed}, and layer kernels take one of float32, float16 and bfloat16"
    return None


def why_no_layer(node: Node, reading: Reading | str) -> str | None:
    """The reasons that hold for every dtype."""
    if isinstance(reading, str):
        return f"{mention(node)} stays with XLA, as {reading}"
    precision = node.params.get("precision")
    if isinstance(precision, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        return f"{mention(node)} asks for the algorithm {precision}"
    if any(any(value.aval.sharding.spec.partitions) for value in node.inputs[1:]):
        return f"{mention(node)} has sharded weights"
    if not _shards_only_batches(node.graph):
        return f"{mention(node)} is in a program that shards an array by another axis than its first"
    if not all(value.size for value in (*node.inputs, node.output)):
        return f"{mention(node)} has an empty array"
    if _window_pixels(reading) > _MAX_WINDOW_PIXELS + 4 * math.prod(reading.layer.shape[2:]):
        return f"the window of {mention(node)} lies mostly in the padding"
    return None


def _window_pixels(reading: Reading) -> int:
    return math.prod(each.reach(1) for each in reading.layer.slides)


@once_per_sweep
def _shards_only_batches(graph: Graph) -> bool:
    """Any array may end up in a region, whose layout must not cut across shards."""
    values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
    arrays = (value.aval for value in values if isinstance(value.aval, ShapedArray))
    return not any(any(aval.sharding.spec.partitions[1:]) for aval in arrays)


@guard
def repays_a_kernel(node: Node, reading: Reading) -> str | None:
    """It has 16,384 multiply-adds or more, or follows a layer that has a kernel."""
    if reading.layer.multiply_adds >= _MIN_MULTIPLY_ADDS or node.graph.has_layers or node.graph.root.layout:
        return None
    return f"{mention(node)} is too small to repay generating a kernel"


@guard
def fills_vectors(node: Node, reading: Reading) -> str | None:
    """It has enough output channels to fill vectors, which XLA could fill with input channels instead."""
    layer = reading.layer
    is_like_matmul = layer.shape[1] > _MANY_CHANNELS or layer.is_pointwise
    is_narrowing = layer.groups == 1 and layer.features < _FEW_FEATURES and is_like_matmul
    if is_narrowing or layer.features == layer.shape[1] == 1:
        return f"{mention(node)} has too few output channels to fill a vector"
    return None


@guard
def beats_xla(node: Node, reading: Reading) -> str | None:
    """It is [of a size and shape](networks.md#what-gets-a-kernel) at which the kernel is faster."""
    layer = reading.layer
    if node.graph.root.layout or node.name in INTEGER_LAYERS:
        return None
    if reason := repays_a_kernel.check(node, reading) or fills_vectors.check(node, reading):
        return reason
    is_dilated = layer.groups == 1 and any(each.dilation > 1 for each in layer.slides)
    if (
        is_dilated
        and layer.shape[1] >= _WIDE_INPUT
        and _window_pixels(reading) * layer.shape[1] > _MAX_HALO_ELEMENTS
    ):
        return f"the window of {mention(node)} is spread too wide to stay in cache"
    if node.name == "dot_general":
        if not storage_of(node.graph).holds(node.inputs[1]):
            return f"the matrix of {mention(node)} is not closed over, and XLA packs it as fast as we would"
        if layer.features < _MIN_MATMUL_COLUMNS:
            return f"{mention(node)} is too narrow to fill a tile of registers"
        if layer.terms > _DEEP_MATMUL and node.output.size > _TALL_MATMUL * layer.features:
            return f"{mention(node)} is so deep and tall that XLA's own is as fast"
    return None


def _describe_layer(node: Node) -> str:
    if reason := _why_unsplit(node):
        return f"{label_of(node)} becomes a layer, which runs as plain JAX since {reason}"
    return f"{label_of(node)} runs as a generated kernel"


@annotation(
    "choose-layout",
    _layers,
    requires=[has_cpu_kernels, is_a_layer, beats_xla],
    describe=_describe_layer,
    stage=Stage.KERNELS,
    follows="OpenVINO's blocked layouts",
)
def mark_layer(node: Node, reading: Reading) -> None:
    """A convolution, matmul or pool gets a kernel."""
    node.layer, node.graph.has_layers = reading, True


@pattern()
def _regions(node: Node) -> Iterator[Match]:
    regions = regions_of(node.graph)
    if region := regions.starting_at.get(node):
        yield Match([node], {"regions": regions, "region": region, "layout": regions.best_layout(region)})


def _describe_region(regions: Regions, region: list[Unit], layout: Layout) -> str:
    span = "this op keeps its result"
    if (count := sum(not isinstance(unit, View) for unit in region)) > 1:
        span = f"the {count} ops from here to {mention(region[-1].last)} keep their results"
    reorders = (
        f"reorder of {each.value} from {each.source} to {each.target}"
        for each in regions.reorders(region, layout)
    )
    return "; ".join([f"{span} in {layout}", *reorders])


@annotation("choose-layout", _regions, describe=_describe_region, stage=Stage.LAYOUT)
def lay_out(region: list[Unit], layout: Layout) -> None:
    """Layers and the ops that connect them keep their results in the layout that moves the least memory."""
    region[0].last.layout = layout


RULES = (mark_layer, lay_out)
