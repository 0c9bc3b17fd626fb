"""Folds scales and shifts into the convolution or matmul before them.

Inference batch norm is a chain of per-channel shifts and scales, and any such chain is `y * g + b`.
Since `conv(x, w) * g == conv(x, w * g)`, only a bias is left.
That rounds each weight once more, so `optimize` folds only where no result can tell, and never for a kernel.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fusion_rules.analysis.exactness import as_filters, sums_can_be_exact
from fusion_rules.analysis.recognition import Affine, as_affine
from fusion_rules.analysis.search import reachable
from fusion_rules.graph import views
from fusion_rules.graph.graph import Node, Value
from fusion_rules.graph.primitives import PRODUCTS
from fusion_rules.graph.shapes import is_at_most, long_axes, placed
from fusion_rules.graph.sources import label_of, mention
from fusion_rules.graph.storage import storage_of
from fusion_rules.rewriting.patterns import Match, pattern
from fusion_rules.rewriting.rules import Stage, guard, rule
from jaxops.core.casting import is_float

_MAX_CHAIN = 24
_MAX_BRANCHES = 4
_MAX_SEARCH = 128
# Weights that arrive at run time are scaled on every call. That is negligible if they are this few,
_FEW_WEIGHTS = 2**14
# or if each takes part in this many outputs.
_MANY_USES = 4096
_MAX_GAIN = 2**20


class Link(NamedTuple):
    """A scale or shift. `axes` maps those along which its operand varies to the anchor's."""

    node: Node
    affine: Affine
    axes: dict[int, int]


def _weight_axes(anchor: Node) -> tuple[int, dict[int, int]]:
    """Which operand is the weights, and their axis for each axis of the result that they determine."""
    numbers = anchor.params["dimension_numbers"]
    if anchor.name == "conv_general_dilated":
        return 1, {numbers.out_spec[1]: numbers.rhs_spec[0]}
    left, right = anchor.inputs
    side = 0 if right.is_activation and not left.is_activation else 1
    (summed, batch), weights = (axes[side] for axes in numbers), anchor.inputs[side]
    free = [axis for axis in range(weights.ndim) if axis not in (*summed, *batch)]
    start = anchor.output.ndim - len(free) if side else len(batch)
    return side, dict(enumerate(batch)) | dict(enumerate(free, start))


@pattern(*PRODUCTS)
def scaled_anchor(anchor: Node) -> Iterator[Match]:
    if anchor.layer:
        return
    for branch in range(_MAX_BRANCHES):
        match, has_fork = _follow(anchor, branch)
        if match:
            yield match
        if match or not has_fork:
            return


def _follow(anchor: Node, branch: int) -> tuple[Match | None, bool]:
    """The chain that takes this branch where the anchor's result first forks, and whether it does fork.

    Up to the first scale the chain takes any turn, so that guards can say what is wrong with it.
    """
    side, weight_axes = _weight_axes(anchor)
    nodes, links, activations = [anchor], [], []
    value, origins = anchor.output, {axis: axis for axis in long_axes(anchor.output.shape)}
    is_scaled, has_fork, length = False, False, 0
    while len(nodes) < _MAX_CHAIN and value.users and (value.only_user or not is_scaled):
        node = value.only_user
        if node is None:
            choices = [user for user in islice(value.users, _MAX_CHAIN) if as_affine(user, value)]
            if branch >= len(choices):
                break
            node, has_fork, branch = choices[branch], True, 0
        if affine := as_affine(node, value):
            link = Link(node, affine, {axis: origins[axis] for axis in affine.operand.axes})
            is_per_channel = weight_axes.keys() >= set(link.axes.values())
            is_full = affine.operand.source.size == value.size and affine.operand.source.is_activation
            if is_full or (not is_per_channel and (is_scaled or not affine.scales)):
                break
            links.append(link)
            is_scaled, length = is_scaled or affine.scales, len(nodes) + 1
        elif (moved := views.moved_axes(node)) is not None and node.output.size == value.size:
            origins = {moved[axis]: origin for axis, origin in origins.items()}
        elif _is_activation(node, value) and not is_scaled:
            activations.append(node)
        else:
            break
        nodes.append(node)
        value = node.output
    if is_scaled and (not activations or any(link.affine.scales and link.axes for link in links)):
        captures = {"anchor": anchor, "operands": anchor.inputs, "side": side, "weight_axes": weight_axes}
        captures |= {"links": links, "activations": activations, "chain": nodes[1:length]}
        return Match(nodes[:length], captures | {"weights": anchor.inputs[side]}), has_fork
    return None, has_fork


def _is_activation(node: Node, value: Value) -> bool:
    if not node.post_ops or (node.output.shape, node.output.dtype) != (value.shape, value.dtype):
        return False
    return all(each is value or not each.ndim for each in node.inputs)


@guard
def inference_statistics(anchor: Node, links: list[Link]) -> str | None:
    """No scale or shift comes from the statistics of the batch itself."""

    def operands(value: Value) -> list[Value]:
        node = value.producer
        return node.inputs if node and value.is_activation and node.position > anchor.position else []

    for link in links:
        if anchor.output in reachable(link.affine.operand.source, operands, _MAX_SEARCH):
            return f"{mention(link.node)} uses statistics of the batch itself, as in training mode"
    return None


@guard
def no_activation_between(anchor: Node, activations: list[Node]) -> str | None:
    """No activation lies before the first scale."""
    if activations:
        return f"{mention(activations[0])} lies between the {label_of(anchor)} and the scale"
    return None


@guard
def per_channel(links: list[Link], weight_axes: dict[int, int]) -> str | None:
    """Scales and shifts vary only by output channel."""
    for link in links:
        if others := sorted(set(link.axes.values()) - weight_axes.keys()):
            return f"the operand of {mention(link.node)} varies along axes {others}, which are not channels"
    return None


@guard
def float_weights(anchor: Node, weights: Value) -> str | None:
    """The weights have the result's dtype, a float of 16 bits or more."""
    if weights.dtype != anchor.output.dtype or not is_float(weights.dtype) or weights.dtype.itemsize == 1:
        return f"the weights are {weights.dtype}, which would round a {anchor.output.dtype} scale"
    return None


@guard
def in_range(weights: Value, links: list[Link]) -> str | None:
    """Scaled weights neither overflow nor vanish where the scaled results did not."""
    scales = [link.affine.constant for link in links if link.affine.scales]
    if weights.dtype == np.float16 and (not weights.is_constant or any(each is None for each in scales)):
        return (
            "float16 weights or scales that arrive at run time could leave the type's range when multiplied"
        )
    for link in links:
        divisor = link.affine.operand.source
        is_deviation = divisor.producer is not None and divisor.producer.name == "sqrt"
        if link.affine.kind == "div" and not divisor.is_constant and not is_deviation:
            return f"the divisor of {mention(link.node)} could be zero, and infinite weights would sum to NaN"
    least = most = 1.0
    for scale in scales:
        if scale is not None and scale.size:
            factors = np.abs(scale.astype(np.float64))
            least, most = least * np.min(factors, where=factors > 0, initial=1), most * factors.max()
    if not np.isfinite(most):
        return "a scale is infinite or NaN"
    limits, contents = jnp.finfo(weights.dtype), weights.constant if weights.dtype == np.float16 else None
    largest = 1.0 if contents is None else float(np.abs(contents).max(initial=0))
    if max(most, most * largest) > float(limits.max) or min(least, least * largest) < 16 * float(limits.tiny):
        return f"the scaled weights would leave the range of {weights.dtype}"
    return None


@guard
def pays_off(anchor: Node, weights: Value, links: list[Link], weight_axes: dict[int, int]) -> str | None:
    """Weights or scales that arrive at run time are few, or each weight is used many times."""
    scales = [link.affine.operand.source for link in links if link.affine.scales]
    if all(each.is_constant for each in (weights, *scales)):
        return None
    uses = math.prod([length for axis, length in enumerate(anchor.output.shape) if axis not in weight_axes])
    if is_at_most(weights.size, _FEW_WEIGHTS) or is_at_most(_MANY_USES, uses):
        return None
    return (
        f"the {weights.size} weights or their scales arrive at run time, so folding them on every call "
        "would cost more than it saves; close over them to fold once"
    )


def _gain_and_bias(links: list[Link], operands: list[Any], dtype: np.dtype, rank: int) -> tuple[Any, Any]:
    """The chain as `y * gain + bias`, in NumPy or in JAX. The bias is None if nothing is added."""
    gain, bias = np.ones((), dtype), None
    for (_, affine, axes), each in zip(links, operands, strict=True):
        operand = placed(each.astype(dtype), axes, rank)
        if affine.scales:
            gain = affine(gain, operand)
        if bias is not None or not affine.scales:
            bias = affine(np.zeros((), dtype) if bias is None else bias, operand)
    return gain, bias


@guard
def precision_allows(anchor: Node) -> str | None:
    """The op asks neither for the highest precision nor for an algorithm."""
    precision = anchor.params["precision"]
    if precision is None or (isinstance(precision, tuple) and jax.lax.Precision.HIGHEST not in precision):
        return None
    return f"{mention(anchor)} asks for the highest precision or an algorithm, and this would add roundings"


@guard
def known_weights(weights: Value, links: list[Link], anchor: Node) -> str | None:
    """The weights, scales and shifts are closed over."""
    operands = (link.affine.operand.source for link in links)
    if storage_of(anchor.graph).holds(weights) and all(each.is_constant for each in operands):
        return None
    return "the weights or a scale arrive at run time, so nothing shows that their product is safe"


@guard
def inexact_anyway(weights: Value, weight_axes: dict[int, int]) -> str | None:
    """The weights are float32 or float64, and have too many digits for their sums to be exact."""
    if weights.dtype.itemsize < 4:
        return f"scaled weights would lose digits in {weights.dtype}, which the sums did not"
    output_axes = list(weight_axes.values())
    if not weights.size or sums_can_be_exact(as_filters(np.asarray(weights.constant), output_axes)):
        return "the weights have so few digits that their sums may be exact, and scaled ones would not be"
    return None


@guard
def unshared_weights(anchor: Node, weights: Value) -> str | None:
    """No other op reads the weights."""
    if storage_of(anchor.graph).is_shared(weights):
        return "other ops read the same weights, so scaling them would make a copy"
    return None


@guard
def modest_constants(
    anchor: Node, weights: Value, links: list[Link], weight_axes: dict[int, int]
) -> str | None:
    """The folded constants are far from the ends of their range, and change no zero's sign."""
    operands, limits = [link.affine.operand.constant for link in links], np.finfo(weights.dtype)
    magnitudes = abs(np.asarray(weights.constant))
    with np.errstate(all="ignore"):
        gain, bias = _gain_and_bias(links, operands, weights.dtype, anchor.output.ndim)
        scaled = magnitudes * abs(placed(gain, weight_axes, weights.ndim))
    offsets = abs(bias) if bias is not None else np.zeros(())
    vanishes = (scaled < limits.tiny) & (magnitudes >= limits.tiny)
    if vanishes.any() or not all(np.all(each < _MAX_GAIN) for each in (abs(gain), offsets, scaled)):
        return f"the scaled weights, their sums or the bias could leave the range of {weights.dtype}"
    # A bias hides what becomes of sums that are zero or tiny.
    if not np.all((gain > 1 / _MAX_GAIN) | (offsets > 1 / _MAX_GAIN)):
        return "a negative or tiny scale with no bias would change a zero's sign, or let small sums vanish"
    return None


# `to_int8` folds under these guards alone. Stored calibrations describe the weights that result.
CAN_FOLD = (inference_statistics, no_activation_between, per_channel, float_weights, in_range, pays_off)


@rule(
    "fold-batch-norm",
    scaled_anchor,
    requires=[*CAN_FOLD, precision_allows, known_weights, inexact_anyway, unshared_weights, modest_constants],
    describe=lambda anchor, links: (
        f"{', '.join(label_of(link.node) for link in links)} folded into the weights of {mention(anchor)}"
    ),
    stage=Stage.FOLD,
    keeps_derivatives=True,
    follows="Arm Compute Library, which however drops an activation in between",
)
def fold_batch_norm(
    anchor: Node,
    operands: list[Any],
    side: int,
    weight_axes: dict[int, int],
    links: list[Link],
    chain: list[Node],
) -> jax.Array:
    """Scales after a convolution or matmul that has no kernel go into its weights, and one bias is left."""
    weights, rank = operands[side], anchor.output.ndim
    wide = jnp.promote_types(weights.dtype, np.float32)
    gain, bias = _gain_and_bias(links, [link.affine.operand.array() for link in links], wide, rank)
    scaled = weights.astype(wide) * placed(gain, weight_axes, weights.ndim)
    operands[side] = scaled.astype(weights.dtype)
    result = anchor.rebind(*operands)
    if bias is not None:
        result = result + bias.astype(result.dtype)
    linked = {link.node for link in links}
    for node in chain:
        result = result if node in linked else node.rebind(result)
    return result


RULES = (fold_batch_norm,)
