"""A cache for argument checks, which would otherwise cost a small eager call more than its kernel does."""

import enum
import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np

from layouts import jax_compat

Plan = TypeVar("Plan")

_REMEMBERED_PLANS = 1024
_PLAIN_TYPES = frozenset({int, float, bool, str, type(None)})


def remembered(plan: Callable[..., Plan]) -> Callable[..., Plan]:
    """Caches a pure function of static, positional arguments. Any other kind of argument skips the cache."""
    cell_for: Callable[[Hashable], list[Plan]] = jax_compat.cached(_REMEMBERED_PLANS)(lambda key: [])

    @functools.wraps(plan)
    def lookup(*args: Any) -> Plan:
        try:
            key = _key(args), jax.enable_x64.value
        except TypeError:
            return plan(*args)
        if not (cell := cell_for(key)):
            cell.append(plan(*args))
        return cell[0]

    return lookup


def _key(value: Any) -> Hashable:
    """Tells 1 from 1.0 and True, which the checks treat differently."""
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, tuple | list):
        types = tuple(map(type, value))
        return types, tuple(value if _PLAIN_TYPES.issuperset(types) else map(_key, value))
    if isinstance(value, np.dtype | np.generic | enum.Enum | type | range):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "iuf":
        return value.dtype, value.shape, value.tobytes()
    raise TypeError
