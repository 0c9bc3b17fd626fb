"""The activations of Arm Compute Library and OpenVINO, each one line of plain JAX."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.core import arguments
from jaxops.core.casting import is_float, is_integer
from jaxops.elementwise import integers
from jaxops.elementwise.apply import apply
from jaxops.elementwise.integers import where
from jaxops.elementwise.op import Function
from jaxops.elementwise.operands import inherited_params, type_of
from jaxops.quantization.params import QParams
from jaxops.quantization.tensor import QTensor
from layouts.jax_compat import Tracer


class Kind(NamedTuple):
    """`defaults` has an entry for each parameter: its value, or what it means if it is required."""

    formula: Callable[..., Any]
    defaults: tuple[float | str, ...] = ()
    keeps_integers: bool = False


def _relu(x: Any) -> Any:
    return where(x <= 0, 0, x)


def _clamp(x: Any, low: Any, high: Any) -> Any:
    """Unlike a minimum of a maximum, it has slope 0 at its corners, as `jax.nn.relu6` does."""
    x = where(x <= low, low, x)
    return where(x >= high, high, x)


def _hard_sigmoid(x: jax.Array) -> jax.Array:
    return _clamp(x + 3, 0, 6) / 6


KINDS = {
    "identity": Kind(lambda x: x, keeps_integers=True),
    "negative": Kind(lambda x: -x, keeps_integers=True),
    "abs": Kind(abs, keeps_integers=True),
    "square": Kind(lambda x: x * x, keeps_integers=True),
    "sqrt": Kind(jnp.sqrt),
    "round": Kind(jnp.round),
    "linear": Kind(lambda x, a, b: a * x + b, (1.0, 0.0)),
    "relu": Kind(_relu, keeps_integers=True),
    "bounded_relu": Kind(lambda x, a: _clamp(x, 0, a), ("the upper bound",), True),
    "lu_bounded_relu": Kind(lambda x, a, b: _clamp(x, b, a), ("the upper bound", "the lower bound"), True),
    "clamp": Kind(_clamp, ("the lower bound", "the upper bound"), True),
    "leaky_relu": Kind(lambda x, a: where(x > 0, x, a * x), ("the slope below zero",)),
    "elu": Kind(lambda x, a: where(x > 0, x, a * jnp.expm1(where(x > 0, 0, x))), (1.0,)),
    "soft_relu": Kind(jax.nn.softplus),
    "logistic": Kind(jax.lax.logistic),
    "tanh": Kind(lambda x, a, b: a * jnp.tanh(b * x), (1.0, 1.0)),
    "swish": Kind(lambda x, a: x * jax.lax.logistic(a * x), (1.0,)),
    "hard_sigmoid": Kind(_hard_sigmoid),
    "hard_swish": Kind(lambda x: x * _hard_sigmoid(x)),
    "mish": Kind(lambda x: x * jnp.tanh(jax.nn.softplus(x))),
    "gelu": Kind(lambda x: x * jax.lax.erfc(x * -math.sqrt(0.5)) / 2),
}
_ALIASES = {
    "prelu": "leaky_relu",
    "softplus": "soft_relu",
    "sigmoid": "logistic",
    "silu": "swish",
    "hsigmoid": "hard_sigmoid",
    "hswish": "hard_swish",
}
_NAMES = {name: name for name in KINDS} | _ALIASES


@dataclass(frozen=True, repr=False)
class Activation(Function):
    """`a` and `b` are None where the kind has no such parameter, or where they are operands."""

    kind: str
    a: float | None = None
    b: float | None = None
    name = "activation"
    operand_names = ("x", "a", "b")

    @property
    def constants(self) -> list[float]:
        return [each for each in (self.a, self.b) if each is not None]

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(map(str, self.constants))})" if self.constants else self.kind

    def result(self, *operands: Any, dtype: Any, out: QParams | None) -> np.dtype | QParams:
        types = list(map(type_of, self.operand_names, operands))
        x, dtype = operands[0], types[0].dtype
        if out is not None:
            return out
        if isinstance(x, QTensor):
            return inherited_params(*operands, among=[x])
        if is_float(dtype) or (is_integer(dtype) and KINDS[self.kind].keeps_integers and len(operands) == 1):
            return dtype
        exact = ", ".join(name for name, kind in KINDS.items() if kind.keeps_integers)
        raise TypeError(
            f"x has dtype {dtype}, but this {self.kind} needs a float dtype or a QTensor; cast with "
            f".astype('float32'). Plain integers work with {exact}, if a and b are static numbers"
        )

    def on_reals(self, *operands: jax.Array) -> jax.Array:
        return KINDS[self.kind].formula(*operands, *self.constants)

    def on_integers(self, *operands: integers.Integer, dtype: np.dtype) -> jax.Array:
        # Rounding and saturating a bound does to it what they would do to the result.
        least, most = integers.limits(dtype)
        bounds = [round(min(max(each, least), most)) for each in self.constants]
        return integers.evaluate(KINDS[self.kind].formula, [*operands, *bounds], dtype, wraps=False)

    @property
    def bounds(self) -> tuple[Any, Any] | None:
        """The range that this activation clamps to, if that is all it does."""
        a, b = self.a, self.b
        ranges = {"relu": (0, math.inf), "bounded_relu": (0, a), "lu_bounded_relu": (b, a), "clamp": (a, b)}
        return ranges.get(self.kind)

    def is_slow_in_xla(self, op: Any) -> bool:
        clamps_steps = self.bounds and op.input_params == (op.output_params,)
        return not clamps_steps and super().is_slow_in_xla(op)

    def on_steps(self, *operands: jax.Array, params: QParams) -> jax.Array | None:
        if self.bounds is None or len(operands) > 1:
            return None
        scale, zero_point = np.float32(params.scale), np.float32(params.zero_point)
        with np.errstate(over="ignore"):
            steps = np.rint(np.array(self.bounds, np.float32) / scale + zero_point)
        return jnp.clip(operands[0], *steps.clip(*integers.limits(params.dtype)).astype(params.dtype))


def activation(x: Any, kind: str, a: Any = None, b: Any = None, *, out: QParams | None = None) -> Any:
    """Applies an activation to float, quantized or blocked data.

    >>> activation(x, "lu_bounded_relu", 6, 0)
    >>> activation(q, "logistic", out=QParams(1 / 256, 0, "uint8"))

    Args:
      x: an array, a `Blocked` or a `QTensor`.
      kind: without parameters: "identity", "negative", "abs", "square", "sqrt", "round", "relu", "softplus",
        "sigmoid", "hard_sigmoid", "hard_swish", "mish" or "gelu". With required ones: "bounded_relu" (0 to
        `a`), "lu_bounded_relu" (`b` to `a`), "clamp" (`a` to `b`) or "leaky_relu" (slope `a`). With optional
        ones: "linear" (`a * x + b`), "elu" (down to `-a`), "tanh" (`a * tanh(b * x)`) or "swish"
        (`x * sigmoid(a * x)`). Plain integers take only the first four, and those that clamp.
      a, b: the kind's parameters: numbers, or arrays that broadcast against `x`. An optional one is 1 by
        default, except that "linear" has `b=0`.
      out: the `QParams` of a quantized result, by default those of `x` if it has any.

    Returns:
      Data of the kind and dtype of `x`, or a `QTensor` if `out` is given.
    """
    kind = arguments.named("kind", kind, _NAMES)
    defaults, parameters = KINDS[kind].defaults, []
    for index, (name, value) in enumerate((("a", a), ("b", b))):
        if index >= len(defaults):
            if value is not None:
                raise ValueError(
                    f"{name}={value!r} was given, but {kind} has no such parameter; leave it out"
                )
        elif value is None and isinstance(defaults[index], str):
            raise ValueError(f"{name} is required for {kind}; pass {defaults[index]}")
        else:
            parameters.append(defaults[index] if value is None else value)
    numbers = list(map(_number, "ab", parameters))
    if None in numbers:
        return apply(Activation(kind), x, *parameters, out=out)
    function = Activation(kind, *numbers)
    if (bounds := function.bounds) and bounds[1] < bounds[0]:
        roles = " and ".join(f"{name} is {role}" for name, role in zip("ab", defaults, strict=False))
        raise ValueError(f"{function} has the empty range {bounds}, as {roles}; pass bounds in that order")
    return apply(function, x, out=out)


def is_relu(kind: str, a: Any = None, b: Any = None) -> bool:
    """Whether these arguments of `activation` name plain ReLU."""
    return arguments.named("kind", kind, _NAMES) == "relu"


def is_relu6(kind: str, a: Any = None, b: Any = None) -> bool:
    """Whether these arguments of `activation` clamp to [0, 6], however that is spelled."""
    function = Activation(arguments.named("kind", kind, _NAMES), _number("a", a), _number("b", b))
    return function.bounds == (0, 6)


def _number(name: str, value: Any) -> float | None:
    """`value` if it is one static number."""
    if type(value) not in (int, float):
        if isinstance(value, Tracer) or not isinstance(value, np.generic | np.ndarray | jax.Array):
            return None
        if value.ndim or not (is_float(value.dtype) or is_integer(value.dtype)):
            return None
    number = value if type(value) is float else arguments.real(name, value, finite=False)
    if math.isnan(number):
        raise ValueError(f"{name} is NaN; pass a number")
    return number
