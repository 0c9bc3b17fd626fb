"""One resize per library, with that library's arguments, axis order and results."""

from jaxops.conventions.jax_image import jax_resize
from jaxops.conventions.onnx import onnx_resize
from jaxops.conventions.openvino import interpolate
from jaxops.conventions.openvino_v1 import convert_interpolate_v1, interpolate_v1
from jaxops.conventions.pillow import pillow_resize

__all__ = [
    "convert_interpolate_v1",
    "interpolate",
    "interpolate_v1",
    "jax_resize",
    "onnx_resize",
    "pillow_resize",
]
