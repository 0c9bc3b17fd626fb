"""What rules need to know about a resize, whichever convention it came from."""

from fusion_rules.graph.graph import Node
from jaxops.conventions.openvino import Geometry
from jaxops.conventions.tensorflow import tf_nearest
from jaxops.resizing import sampling
from jaxops.resizing.taps import Sampling


def _samplings(resize: Node) -> list[Sampling]:
    return [each.sampling for each in resize.params["resampling"].passes]


def _geometries(resize: Node) -> list[Geometry]:
    return [option for each in _samplings(resize) for option in each.options if isinstance(option, Geometry)]


def interpolate_v1_axes(resize: Node) -> list[int]:
    """Empty for any other resize."""
    return sorted({axis for each in _geometries(resize) if each.version == 1 for axis in each.axes})


def has_known_lengths(resize: Node) -> bool:
    """Whether the tap tables can be built now."""
    lengths = [length for each in _samplings(resize) for length in (each.input_length, each.output_length)]
    return all(isinstance(length, int) and length > 0 for length in lengths)


def has_sums(resize: Node) -> bool:
    """Whether it interpolates, as opposed to picking inputs or leaving them all in place."""
    if resize.params["resampling"].accumulator is None:
        return False
    return not has_known_lengths(resize) or not all(each.table().is_identity for each in _samplings(resize))


def keeps_offsets(resize: Node) -> bool:
    """Whether each output's weights are known to sum to one, to within float32's rounding."""
    return resize.params["resampling"].keeps_offsets(rtol=3e-7)


def has_pads(resize: Node) -> bool:
    """Other conventions show their padding only in the tables, as outputs that read nothing."""
    return any(each.pad_begin or each.pad_end for each in _geometries(resize)) or not keeps_offsets(resize)


def aligns_corners(resize: Node) -> bool:
    """For a nearest resize."""
    return any(each.transform == "align_corners" for each in _geometries(resize)) or any(
        "align_corners" in each.options or (each.build in (sampling.nearest, tf_nearest) and each.options[0])
        for each in _samplings(resize)
    )
