"""Fast, exact ops for JAX."""

from jaxops import shadowing  # noqa: F401 (before anything imports layouts)

# isort: split
from jaxops import conventions
from jaxops.conventions import convert_interpolate_v1, interpolate, interpolate_v1
from jaxops.core.backends import backend
from jaxops.elementwise.activations import activation, is_relu, is_relu6
from jaxops.elementwise.arithmetic import (
    add,
    divide,
    maximum,
    minimum,
    multiply,
    power,
    prelu,
    squared_difference,
    subtract,
)
from jaxops.elementwise.operands import result_type
from jaxops.elementwise.predicates import (
    equal,
    greater,
    greater_equal,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    not_equal,
)
from jaxops.elementwise.quantizing import dequantize, fake_quantize, quantize
from jaxops.quantization.params import QParams
from jaxops.quantization.tensor import QTensor
from jaxops.reordering import op as _reorder  # noqa: F401 (it gives reorders their kernel)
from jaxops.resizing.resize import resize

__all__ = [
    "QParams",
    "QTensor",
    "activation",
    "add",
    "backend",
    "conventions",
    "convert_interpolate_v1",
    "dequantize",
    "divide",
    "equal",
    "fake_quantize",
    "greater",
    "greater_equal",
    "interpolate",
    "interpolate_v1",
    "is_relu",
    "is_relu6",
    "less",
    "less_equal",
    "logical_and",
    "logical_not",
    "logical_or",
    "maximum",
    "minimum",
    "multiply",
    "not_equal",
    "power",
    "prelu",
    "quantize",
    "resize",
    "result_type",
    "squared_difference",
    "subtract",
]
