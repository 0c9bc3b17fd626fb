"""One resize per library, with that library's arguments, axis order and results."""

from jaxops.conventions.jax_image import jax_resize
from jaxops.conventions.onnx import onnx_resize
from jaxops.conventions.opencv import opencv_resize
from jaxops.conventions.openvino import interpolate
from jaxops.conventions.openvino_v1 import convert_interpolate_v1, interpolate_v1
from jaxops.conventions.pillow import pillow_resize
from jaxops.conventions.tensorflow import tf_resize, tf_v1_resize
from jaxops.conventions.torch import torch_interpolate

__all__ = [
    "convert_interpolate_v1",
    "interpolate",
    "interpolate_v1",
    "jax_resize",
    "onnx_resize",
    "opencv_resize",
    "pillow_resize",
    "tf_resize",
    "tf_v1_resize",
    "torch_interpolate",
]
