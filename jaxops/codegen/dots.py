"""The instructions that add products to a vector of sums. An inner loop takes any one of them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxops.codegen.targets import Target
from jaxops.codegen.values import F32, I8, I16, I32, U8, U16, Value, multiply_add

_PAIR_PRODUCTS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


class Dot(NamedTuple):
    """Each 32-bit lane of the samples and of the weights holds `terms` numbers."""

    samples: np.dtype
    weights: np.dtype
    sums: np.dtype
    terms: int
    features: tuple[str, ...]  # of which the processor needs one
    # An intrinsic of the sums, the samples and the weights, or else the code that stands in for one
    instruction: str | Callable[[Value, Value, Value], Value]
    operands: np.dtype | None = None  # the type that the intrinsic takes lanes as, if not that of the sums
    is_emulated: bool = False  # whether it splits each operand in two, which takes registers

    def add(self, samples: Value, weights: Value, total: Value) -> Value:
        if not isinstance(self.instruction, str):
            return self.instruction(samples, weights, total)
        name = self.instruction.format(bits=32 * (total.lanes or 1))
        views = (each.view(self.operands or self.sums) for each in (samples, weights))
        return total.code.call(name, total, *views, like=total)


def _bytes_on_avx2(samples: Value, weights: Value, total: Value) -> Value:
    """x86 can also multiply the bytes themselves in pairs, but that saturates at 16 bits."""
    unsigned, signed = samples.view(U16), weights.view(I16)
    for halves in ((unsigned & 0xFF, (signed << 8) >> 8), (unsigned >> 8, signed >> 8)):
        total += total.code.call(f"llvm.x86.{_PAIR_PRODUCTS[total.lanes or 1]}", *halves, like=total)
    return total


def _bytes_on_neon(samples: Value, weights: Value, total: Value) -> Value:
    code, products = total.code, samples.view(I8).resized(I16) * weights.view(I8).resized(I16)
    pairs = code.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", products.head(8), like=total)
    others = code.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", products.shuffle(range(8, 16)), like=total)
    return total + code.call("llvm.aarch64.neon.addp.v4i32", pairs, others, like=total)


# Best first
_DOTS = (
    Dot(F32, F32, F32, 1, ("+fma", "+neon"), multiply_add),
    Dot(U8, I8, I32, 4, ("+avx512vnni", "+avxvnni"), "llvm.x86.avx512.vpdpbusd.{bits}"),
    Dot(I8, I8, I32, 4, ("+dotprod",), "llvm.aarch64.neon.sdot.v4i32.v16i8", operands=I8),
    Dot(U8, I8, I32, 4, ("+avx2",), _bytes_on_avx2, is_emulated=True),
    Dot(I8, I8, I32, 4, ("+neon",), _bytes_on_neon, is_emulated=True),
)


def dot_for(target: Target, weights: np.dtype) -> Dot:
    """The best one for weights of this dtype. Those that have none are widened to float32."""
    features = set(target.machine.features.split(","))
    usable = [each for each in _DOTS if not features.isdisjoint(each.features)]
    return next((each for each in usable if each.weights == weights), usable[0])
