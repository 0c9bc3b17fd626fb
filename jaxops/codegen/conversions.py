"""Conversions between dtypes, with XLA's results."""

import numpy as np

from jaxops.codegen.values import (
    BF16,
    BOOL,
    F16,
    F32,
    I32,
    U16,
    U32,
    Value,
    intrinsic,
    maximum,
    minimum,
    select,
    vector_of,
)


def convert(x: Value, dtype: np.dtype) -> Value:
    """As `lax.convert_element_type`: floats truncate and saturate, and integers wrap."""
    if x.dtype == dtype:
        return x
    if x.dtype in (F16, BF16):
        return convert(_widen(x), dtype)
    if dtype in (F16, BF16):
        return _narrow(convert(x, F32), dtype)
    if dtype == BOOL:
        return x.differs(0)
    if x.dtype.kind == "f" and dtype.kind == "f":
        return x.cast("fpext" if dtype.itemsize > x.dtype.itemsize else "fptrunc", dtype)
    if x.dtype.kind == "f":
        return _truncate(x, dtype)
    if dtype.kind != "f":
        return x.resized(dtype)
    x = x.resized(I32) if x.dtype.itemsize < 4 else x
    return x.cast("sitofp" if x.dtype.kind == "i" else "uitofp", dtype)


def saturating_cast(x: Value, dtype: np.dtype, *, bounded: bool = False) -> Value:
    """As `casting.saturating_cast`. `bounded` promises finite values that fit in int32 or in `dtype`."""
    if dtype.kind not in "iu" or x.dtype in (dtype, BOOL):
        return convert(x, dtype)
    x = _widen(x) if x.dtype in (F16, BF16) else x
    if x.dtype.kind == "f" and not (bounded and np.can_cast(dtype, I32)):
        return _truncate(intrinsic("rint", x), dtype)
    if x.dtype.kind == "f":
        x = intrinsic("rint", x).cast("fptosi", I32)
    # Processors have one instruction that clamps and narrows integers.
    return clamp_to(x, dtype).resized(dtype)


def clamp_to(x: Value, dtype: np.dtype) -> Value:
    """Limits `x` to the range of an integer `dtype`. NaN becomes zero."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if x.dtype.kind == "f":
        x = select(x > 0, x, 0) if low == 0 else maximum(select(x.equals(x), x, 0), low)
        return minimum(x, high)
    own = np.iinfo(x.dtype)
    return minimum(maximum(x, max(low, own.min)), min(high, own.max))


def _truncate(x: Value, dtype: np.dtype) -> Value:
    if dtype.itemsize < 4:
        return clamp_to(x, dtype).cast("fptosi", I32).resized(dtype)
    # The largest integer may round up as a float, and then it would not convert back.
    high, instruction = np.iinfo(dtype).max, "fptosi" if dtype.kind == "i" else "fptoui"
    return select(x >= high, high, clamp_to(x, dtype).cast(instruction, dtype))


def _widen(x: Value) -> Value:
    if x.known is not None:
        return x.code.constant(np.asarray(x.known, x.dtype).item(), F32, x.lanes)
    if x.dtype == BF16:
        return (x.view(U16).resized(U32) << 16).view(F32)
    half = vector_of("half", x.lanes)
    name = x.code.assign(f"bitcast {x} to {half}")
    return x.derive(f"fpext {half} {name} to {vector_of('float', x.lanes)}", F32)


def _narrow(x: Value, dtype: np.dtype) -> Value:
    if dtype == BF16 and not x.code.module.native_bfloat16:
        bits = x.view(U32)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return select(x.equals(x), rounded, 0x7FC0).resized(U16).view(BF16)
    narrow = vector_of("half" if dtype == F16 else "bfloat", x.lanes)
    name = x.code.assign(f"fptrunc {x} to {narrow}")
    return x.derive(f"bitcast {narrow} {name} to {vector_of('i16', x.lanes)}", dtype)
