"""The kinds of data that `resize` and `interpolate` take. Shapes and axis numbers are logical."""

from typing import Any

from jaxops import arguments
from jaxops.resizing.primitive import apply_resampling
from jaxops.resizing.resampling import Resampling


def as_resizable(name: str, value: Any) -> Any:
    """`value` as something with a `shape` and a `dtype` that `resample` accepts."""
    return arguments.as_array(name, value)


def resample(x: Any, resampling: Resampling) -> Any:
    """Runs `resampling` on `x`. The result is of the same kind."""
    return apply_resampling(x, resampling)
