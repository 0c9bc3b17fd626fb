"""What rules need to know about a resize, whichever convention it came from."""

from fusion_rules.graph.graph import Node
from jaxops.conventions.openvino import Geometry
from jaxops.resizing.taps import Sampling


def samplings(resize: Node) -> list[Sampling]:
    return [each.sampling for each in resize.resampling.passes]


def geometries(resize: Node) -> list[Geometry]:
    return [option for each in samplings(resize) for option in each.options if isinstance(option, Geometry)]


def has_known_lengths(resize: Node) -> bool:
    """Whether the tap tables can be built now."""
    lengths = [length for each in samplings(resize) for length in (each.input_length, each.output_length)]
    return all(isinstance(length, int) and length > 0 for length in lengths)


def has_sums(resize: Node) -> bool:
    """Whether it interpolates, as opposed to picking inputs or leaving them all in place."""
    if resize.resampling.accumulator is None:
        return False
    return not has_known_lengths(resize) or not all(each.table().is_identity for each in samplings(resize))


def keeps_offsets(resize: Node) -> bool:
    """Whether each output's weights are known to sum to one, to within float32's rounding."""
    return resize.resampling.keeps_offsets(rtol=3e-7)
