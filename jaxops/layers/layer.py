"""`Layer`: the hashable description of one convolution or pool. A matmul is a 1x1 convolution."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxops.core.post_ops import PostOps
from layouts import Layout

Shape = tuple[int, int, int, int]  # logical: batch, channels, height, width
LANES = 16  # output channels in a block of packed weights
WORD = 4  # 8-bit numbers that one lane multiplies at once


class Slide(NamedTuple):
    """How the window moves along one spatial axis."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding, which may be negative
    after: int = 0

    def reach(self, outputs: int) -> int:
        """How many inputs, padding included, this many neighbouring outputs read."""
        return (outputs - 1) * self.stride + (self.size - 1) * self.dilation + 1

    def outputs(self, inputs: int) -> int:
        return max((self.before + inputs + self.after - self.reach(1)) // self.stride + 1, 0)


@dataclass(frozen=True)
class Layer:
    """Its equation takes the data, the packed weights, the input's scale and the post-ops' operands.

    The scale has shape (batch, channels). The result and the operands are in the `target` layout.
    Spare lanes may hold anything. A convolution of 8-bit data has int8 weights and exact int32 sums.
    If it is scaled, its data arrives as float32, and is quantized to `input_dtype` after the scaling.
    """

    kind: Literal["convolution", "max", "min", "sum"]
    shape: Shape
    features: int
    slides: tuple[Slide, Slide]
    input_dtype: np.dtype
    post_ops: PostOps  # their first input has the dtype that the sums are rounded to
    source: Layout
    target: Layout
    operand_shapes: tuple[Shape, ...] = ()
    groups: int = 1
    weights_order: Literal["OIHW", "HWIO"] = "OIHW"  # packing keeps the order of the axes that are summed
    winograd: int = 0  # the side of an output tile, or 0 for plain sums
    is_scaled: bool = False  # whether the input is first multiplied by a factor per image and channel
    zero_point: int = 0  # which a convolution subtracts from 8-bit data
    precision: Any = None  # as lax takes it, for the definition; kernels always multiply in float32

    def __repr__(self) -> str:
        window = "x".join(str(each.size) for each in self.slides)
        source, result = f"{self.shape} {self.source}", f"{self.output_shape} {self.target}"
        return f"{window} {self.kind} {source} -> {result} {self.post_ops}"

    @property
    def output_shape(self) -> Shape:
        batch, _, height, width = self.shape
        return batch, self.features, self.slides[0].outputs(height), self.slides[1].outputs(width)

    @property
    def taps(self) -> int:
        return self.slides[0].size * self.slides[1].size

    @property
    def is_lanewise(self) -> bool:
        """Whether each output channel reads only the input channel of the same number."""
        return self.kind != "convolution" or self.groups == self.features == self.shape[1]

    @property
    def terms(self) -> int:
        """How many inputs each output is made from."""
        return self.taps * (1 if self.is_lanewise else self.shape[1] // self.groups)

    @property
    def is_integer(self) -> bool:
        return self.input_dtype.kind in "iu"

    @property
    def stored_dtype(self) -> np.dtype:
        """Of the data and the scale in memory."""
        return np.dtype(np.float32) if self.is_integer and self.is_scaled else self.input_dtype

    @property
    def depth(self) -> int:
        """How many floats or words hold the channels of one input pixel."""
        return -(-self.shape[1] // WORD) if self.is_integer else self.shape[1]

    @property
    def taps_per_step(self) -> int:
        """A word of a depthwise layer holds neighbours in a row."""
        is_packed = self.is_integer and self.kind == "convolution" and self.slides[1].dilation == 1
        return WORD if is_packed and self.is_lanewise else 1

    @property
    def steps(self) -> int:
        """How many instructions add up each output's terms."""
        if self.is_lanewise:
            return self.slides[0].size * -(-self.slides[1].size // self.taps_per_step)
        return self.taps * self.depth // self.groups

    @property
    def multiply_adds(self) -> int:
        return math.prod(self.output_shape) * self.terms

    @property
    def weights_count(self) -> int:
        return (self.kind == "convolution") * (1 + bool(self.winograd or self.is_integer))

    @property
    def padding_value(self) -> float:
        if self.is_integer:
            limits = np.iinfo(self.input_dtype)
            return {"max": limits.min, "min": limits.max}.get(self.kind, self.zero_point)
        return {"max": -math.inf, "min": math.inf}.get(self.kind, 0.0)
