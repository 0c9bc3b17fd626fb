"""Folds zero padding into the convolution after it."""

import jax

from fusion_rules.graph import views
from fusion_rules.graph.graph import Node, Value
from fusion_rules.graph.shapes import is_at_most
from fusion_rules.graph.sources import mention
from fusion_rules.rewriting.patterns import op
from fusion_rules.rewriting.rules import guard, rule


@guard
def zero_fill(fill: Value) -> str | None:
    """The padding is a constant zero."""
    if views.uniform_value(fill) != 0:
        return "the padding is not a constant zero"
    return None


@guard
def spatial_edges_only(pad: Node, conv: Node) -> str | None:
    """It is added at the edges of spatial axes, and no amount is negative or symbolic."""
    spatial = conv.params["dimension_numbers"].lhs_spec[2:]
    for axis, (low, high, interior) in enumerate(pad.params["padding_config"]):
        if axis not in spatial and (low, high, interior) != (0, 0, 0):
            return f"axis {axis} is padded, and it is not a spatial axis"
        if interior != 0:
            return f"axis {axis} is padded between its elements"
    amounts = [amount for pair in (*pad.params["padding_config"], *conv.params["padding"]) for amount in pair]
    if not all(is_at_most(0, amount) for amount in amounts) or 0 in pad.inputs[0].shape:
        return "a padding is negative or symbolic, or the data is empty"
    return None


@rule(
    "fold-pad",
    op("conv_general_dilated", op("pad", "x", "fill", node="pad"), "weights", node="conv"),
    requires=[zero_fill, spatial_edges_only],
    describe=lambda pad: f"{mention(pad)} became the convolution's own padding",
    keeps_derivatives=True,
    follows="Arm Compute Library",
)
def fold_pad(x: jax.Array, weights: jax.Array, pad: Node, conv: Node) -> jax.Array:
    """A pad before a convolution becomes the convolution's own padding."""
    added = [pad.params["padding_config"][axis] for axis in conv.params["dimension_numbers"].lhs_spec[2:]]
    axes = zip(conv.params["padding"], added, conv.params["lhs_dilation"], strict=True)
    padding = tuple((own[0] + int(more[0]) * gap, own[1] + int(more[1]) * gap) for own, more, gap in axes)
    return conv.rebind(x, weights, padding=padding)


RULES = (fold_pad,)
