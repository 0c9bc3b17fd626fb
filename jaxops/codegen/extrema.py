"""`lax.max` and `lax.min`: a NaN in either operand gives NaN, and -0 is less than +0.

x86's own instructions return one fixed operand in both cases, so floats take both orders and combine them.
"""

import math

from jaxops.codegen.values import Value, maximum, minimum, select


def larger(a: Value, b: Value) -> Value:
    a, b = _constant_last(a, b)
    if a.dtype.kind != "f" or _is_nonzero_number(b):
        return maximum(a, b)
    if b.known == 0 and math.copysign(1, b.known) > 0:
        return select(a <= b, b, a)
    first, second = maximum(a, b).as_unsigned(), maximum(b, a).as_unsigned()
    # They differ for a NaN, which the `or` keeps, and for opposite zeros, where this is -0 - -0.
    return (first | second).view(a.dtype) - (first ^ second).view(a.dtype)


def smaller(a: Value, b: Value) -> Value:
    a, b = _constant_last(a, b)
    if a.dtype.kind != "f" or _is_nonzero_number(b):
        return minimum(a, b)
    return (minimum(a, b).as_unsigned() | minimum(b, a).as_unsigned()).view(a.dtype)


def _constant_last(a: Value, b: Value) -> tuple[Value, Value]:
    return (a, b) if a.known is None else (b, a)


def _is_nonzero_number(x: Value) -> bool:
    return x.known is not None and abs(x.known) > 0
