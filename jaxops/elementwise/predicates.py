"""Comparisons and logical ops. They return booleans, and read quantized operands as real values."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxops.elementwise import integers
from jaxops.elementwise.apply import apply
from jaxops.elementwise.op import Function
from jaxops.elementwise.operands import promote, type_of

_COMPARISONS: dict[str, Callable[..., Any]] = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "less": operator.lt,
    "less_equal": operator.le,
}
_FORMULAS: dict[str, Callable[..., Any]] = _COMPARISONS | {
    "logical_and": lambda a, b: (a != 0) & (b != 0),
    "logical_or": lambda a, b: (a != 0) | (b != 0),
    "logical_not": lambda a: a == 0,
}


@dataclass(frozen=True, repr=False)
class Predicate(Function):
    name: str
    operand_names = ("a", "b")

    def result(self, *operands: Any, dtype: Any, out: Any) -> np.dtype:
        types = list(map(type_of, self.operand_names, operands))
        if self.name in _COMPARISONS:
            promote(*types)
        return np.dtype(bool)

    def on_reals(self, *operands: jax.Array) -> jax.Array:
        return _FORMULAS[self.name](*operands)

    def on_integers(self, *operands: integers.Integer, dtype: np.dtype) -> jax.Array:
        return integers.evaluate(_FORMULAS[self.name], operands, dtype, wraps=False)


def _binary(name: str, meaning: str) -> Callable[[Any, Any], Any]:
    function = Predicate(name)

    def op(a: Any, b: Any) -> Any:
        return apply(function, a, b)

    op.__name__ = op.__qualname__ = name
    op.__doc__ = f"Whether {meaning}, as booleans. The operands are those of `add`."
    return op


equal = _binary("equal", "`a == b`")
not_equal = _binary("not_equal", "`a != b`")
greater = _binary("greater", "`a > b`")
greater_equal = _binary("greater_equal", "`a >= b`")
less = _binary("less", "`a < b`")
less_equal = _binary("less_equal", "`a <= b`")
logical_and = _binary("logical_and", "both `a` and `b` are non-zero")
logical_or = _binary("logical_or", "`a` or `b` is non-zero")


def logical_not(a: Any) -> Any:
    """Whether `a` is zero, as booleans. The operand is one that `add` takes."""
    return apply(Predicate("logical_not"), a)
