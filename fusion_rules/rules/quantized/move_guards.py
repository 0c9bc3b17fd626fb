"""The conditions under which a dequantization may move past an op."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any

import jax
import numpy as np

from fusion_rules.analysis.constant_moves import CONSTANT_MOVES, CannotFollow, why_not_uniform
from fusion_rules.analysis.dequantization import Dequantization
from fusion_rules.analysis.recognition import Bounds
from fusion_rules.analysis.resize_facts import geometries, has_known_lengths, keeps_offsets
from fusion_rules.analysis.search import reachable
from fusion_rules.graph import views
from fusion_rules.graph.graph import Node, Value
from fusion_rules.graph.primitives import CARRIES_BYTES, GAINS_FROM_BYTES, POOLS, REDUCTIONS
from fusion_rules.graph.shapes import is_at_most, long_axes
from fusion_rules.rewriting.rules import guard

_MAX_CONSTANT = 2.0**63
_FEW_ELEMENTS = 2**15
_MAX_LOOKAHEAD = 64


def _varying_axes(constants: Sequence[np.ndarray]) -> list[int]:
    return sorted({axis for constant in constants for axis in long_axes(constant.shape)})


@guard
def constant_parameters(constants: list[Any]) -> str | None:
    """Scales, zero points and ranges are constant and finite."""
    if any(each is None for each in constants):
        return "a scale, zero point or range is traced, and not a constant"
    if not all(each.size and np.all(abs(each.astype(float)) < _MAX_CONSTANT) for each in constants):
        return "a scale or zero point is empty, NaN, or so large that values could overflow"
    return None


@guard
def per_channel(dequantizations: list[Dequantization]) -> str | None:
    """Constants vary along one axis at most. Those of `dequantize` may spread over more, as blocked data's
    do.
    """
    for each in dequantizations:
        axes = _varying_axes(each.constants)
        if len(axes) > 1 and each.nodes[-1].name != "jaxops.dequantize":
            return f"the constants vary along axes {axes}, and not only by channel"
    return None


@guard
def split_pays_off(dequantizations: list[Dequantization], node: Node) -> str | None:
    """Above 32,768 elements, a `fake_quantize` is split only on the way to a convolution, matmul, max or min,
    which repay the two conversions.
    """
    sizes = [each.nodes[-1].output.size for each in dequantizations if each.is_fake]
    if all(is_at_most(size, _FEW_ELEMENTS) for size in sizes):
        return None

    def readers(each: Node) -> list[Node]:
        results = each.outputs if each is node or each.name in CARRIES_BYTES else []
        return [user for value in results for user in islice(value.users, _MAX_LOOKAHEAD)]

    if any(each.name in GAINS_FROM_BYTES for each in reachable(node, readers, _MAX_LOOKAHEAD)):
        return None
    return "splitting the fake_quantize costs more than this op and those after it would gain from 8-bit data"


@guard
def per_tensor(constants: list[np.ndarray]) -> str | None:
    """There is one scale and one zero point."""
    axes = _varying_axes(constants)
    return f"the constants vary along axis {axes[0]}, so one pair of bounds cannot serve" if axes else None


@guard
def nearest_only(resize: Node) -> str | None:
    """The mode is nearest."""
    if resize.resampling.accumulator is not None:
        return "only nearest copies values; linear, cubic and the like would round their sums to integers"
    return None


@guard
def constant_sizes(resize: Node) -> str | None:
    """No length is symbolic or zero."""
    return None if has_known_lengths(resize) else "a size is symbolic or zero"


@guard
def no_pads(resize: Node) -> str | None:
    """There are no pads, and no output that reads nothing."""
    if any(each.pad_begin or each.pad_end for each in geometries(resize)) or not keeps_offsets(resize):
        return "the resize pads with zeros, and the integer 0 need not stand for 0"
    return None


@guard
def same_along_resized_axes(constants: list[np.ndarray], resize: Node) -> str | None:
    """The constants are the same along resized axes."""
    axes = [each.axis for each in resize.resampling.passes]
    return why_not_uniform(constants, axes, "resized")


@guard
def constants_can_follow(constants: list[np.ndarray], node: Node) -> str | None:
    """The constants are the same along reduced and indexed axes. If they vary, a reshape does not mix
    channels with the batch, and a transpose leaves both in place.
    """
    try:
        for constant in constants:
            CONSTANT_MOVES[node.name](node, 0, constant)
    except CannotFollow as error:
        return str(error)
    return None


@guard
def no_negative_scale(dequantization: Dequantization) -> str | None:
    """No scale is negative."""
    if np.any(dequantization.scale < 0):
        return "a scale is negative, which reverses the order of values"
    return None


@guard
def order_kept(dequantization: Dequantization, node: Node) -> str | None:
    """For a max or min, no scale is negative."""
    return no_negative_scale.check(dequantization) if node.name in REDUCTIONS else None


@guard
def no_fill(node: Node) -> str | None:
    """No index can give a fill value, and no window holds only padding. No integer stands for those."""
    params = node.params
    if node.name == "gather" and params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP:
        return 'an index out of bounds gives a fill value; pass mode="clip" if there is none'
    if node.name in POOLS:
        geometry = zip(params["padding"], params["window_dimensions"], params["window_dilation"], strict=True)
        is_empty = any(max(pads) >= (size if gap == 1 else 1) for pads, size, gap in geometry)
        if is_empty or max(params["base_dilation"], default=1) > 1 or 0 in node.inputs[0].shape:
            return "a window may hold only padding, which gives an infinity"
    return None


@guard
def same_within_windows(constants: list[np.ndarray], node: Node) -> str | None:
    """The constants are the same along pooled axes."""
    keys = ("window_dimensions", "window_strides", "padding", "base_dilation")
    windows = zip(*(node.params[key] for key in keys), strict=True)
    pooled = [axis for axis, window in enumerate(windows) if window != (1, 1, (0, 0), 1)]
    return why_not_uniform(constants, pooled, "pooled")


@guard
def no_counted_padding(dequantization: Dequantization, node: Node) -> str | None:
    """The zero point is 0 if there is padding, and each window's sum is exact in float32."""
    params = node.params
    is_padded = any(pad != 0 for pads in params["padding"] for pad in pads)
    has_holes = any(gap != 1 for gap in params["base_dilation"])
    if (is_padded or has_holes) and dequantization.has_zero_point:
        return "the windows include zero padding, and the integer 0 does not stand for 0"
    window = math.prod(params["window_dimensions"])
    if not is_at_most(window * 256**dequantization.integer_dtype.itemsize, 2**24):
        return "a window's sum of integers would not be exact in float32"
    return None


@guard
def no_zero_point(dequantization: Dequantization) -> str | None:
    """The zero point is 0."""
    if dequantization.has_zero_point:
        return "there is a zero point, so the integers change sign elsewhere"
    return None


@guard
def exact_in_float(dequantization: Dequantization) -> str | None:
    """The floats have 32 bits or more."""
    if dequantization.dtype.itemsize < 4:
        return f"unscaled values could overflow {dequantization.dtype}, or lose digits in it"
    return None


def quantized_bounds(dequantization: Dequantization, bounds: Bounds) -> tuple[np.ndarray, bool]:
    """Ascending bounds for the integers, and whether they dequantize to `bounds` to the bit."""
    scale, zero_point = (each.reshape(())[()] for each in dequantization.constants)
    wanted = np.array(bounds, dequantization.dtype)

    def give_bounds(limits: np.ndarray) -> np.ndarray:
        real = ((limits - zero_point) * scale).astype(wanted.dtype)
        return (real == wanted) & (np.signbit(real) == np.signbit(wanted))

    with np.errstate(all="ignore"):
        limits = (np.array(bounds) / float(scale) + float(zero_point)).astype(scale.dtype)
        limits = np.where(give_bounds(np.rint(limits)), np.rint(limits), limits)
        return np.sort(limits), bool(np.all(give_bounds(limits) | np.isinf(limits)))


@guard
def bounds_survive(dequantization: Dequantization, bounds: Bounds) -> str | None:
    """The bounds survive rounding beside this scale and zero point."""
    scale, zero_point = (each.reshape(()) for each in dequantization.constants)
    with np.errstate(all="ignore"):
        real = np.sort((quantized_bounds(dequantization, bounds)[0] - zero_point) * scale)
    if not np.allclose(real, bounds, rtol=1e-4, atol=0):
        return f"the bounds {tuple(bounds)} would be lost in rounding beside this scale and zero point"
    return None


def joined_inputs(concatenate: Node) -> list[Value]:
    """`jnp.pad` also joins empty pieces."""
    return [value for value in concatenate.inputs if value.shape[concatenate.params["dimension"]] != 0]


@guard
def all_dequantized(dequantizations: list[Dequantization], node: Node) -> str | None:
    """All inputs come from one integer dtype."""
    if len(dequantizations) < (count := len(joined_inputs(node))):
        return f"only {len(dequantizations)} of the {count} inputs are dequantized"
    dtypes = sorted({str(each.integer_dtype) for each in dequantizations})
    return f"the inputs come from different dtypes: {', '.join(dtypes)}" if len(dtypes) > 1 else None


def are_shared(constants: Sequence[np.ndarray], axis: int) -> bool:
    """Whether one constant serves every input of a concatenation."""
    return constants[0].shape[axis] == 1 and all(np.array_equal(each, constants[0]) for each in constants)


@guard
def joinable(dequantizations: list[Dequantization], node: Node) -> str | None:
    """The constants are shared, or vary only along the joined axis."""
    axis = node.params["dimension"]
    is_symbolic = jax.export.is_symbolic_dim(node.output.shape[axis])
    for constants in zip(*(each.constants for each in dequantizations), strict=True):
        others = [each for each in _varying_axes(constants) if each != axis]
        if not are_shared(constants, axis) and (others or is_symbolic):
            return f"the inputs' constants differ, and vary along axes {others} beside the joined axis {axis}"
    return None


def padded_axes(pad: Node) -> list[int]:
    """The axes that gain elements, as opposed to being cropped."""
    amounts = enumerate(pad.params["padding_config"])
    return [axis for axis, each in amounts if not all(is_at_most(amount, 0) for amount in each)]


@guard
def whole_fill(dequantization: Dequantization, node: Node) -> str | None:
    """The pad value is a constant integer in range."""
    fill, limits = views.uniform_value(node.inputs[1]), np.iinfo(dequantization.integer_dtype)
    fits = fill is not None and limits.min <= fill <= limits.max and fill == int(fill)
    if padded_axes(node) and not (fits and (fill < 0 or not np.signbit(fill))):
        return f"the pad value {'is traced' if fill is None else fill}, which {limits.dtype} cannot hold"
    return None


def needs_own_scale(dequantization: Dequantization, fill: Any) -> bool:
    """For the padding. Zero stays +0 under any scale that is not negative."""
    return fill != 0 or bool(np.signbit(dequantization.scale).any())


@guard
def one_padded_axis(dequantization: Dequantization, node: Node) -> str | None:
    """Unless the pad value and the zero point are both 0, one axis is padded and no other has varying
    constants.
    """
    axes, fill = padded_axes(node), views.uniform_value(node.inputs[1])
    changing = [dequantization.scale] if needs_own_scale(dequantization, fill) else []
    if dequantization.has_zero_point:
        changing.append(dequantization.zero_point)
    if not axes or not changing:
        return None
    if len({*axes, *_varying_axes(changing)}) > 1 or jax.export.is_symbolic_dim(node.output.shape[axes[0]]):
        return f"the padding of axes {axes} needs constants of its own, which would vary along several axes"
    return None
