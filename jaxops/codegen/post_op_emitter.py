"""Turns `PostOps` into IR. Every anchor and target shares it, so a new activation costs no kernel work."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.lax import RoundingMethod

from jaxops.codegen import transcendentals
from jaxops.codegen.conversions import convert
from jaxops.codegen.extrema import larger, smaller
from jaxops.codegen.function import Module
from jaxops.codegen.values import BF16, BOOL, DTYPES, F16, F32, F64, Value, intrinsic, minimum, select
from jaxops.core.post_ops import PostOps, Step

MAX_STEPS = 256
# Each of these is dozens of instructions, and LLVM's time grows faster than the length of a loop's body.
_LONG_STEPS = frozenset({"erf", "erfc", "exp", "exp2", "expm1", "log", "log1p", "logistic", "pow", "tanh"})
_MAX_INLINED_STEPS = 8
_VIA_FLOAT64 = ("exp2", "pow")  # These are accurate only if float64 has digits to spare.


class _NoCode(Exception):
    """Its message says what kernels lack."""


def why_no_code(post_ops: PostOps) -> str | None:
    """Why kernels cannot apply these post-ops, if they cannot."""
    if len(post_ops.steps) > MAX_STEPS:
        return f"a kernel applies at most {MAX_STEPS} post-ops"
    for dtype in (*post_ops.input_dtypes, *(step.dtype for step in post_ops.steps), post_ops.dtype):
        if dtype not in DTYPES:
            return f"kernels have no code for dtype {dtype}"
    code = Module().function("trial")
    try:
        emit_post_ops(post_ops, [code.constant(0, dtype) for dtype in post_ops.input_dtypes])
    except _NoCode as error:
        return f"kernels have no code for {error}"
    return None


def emit_post_ops(post_ops: PostOps, inputs: Sequence[Value]) -> Value:
    """The result has the lanes of the first input. Steps on scalars alone stay scalar."""
    code = inputs[0].code
    inlines = sum(step.primitive.name in _LONG_STEPS for step in post_ops.steps) <= _MAX_INLINED_STEPS
    emit = functools.partial(_emit_step, inlines)
    result = post_ops.interpret(inputs, lambda each: code.constant(each.value, each.dtype), emit)
    return result.splat(inputs[0].lanes)


def _emit_step(inlines: bool, step: Step, *arguments: Value) -> Value:
    name, params = step.primitive.name, dict(step.params)
    lanes = max((each.lanes for each in arguments if each.lanes), default=None)
    arguments = tuple(each.splat(lanes) for each in arguments)
    if name == "convert_element_type":
        return convert(arguments[0], step.dtype)
    if name == "bitcast_convert_type":
        return arguments[0].view(step.dtype)
    if name == "select_n":
        return _select_n(*arguments)
    if params.get("out_dtype") is not None or name == "pow":
        arguments = tuple(convert(each, step.dtype) for each in arguments)
    arguments = tuple(convert(each, F32) if each.dtype in (F16, BF16) else each for each in arguments)
    emit = {**_ANY, **(_FLOATS if arguments[0].dtype.kind == "f" else _INTEGERS)}.get(name)
    lacks_precision = name in _VIA_FLOAT64 and arguments[0].dtype == F64
    if emit is None or lacks_precision or params.get("accuracy") is not None:
        raise _NoCode(f"{name} on {arguments[0].dtype}")
    if name in _LONG_STEPS and lanes and not inlines:
        return convert(arguments[0].code.call_shared(name, emit, *arguments), step.dtype)
    options = [params[option] for option in ("y", "rounding_method") if option in params]
    return convert(emit(*arguments, *options), step.dtype)


def _select_n(which: Value, *cases: Value) -> Value:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = select(which if which.dtype == BOOL else which >= number, case, result)
    return result


def _sign(x: Value) -> Value:
    return select(x > 0, 1, select(x < 0, -1, x))


def _integer_power(x: Value, exponent: int) -> Value:
    if exponent < 0:
        return 1 / _integer_power(x, -exponent)
    if exponent < 2:
        return x if exponent else x.like(1)
    root = _integer_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _round(x: Value, method: RoundingMethod) -> Value:
    return intrinsic("round" if method == RoundingMethod.AWAY_FROM_ZERO else "roundeven", x)


def _quotient(a: Value, b: Value) -> Value:
    """XLA's answers where the processor would trap: -1 for x / 0, and a wrap for the lowest value / -1."""
    traps = b.equals(0)
    if a.dtype.kind == "i":
        traps |= a.equals(np.iinfo(a.dtype).min) & b.equals(-1)
    return select(b.equals(0), -1, a // select(traps, 1, b))


def _shift(shift: Callable[[Value, Value], Value], x: Value, count: Value) -> Value:
    bits, count = x.as_unsigned(), count.as_unsigned()
    return select(count < 8 * x.dtype.itemsize, shift(bits, count), 0).view(x.dtype)


def _shift_arithmetic(x: Value, count: Value) -> Value:
    signed = np.dtype(f"i{x.dtype.itemsize}")
    count = minimum(count.as_unsigned(), 8 * x.dtype.itemsize - 1)
    return (x.view(signed) >> count.view(signed)).view(x.dtype)


def _leading_zeros(x: Value) -> Value:
    for doubling in range(int(math.log2(8 * x.dtype.itemsize))):
        x |= x >> 2**doubling
    return intrinsic("ctpop", ~x)


_ANY: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "add": operator.add,
    "add_any": operator.add,
    "clamp": lambda low, x, high: smaller(larger(x, low), high),
    "eq": Value.equals,
    "ge": operator.ge,
    "gt": operator.gt,
    "integer_pow": _integer_power,
    "le": operator.le,
    "lt": operator.lt,
    "max": larger,
    "min": smaller,
    "mul": operator.mul,
    "ne": Value.differs,
    "neg": operator.neg,
    "sign": _sign,
    "square": lambda x: x * x,
    "sub": operator.sub,
}
_FLOATS: dict[str, Callable[..., Any]] = {
    "ceil": functools.partial(intrinsic, "ceil"),
    "div": operator.truediv,
    "erf": transcendentals.erf,
    "erfc": transcendentals.erfc,
    "exp": transcendentals.exp,
    "exp2": lambda x: transcendentals.power(x.like(2), x),
    "expm1": transcendentals.expm1,
    "floor": functools.partial(intrinsic, "floor"),
    "is_finite": lambda x: abs(x) < math.inf,
    "log": transcendentals.log,
    "log1p": transcendentals.log1p,
    "logistic": transcendentals.logistic,
    "pow": transcendentals.power,
    "round": _round,
    "rsqrt": lambda x: 1 / intrinsic("sqrt", x),
    "sqrt": functools.partial(intrinsic, "sqrt"),
    "tanh": transcendentals.tanh,
}
_INTEGERS: dict[str, Callable[..., Any]] = {
    "and": operator.and_,
    "clz": _leading_zeros,
    "div": _quotient,
    "not": operator.invert,
    "or": operator.or_,
    "population_count": functools.partial(intrinsic, "ctpop"),
    "rem": lambda a, b: a - b * _quotient(a, b),
    "shift_left": functools.partial(_shift, operator.lshift),
    "shift_right_arithmetic": _shift_arithmetic,
    "shift_right_logical": functools.partial(_shift, operator.rshift),
    "xor": operator.xor,
}
