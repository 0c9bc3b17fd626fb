"""`PostOps`: a small elementwise program that a kernel applies to each value before storing it."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from layouts import jax_compat
from layouts.jax_compat import ClosedJaxpr, JaxprEqn, Literal, Primitive, ShapedArray

# Primitives that map each element on its own. A kernel may still lack code for one at some dtype.
ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil clamp clz
    convert_element_type cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow
    is_finite le lgamma log log1p log2 logistic lt max min mul ne neg nextafter not or population_count pow
    reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin
    sinh sqrt square sub tan tanh xor""".split()  # noqa: SIM905
)
# These change only how JAX types or differentiates a value.
_TRANSPARENT = frozenset({"copy", "name", "pvary", "stop_gradient"})
_CALLS = {"jit": "jaxpr", **dict.fromkeys(("custom_jvp_call", "custom_vjp_call", "eval_jaxpr"), "call_jaxpr")}
_CHEAP = frozenset({"add", "sub", "mul", "div", "max", "min", "round", "convert_element_type"})
_SHAPED_PARAMS = frozenset({"sharding", "out_sharding"})


class NotElementwise(Exception):
    """Its message is a sentence that says why an equation cannot be a post-op."""


class ElementwiseOp(ABC):
    """An op of jaxops that is one equation, with this object as its `op` parameter."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def jaxpr(self, *operands: ShapedArray) -> ClosedJaxpr:
        """The op's definition, traced for operands of these types."""


class Constant(NamedTuple):
    """A scalar, held as bytes so that NaN equals itself and -0.0 differs from 0.0."""

    bits: bytes
    dtype: np.dtype

    @classmethod
    def of(cls, value: Any, dtype: np.dtype) -> Self:
        return cls(np.asarray(value).astype(dtype).tobytes(), dtype)

    @property
    def value(self) -> np.generic:
        return np.frombuffer(self.bits, self.dtype)[0]


# An int numbers a value: the inputs come first, then the result of each step.
Argument = int | Constant


class Step(NamedTuple):
    primitive: Primitive
    arguments: tuple[Argument, ...]
    params: tuple[tuple[str, Any], ...]
    dtype: np.dtype


@dataclass(frozen=True)
class PostOps:
    """Elementwise steps with no shapes and no nested calls, so that equal programs compare equal.

    Inputs broadcast against each other as in NumPy.
    """

    input_dtypes: tuple[np.dtype, ...]
    steps: tuple[Step, ...] = ()
    result: Argument = 0

    @classmethod
    def from_jaxpr(cls, program: ClosedJaxpr) -> Self:
        """Flattens a jaxpr with one result. Raises `NotElementwise`."""
        flattener = _Flattener(len(program.in_avals))
        (result,) = flattener.inline(program, range(len(program.in_avals)))
        return cls(tuple(aval.dtype for aval in program.in_avals), tuple(flattener.steps), result)

    @classmethod
    def from_equation(cls, eqn: JaxprEqn) -> Self:
        """Flattens one equation, whose operands all become inputs. Raises `NotElementwise`."""
        if len(eqn.outvars) != 1:
            raise NotElementwise(f"{eqn.primitive.name} does not have exactly one result")
        flattener = _Flattener(len(eqn.invars))
        (result,) = flattener.equation(eqn, list(range(len(eqn.invars))))
        if not all(_broadcasts(_type(atom), _type(eqn.outvars[0]).shape) for atom in eqn.invars):
            raise NotElementwise("it has an operand of another shape or kind, as for its derivative alone")
        return cls(tuple(_type(atom).dtype for atom in eqn.invars), tuple(flattener.steps), result)

    @property
    def dtype(self) -> np.dtype:
        if isinstance(self.result, Constant):
            return self.result.dtype
        return (*self.input_dtypes, *(step.dtype for step in self.steps))[self.result]

    def __repr__(self) -> str:
        return f"[{', '.join(self.names)}]"

    @property
    def names(self) -> list[str]:
        return [step.primitive.name for step in self.steps]

    def interpret(
        self, inputs: Sequence[Any], constant: Callable[[Constant], Any], apply: Callable[..., Any]
    ) -> Any:
        """Runs the program on values of any kind; `apply(step, *arguments)` computes one step."""
        values = list(inputs)

        def read(argument: Argument) -> Any:
            return constant(argument) if isinstance(argument, Constant) else values[argument]

        for step in self.steps:
            values.append(apply(step, *map(read, step.arguments)))
        return read(self.result)

    def __call__(self, *inputs: jax.Array, on_gpu: bool = False) -> jax.Array:
        """The program in plain JAX. The first input has the shape of the result."""
        like = functools.reduce(jax_compat.varying_like, inputs)
        own = jax.typeof(like).sharding
        # On an explicit mesh, an operand may be split further than the first input.
        splits = [jax.typeof(each).sharding for each in inputs if any(jax.typeof(each).sharding.spec)]
        if splits:
            by_axis = itertools.zip_longest(*(tuple(each.spec)[::-1] for each in (own, *splits)))
            spec = jax.P(*[next(filter(None, names), None) for names in by_axis][::-1])
            like = like if spec == own.spec else jax.sharding.reshard(like, splits[0].update(spec=spec))
        return self.applied_like(like, (like, *inputs[1:]), on_gpu=on_gpu)

    @property
    def is_cheap(self) -> bool:
        """Whether each step is about one instruction."""
        return all(step.primitive.name in _CHEAP for step in self.steps)

    @property
    def divides(self) -> bool:
        return any(map(_is_float32_division, self.steps))

    def applied_like(self, like: jax.Array, inputs: Sequence[Any], *, on_gpu: bool = False) -> jax.Array:
        """The program in plain JAX, with a result of the shape and sharding of `like`.

        On a GPU, XLA's float32 division is only approximate. `on_gpu` avoids it, and needs 64-bit types.
        """

        def full(value: Any) -> jax.Array:
            sharding = jax.typeof(like).sharding
            if any(sharding.spec):  # on an explicit mesh
                array = jnp.broadcast_to(value, like.shape, out_sharding=sharding)
            else:
                array = value if value is like else jnp.full_like(like, value, value.dtype)
            return jax_compat.varying_like(array, like)

        def apply(step: Step, *arguments: jax.Array) -> jax.Array:
            if on_gpu and _is_float32_division(step):
                # This is closer to the quotient than any quotient is to a tie, so it rounds correctly.
                a, b = (each.astype(np.float64) for each in arguments)
                return (a * (1 / b)).astype(np.float32)
            return step.primitive.bind(*arguments, **dict(step.params))

        return self.interpret(list(map(full, inputs)), lambda each: full(each.value), apply)


class _Flattener:
    def __init__(self, input_count: int) -> None:
        self._input_count = input_count
        self.steps: list[Step] = []

    def inline(self, program: ClosedJaxpr, arguments: Sequence[Argument]) -> list[Argument]:
        values: dict[Any, Argument] = dict(zip(program.jaxpr.invars, arguments, strict=True))
        for var, const in zip(program.jaxpr.constvars, program.consts, strict=True):
            if isinstance(const, jax.Array) or np.size(const) != 1:
                raise NotElementwise("it captures an array in a nested function")
            values[var] = Constant.of(const, _type(var).dtype)

        def read(atom: Any) -> Argument:
            if not isinstance(atom, Literal):
                return values[atom]
            if np.size(atom.val) != 1:
                raise NotElementwise("it captures an array in a nested function")
            return Constant.of(atom.val, _type(atom).dtype)

        for eqn in program.jaxpr.eqns:
            values.update(zip(eqn.outvars, self.equation(eqn, list(map(read, eqn.invars))), strict=True))
        return list(map(read, program.jaxpr.outvars))

    def equation(self, eqn: JaxprEqn, arguments: list[Argument]) -> list[Argument]:
        eqn = jax_compat.as_classic(eqn)
        name = eqn.primitive.name
        if eqn.effects:
            raise NotElementwise(f"{name} has a side effect")
        if name in _CALLS:
            return self.inline(eqn.params[_CALLS[name]], arguments)
        if isinstance(eqn.params.get("op"), ElementwiseOp):
            return self.inline(eqn.params["op"].jaxpr(*(atom.aval for atom in eqn.invars)), arguments)
        if name in _TRANSPARENT or _only_broadcasts(eqn):
            return arguments
        if name not in ELEMENTWISE:
            raise NotElementwise(f"{name} is not an elementwise op")
        source, result = _type(eqn.invars[0]), _type(eqn.outvars[0])
        if name == "bitcast_convert_type" and source.shape != result.shape:
            raise NotElementwise("this bitcast changes the number of elements")
        if name == "convert_element_type" and source.dtype == result.dtype:
            return arguments
        params = tuple((key, None if key in _SHAPED_PARAMS else value) for key, value in eqn.params.items())
        self.steps.append(Step(eqn.primitive, tuple(arguments), params, result.dtype))
        return [self._input_count + len(self.steps) - 1]


def _is_float32_division(step: Step) -> bool:
    return step.primitive.name == "div" and step.dtype == np.float32


def _type(atom: Any) -> ShapedArray:
    return atom.aval


def _broadcasts(operand: ShapedArray, shape: tuple[Any, ...]) -> bool:
    if not (jnp.issubdtype(operand.dtype, np.number) or operand.dtype == bool) or operand.ndim > len(shape):
        return False
    return all(own in (1, length) for own, length in zip(operand.shape[::-1], shape[::-1], strict=False))


def _only_broadcasts(eqn: JaxprEqn) -> bool:
    """Whether `eqn` only spells out what NumPy's broadcasting does anyway."""
    if eqn.primitive.name not in ("broadcast_in_dim", "reshape") or len(eqn.invars) != 1:
        return False
    before, after = _type(eqn.invars[0]).shape, _type(eqn.outvars[0]).shape
    added = len(after) - len(before)
    if eqn.primitive.name == "reshape":
        return eqn.params["dimensions"] is None and after == (1,) * added + before
    return tuple(eqn.params["broadcast_dimensions"]) == tuple(range(added, len(after)))
