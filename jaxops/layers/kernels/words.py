"""Exact products of 32-bit words that each hold four 8-bit numbers."""

import numpy as np

from jaxops.codegen.targets import Target
from jaxops.codegen.values import I8, I16, I32, U8, U16, Value
from jaxops.layers.layer import Layer

_PAIR_PRODUCTS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def sample_dtype(layer: Layer, target: Target) -> np.dtype:
    """What the data must be, for its products with int8 weights."""
    if layer.kind != "convolution":
        return layer.input_dtype
    return I8 if target.name == "neon" else U8


def sample_zero(layer: Layer, target: Target) -> int:
    """The zero point of the data as `sample_dtype`. Flipping the sign bit moves every value by 128."""
    return layer.zero_point + np.iinfo(sample_dtype(layer, target)).min - np.iinfo(layer.input_dtype).min


def dot_add(target: Target, samples: Value, weights: Value, total: Value) -> Value:
    """Adds the four products of each lane's bytes to that lane of `total`."""
    code, lanes = total.code, total.lanes or 1
    if target.name == "neon" and target.dots_bytes:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return code.call(name, total, samples.view(I8), weights.view(I8), like=total)
    if target.name == "neon":
        products = samples.view(I8).resized(I16) * weights.view(I8).resized(I16)
        pairs = code.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", products.head(8), like=total)
        others = code.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", products.shuffle(range(8, 16)), like=total)
        return total + code.call("llvm.aarch64.neon.addp.v4i32", pairs, others, like=total)
    if target.dots_bytes:
        return code.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", total, samples, weights, like=total)
    # x86 can also multiply the bytes themselves in pairs, but that saturates at 16 bits.
    unsigned, signed = samples.view(U16), weights.view(I16)
    for halves in ((unsigned & 0xFF, (signed << 8) >> 8), (unsigned >> 8, signed >> 8)):
        total += code.call(f"llvm.x86.{_PAIR_PRODUCTS[lanes]}", *halves, like=code.constant(0, I32, lanes))
    return total
