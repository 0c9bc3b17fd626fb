"""What the conventions share on the way from a call's arguments to its `Resampling`."""

import enum
import functools
import math
import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from jaxops import arguments
from jaxops.arguments import Length
from jaxops.resizing.dtypes import checked_accumulator
from jaxops.resizing.primitive import MAX_LENGTH
from jaxops.resizing.resampling import Pass, Resampling

Shape = tuple[Length, ...]
Plan = TypeVar("Plan")

_REMEMBERED_PLANS = 1024
_PLAIN_TYPES = frozenset({int, float, bool, str, type(None)})
_MAX_SYMBOLIC_DENOMINATOR = 1024


def remembered(plan: Callable[..., Plan]) -> Callable[..., Plan]:
    """Caches a planning function, so that a repeated eager call skips the argument checks."""
    plans: dict[Hashable, Plan] = {}

    @functools.wraps(plan)
    def lookup(*args: Any) -> Plan:
        try:
            key = _key(args)
        except TypeError:
            return plan(*args)
        if (result := plans.get(key)) is None:
            if len(plans) >= _REMEMBERED_PLANS:
                plans.clear()
            result = plans[key] = plan(*args)
        return result

    return lookup


def _key(value: Any) -> Hashable:
    """Tells 1 from 1.0 and True, which the checks treat differently."""
    if isinstance(value, tuple | list):
        types = tuple(map(type, value))
        return types, tuple(value if _PLAIN_TYPES.issuperset(types) else map(_key, value))
    if type(value) in _PLAIN_TYPES or isinstance(value, np.dtype | np.generic | enum.Enum):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "iuf":
        return value.dtype, value.shape, value.tobytes()
    raise TypeError


def resampling(passes: Iterable[Pass], input_dtype: np.dtype, dtype: np.dtype, *, copies: bool) -> Resampling:
    return Resampling(tuple(passes), checked_accumulator(input_dtype, dtype, copies=copies), dtype)


def named(name: str, value: Any, names: Mapping[str, str], constants: Mapping[int, str]) -> str:
    """What `value` stands for: it is a key of `names` in any letter case, or a library's numeric constant."""
    arguments.require_static(name, value)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) in constants:
        return constants[int(value)]
    return names[arguments.choice(name, enum_name(value), names)]


def enum_name(value: Any) -> Any:
    """The text of an enum member, or of bytes as ONNX stores its attributes."""
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value.value, str) else value.name
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def reals(name: str, value: Any, *, finite: bool = True) -> tuple[float, ...]:
    listed = arguments.entries(name, value)
    try:
        if any(isinstance(entry, str | bytes | bool) for entry in listed):
            raise TypeError
        result = tuple(map(float, listed))
    except TypeError:
        raise TypeError(f"{name}={value!r} must be numeric, with no nesting") from None
    if finite and not all(map(math.isfinite, result)):
        raise ValueError(f"{name}={value!r} must be finite")
    return result


def real(name: str, value: Any, *, finite: bool = True) -> float:
    return counted(name, reals(name, value, finite=finite), 1, "one number")[0]


def counted(name: str, values: tuple[Any, ...], count: int, expected: str) -> tuple[Any, ...]:
    if len(values) != count:
        raise ValueError(f"{name}={values} has {len(values)} entries; give {expected}")
    return values


def positive(name: str, lengths: Shape) -> Shape:
    if any(isinstance(length, int) and length < 1 for length in lengths):
        raise ValueError(f"{name} gives the lengths {lengths}; make each at least 1")
    return lengths


def scaled_length(name: str, length: Length, factor: float, rule: Callable[[int, float], Any]) -> Length:
    """A known length follows the library's `rule`. A symbolic one is floored, where that is exact."""
    if isinstance(length, int):
        if length * factor > MAX_LENGTH:
            raise ValueError(
                f"{name}={factor} takes length {length} past the limit of {MAX_LENGTH:,} for a resized axis; "
                "use a smaller factor, or resize the data in pieces"
            )
        return int(rule(length, factor))
    numerator, denominator = factor.as_integer_ratio()
    if denominator > _MAX_SYMBOLIC_DENOMINATOR:
        raise ValueError(
            f"{name}={factor} cannot scale the symbolic length {length}, as the result depends on rounding; "
            "use a multiple of 1/1024, or give the size"
        )
    return length * numerator // denominator


def require_known(feature: str, *lengths: Length) -> None:
    if any(map(jax.export.is_symbolic_dim, lengths)):
        raise ValueError(
            f"{feature} needs fixed lengths on the resized axes, got {lengths}; "
            "keep only batch axes symbolic, or use jaxops.resize"
        )
