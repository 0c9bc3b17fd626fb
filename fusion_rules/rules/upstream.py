"""The refusals that only follow the policy of another system. Results would be the same without them."""

from fusion_rules.analysis import recognition
from fusion_rules.analysis.resize_facts import geometries, samplings
from fusion_rules.fusing.steps import FusionStep
from fusion_rules.graph.graph import Node
from fusion_rules.graph.sources import mention
from fusion_rules.rewriting.rules import guard
from jaxops.conventions.tensorflow import tf_nearest
from jaxops.elementwise.op import Traced
from jaxops.resizing import sampling

FSV32_NETWORK = "fs_b_yx_fsv32_network"

_NOT_ELTWISE = ("jaxops.activation", "jaxops.quantize", "jaxops.dequantize", "jaxops.fake_quantize")


@guard
def float16_eltwise(step: FusionStep) -> str | None:
    """By clDNN's policy, nothing fuses into a float16 eltwise with a batch above 1 if it is in
    `fs_b_yx_fsv32` or `network_flags` has "fs_b_yx_fsv32_network", except an activation of one input, on
    clDNN's legacy path.
    """
    anchor, result = step.anchor, step.anchor.output
    if result.dtype != "float16" or not _is_eltwise(anchor):
        return None
    if step.kind == "activation" and not step.operands:
        return None
    op = recognition.jaxops_op(anchor)
    batch = ((op and op.shape) or result.shape)[0]
    if op and op.layout == "fs_b_yx_fsv32":
        cause = "in fs_b_yx_fsv32"
    elif FSV32_NETWORK in anchor.graph.network_flags:
        cause = "in a network that uses fs_b_yx_fsv32"
    else:
        return None
    return None if batch == 1 else f"{mention(anchor)} is a float16 eltwise with batch {batch} {cause}"


def _is_eltwise(node: Node) -> bool:
    arrays = [value for value in recognition.data_inputs(node) if value.ndim]
    return bool(node.post_ops) and node.name not in _NOT_ELTWISE and len(arrays) > 1


@guard
def same_quantization(step: FusionStep) -> str | None:
    """After a quantized op, an activation's result has the same constant scale and zero point. This is the
    policy of Arm Compute Library, which however compares the producer with itself.
    """
    for node in step.nodes:
        op = recognition.jaxops_op(node)
        if op is None or node.name != "jaxops.activation" or op.input_params[0] is None:
            continue
        before, after = op.input_params[0], op.output_params
        if Traced.PARAMS in (before, after):
            return "the quantization parameters are traced, so they cannot be compared"
        if before != after:
            return f"{mention(step.producer)} gives {before}, but the activation gives {after}"
    return None


@guard
def no_align_corners(resize: Node) -> str | None:
    """The resize does not align corners, which is OpenVINO's policy."""
    is_aligned = any(each.transform == "align_corners" for each in geometries(resize))
    for each in samplings(resize):
        has_flag = each.build in (sampling.nearest, tf_nearest) and each.options[0]
        if is_aligned or has_flag or "align_corners" in each.options:
            return "OpenVINO does not move a dequantization past align_corners"
    return None


@guard
def spatial_axes_in_v1(resize: Node) -> str | None:
    """`interpolate_v1` leaves axes 0 and 1 alone, which is OpenVINO's policy."""
    axes = sorted({axis for each in geometries(resize) if each.version == 1 for axis in each.axes})
    if axes and axes[0] < 2:
        return f"for Interpolate-1 the axes must exclude 0 and 1, and they are {axes}"
    return None
