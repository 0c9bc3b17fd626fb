"""Compares jaxprs by what they compute, where JAX compares them by identity."""

import hashlib
from collections.abc import Hashable
from typing import Any

import numpy as np

from layouts import jax_compat
from layouts.jax_compat import ClosedJaxpr, Jaxpr, Literal


def fingerprint(program: ClosedJaxpr) -> Hashable:
    """Equal for programs that give equal values from equal inputs. Derivatives may differ.

    `program.consts` count as inputs. JAX arrays in bodies are held by identity, so a fingerprint is good only
    while its program is alive.
    """
    bodies = _Bodies()
    bodies.number(program.jaxpr)
    return tuple(bodies.numbers)


class _Bodies:
    def __init__(self) -> None:
        self.numbers: dict[Hashable, int] = {}  # of distinct bodies, so that a repeated one appears once
        self._seen: dict[Jaxpr, int] = {}

    def number(self, jaxpr: Jaxpr) -> int:
        if jaxpr not in self._seen:
            self._seen[jaxpr] = self.numbers.setdefault(self._equations(jaxpr), len(self.numbers))
        return self._seen[jaxpr]

    def _equations(self, jaxpr: Jaxpr) -> Hashable:
        places = {var: place for place, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
        parts: list[Hashable] = [tuple(var.aval for var in places)]

        def read(atom: Any) -> Hashable:
            return (atom.aval, _of_array(atom.val)) if isinstance(atom, Literal) else places[atom]

        for index, eqn in enumerate(map(jax_compat.as_classic, jaxpr.eqns)):
            params = [(key, self._of_param(each)) for key, each in jax_compat.params_of_values(eqn).items()]
            parts.append((eqn.primitive, eqn.ctx, tuple(map(read, eqn.invars)), tuple(sorted(params))))
            places.update((var, (index, result)) for result, var in enumerate(eqn.outvars))  # type: ignore[misc]
        return (*parts, tuple(map(read, jaxpr.outvars)))

    def _of_param(self, value: Any) -> Hashable:
        if isinstance(value, ClosedJaxpr):
            return self.number(value.jaxpr), tuple(map(_of_array, value.consts))
        if isinstance(value, Jaxpr):
            return self.number(value)
        if isinstance(value, tuple | list):
            return tuple(map(self._of_param, value))
        try:
            hash(value)
        except TypeError:  # A hijax op passes for Hashable even if it holds a list.
            return id(value)
        return value


def _of_array(value: Any) -> Hashable:
    if not isinstance(value, np.ndarray | np.generic | int | float | complex):
        return id(value)  # a jax.Array never changes
    array = np.asarray(value)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
