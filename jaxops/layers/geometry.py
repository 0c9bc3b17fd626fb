"""What a kernel needs to know of a layer: its shapes, windows and layouts, and how its weights are packed."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from layouts import Layout
from layouts.definition import to_physical

Shape = tuple[int, ...]  # logical: batch, channels, and then the spatial axes
LANES = 16  # output channels in a block of packed weights
WORD = 4  # 8-bit numbers that one lane multiplies at once


class Slide(NamedTuple):
    """How the window moves along one spatial axis."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding, which may be negative
    after: int = 0

    @property
    def is_pointwise(self) -> bool:
        return self == Slide()

    def reach(self, outputs: int) -> int:
        """How many inputs, padding included, this many neighbouring outputs read."""
        return (outputs - 1) * self.stride + (self.size - 1) * self.dilation + 1

    def outputs(self, inputs: int) -> int:
        return max((self.before + inputs + self.after - self.reach(1)) // self.stride + 1, 0)


class Geometry:
    """The data is in the `source` layout, and the result in `target`. Each kind of layer sets what it has."""

    shape: Shape
    dtype: np.dtype  # of the data, after any loads
    source: Layout
    target: Layout
    features: int
    slides: tuple[Slide, ...]
    groups: int = 1
    weights: Any = None  # a `WeightFormat`, unless the layer is a pool
    zero_point: int = 0  # of 8-bit data
    reduction: str = "sum"  # or "max" or "min"

    @property
    def weight_arrays(self) -> tuple[str, ...]:
        return self.weights.arrays if self.weights else ()

    @property
    def output_shape(self) -> Shape:
        return self.shape[0], self.features, *map(Slide.outputs, self.slides, self.shape[2:])

    @property
    def window(self) -> tuple[int, ...]:
        return tuple(each.size for each in self.slides)

    @property
    def taps(self) -> int:
        return math.prod(self.window)

    @property
    def is_pointwise(self) -> bool:
        return all(each.is_pointwise for each in self.slides)

    @property
    def is_lanewise(self) -> bool:
        """Whether each output channel reads only the input channel of the same number."""
        return not self.weights or self.groups == self.features == self.shape[1]

    @property
    def terms(self) -> int:
        """How many inputs each output is made from."""
        return self.taps * (1 if self.is_lanewise else self.shape[1] // self.groups)

    @property
    def multiply_adds(self) -> int:
        return math.prod(self.output_shape) * self.terms

    @property
    def is_integer(self) -> bool:
        return self.dtype.kind in "iu"

    @property
    def depth(self) -> int:
        """How many floats or words hold the channels of one input pixel."""
        return -(-self.shape[1] // WORD) if self.is_integer else self.shape[1]

    @property
    def taps_per_step(self) -> int:
        """A word of a depthwise layer holds neighbours in a row."""
        is_packed = self.is_integer and self.weights and self.slides[-1].dilation == 1
        return WORD if is_packed and self.is_lanewise else 1

    @property
    def steps(self) -> int:
        """How many instructions add up each output's terms."""
        if self.is_lanewise:
            return math.prod(self.window[:-1]) * -(-self.window[-1] // self.taps_per_step)
        return self.taps * self.depth // self.groups

    @property
    def padding_value(self) -> float:
        if self.is_integer:
            limits = np.iinfo(self.dtype)
            return {"max": limits.min, "min": limits.max}.get(self.reduction, self.zero_point)
        return {"max": -math.inf, "min": math.inf}.get(self.reduction, 0.0)


@dataclass(frozen=True)
class WeightFormat(ABC):
    """Unpacked, weights are (outputs, inputs, *window) or (*window, inputs, outputs)."""

    outputs_last: bool = False
    arrays: ClassVar[tuple[str, ...]]  # what each of the packed arrays is

    @abstractmethod
    def pack(self, layer: Geometry, weights: Any) -> list[Any]:
        """NumPy input gives NumPy results."""

    @abstractmethod
    def unpack(self, layer: Geometry, packed: Any) -> Any:
        """From the first of the arrays, and always with the outputs first."""


def as_operand(x: Any, layout: Layout) -> Any:
    """From logical order, for broadcasting against data in `layout`."""
    return to_physical(x, layout, [axis for axis in layout.blocks if x.shape[axis] == 1])


def operand_shape(shape: Shape, layout: Layout) -> tuple[int, ...]:
    physical = zip(layout.physical_axes, layout.physical_shape(shape), strict=True)
    return tuple(1 if shape[each.axis] == 1 else length for each, length in physical)
