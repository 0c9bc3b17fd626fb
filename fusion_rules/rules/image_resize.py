"""Gives `jax.image.resize` the kernel of `jaxops.conventions.jax_resize`.

The equation is a jit named `_resize`, whose parameters say nothing of the method. So each plausible call is
traced afresh, and the rule applies only if one of them has the very same equations.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from fusion_rules.analysis.search import reachable
from fusion_rules.graph.equations import nested_equations
from fusion_rules.graph.fingerprint import fingerprint
from fusion_rules.graph.graph import Node, Value
from fusion_rules.graph.primitives import READS_MEMORY
from fusion_rules.graph.shapes import is_at_most
from fusion_rules.graph.sources import mention
from fusion_rules.graph.views import is_reshape
from fusion_rules.rewriting.patterns import op
from fusion_rules.rewriting.rules import guard, rule
from fusion_rules.rules.resize_input import can_read_through
from jaxops.conventions import jax_resize
from jaxops.core.casting import is_float
from jaxops.resizing.limits import MAX_LENGTH
from layouts import jax_compat
from layouts.jax_compat import Jaxpr

_MAX_VMAPS = 3
_MAX_SHAPES = 8


class Call(NamedTuple):
    """The equation is `jax.image.resize(x, shape, method, antialias).transpose(order)`.

    Only vmap makes it transpose: that leaves a mapped axis wherever the last contraction put it.
    """

    shape: tuple[Any, ...]
    method: str
    antialias: bool
    order: tuple[int, ...]


_proofs: weakref.WeakKeyDictionary[Jaxpr, Call | None] = weakref.WeakKeyDictionary()


def _with_call(node: Node) -> dict[str, Call | None]:
    body = node.params["jaxpr"].jaxpr
    if body not in _proofs:
        _proofs[body] = _prove(node) if len(node.inputs) == len(node.outputs) == 1 else None
    return {"call": _proofs[body]}


def _prove(node: Node) -> Call | None:
    body = node.params["jaxpr"]
    eqns = list(nested_equations(body.jaxpr))
    dots = [eqn for eqn in eqns if eqn.primitive.name == "dot_general"]
    precision = dots[0].params["precision"] if dots else jax.lax.Precision.HIGHEST
    if precision == (jax.lax.Precision.HIGHEST,) * 2:
        precision = precision[0]  # as the default is spelled, so that JAX finds the trace in its cache
    shapes = (each for each in _shapes(node) if not dots or _resized_count(node, each[0]) == len(dots))
    methods = _methods({eqn.primitive.name for eqn in eqns})
    guesses = itertools.product(itertools.islice(shapes, _MAX_SHAPES), methods)
    for (shape, mapped), (method, antialias) in guesses:
        function: Any = functools.partial(
            jax.image.resize,
            shape=tuple(length for axis, length in enumerate(shape) if axis not in mapped),
            method=method,
            antialias=antialias,
            precision=precision,
        )
        for depth, axis in reversed(list(enumerate(mapped))):
            function = jax.vmap(function, axis - depth, axis - depth)
        try:
            with jax_compat.settings_of(node.eqn):
                call, *moves = jax.make_jaxpr(function)(*body.in_avals).jaxpr.eqns
        except (TypeError, ValueError):  # This guess is no valid call.
            continue
        fresh = call.params.get("jaxpr")
        is_same = fresh is body or (fresh and not fresh.consts and fingerprint(fresh) == fingerprint(body))
        if is_same and all(eqn.primitive.name == "transpose" for eqn in moves):
            order = np.arange(len(shape))
            for eqn in moves:
                order = order[list(eqn.params["permutation"])]
            return Call(shape, method, antialias, tuple(np.argsort(order).tolist()))
    return None


def _methods(primitives: set[str]) -> Iterable[tuple[str, bool]]:
    """The likeliest first, since a trace takes milliseconds."""
    if "dot_general" not in primitives:
        return [("nearest", True), ("linear", True)]
    polynomial, lanczos = ["linear", "cubic", "cubic-pytorch", "area"], ["lanczos3", "lanczos5"]
    has_sine = any(name.startswith("sin") for name in primitives)
    return list(itertools.product(lanczos + polynomial if has_sine else polynomial + lanczos, (True, False)))


def _shapes(node: Node) -> Iterator[tuple[tuple[Any, ...], tuple[int, ...]]]:
    """Each result shape, in the input's order, and set of mapped axes that could give this equation."""
    before, after = node.inputs[0].shape, node.output.shape
    rank = len(before)
    leading = [tuple(range(count)) for count in range(min(_MAX_VMAPS + 1, rank))]
    for mapped in [*leading, *((axis,) for axis in range(1, rank))] if rank == len(after) else ():
        for places in itertools.permutations(range(rank), len(mapped)):
            if all(before[axis] == after[place] for axis, place in zip(mapped, places, strict=True)):
                others = (length for place, length in enumerate(after) if place not in places)
                yield tuple(before[axis] if axis in mapped else next(others) for axis in range(rank)), mapped


def _resized_count(node: Node, shape: tuple[Any, ...]) -> int:
    return sum(before != after for before, after in zip(node.inputs[0].shape, shape, strict=True))


@guard
def real_data(x: Value) -> str | None:
    """The data is not empty, and is booleans, integers or floats of 16 bits or more."""
    if x.dtype.kind not in "biu" and not (is_float(x.dtype) and x.dtype.itemsize > 1):
        return f"the data is {x.dtype}, and the kernel takes booleans, integers and floats of 16 bits or more"
    return "the array is empty" if 0 in x.shape else None


@guard
def proven(call: Call | None) -> str | None:
    """Its equations equal those of a fresh trace of `jax.image.resize`."""
    return None if call else "its equations are not those of a fresh trace of jax.image.resize, by any method"


@guard
def within_limits(x: Value, call: Call) -> str | None:
    """Its lengths are within the limits of `jaxops.resize`."""
    if all(is_at_most(math.prod(shape), MAX_LENGTH) for shape in (x.shape, call.shape)):
        return None  # too small for any limit, which saves a trace
    try:
        jax.eval_shape(lambda: jax_resize(jax.numpy.zeros(x.shape, x.dtype), call.shape, call.method))
    except ValueError as error:
        return str(error)
    return None


@guard
def faster_on_gpu(node: Node, call: Call) -> str | None:
    """On a GPU, nearest stays if XLA would fuse it with a neighbour that a kernel cannot take."""
    if call.method != "nearest" or node.graph.root.placing.platform == "cpu":
        return None
    x, source = node.inputs[0], node.inputs[0].producer
    lengths = zip(call.shape, x.shape, strict=True)
    shrinks = any(isinstance(before - n, int) and n < before for n, before in lengths)
    # XLA computes only the inputs that are picked. So does the kernel, for what `fuse-input` can move.
    is_skipped = source and source.post_ops and not can_read_through(x)
    other = source if is_skipped and shrinks else _fusing_reader(node.output)
    return f"on a GPU, XLA fuses this nearest resize with {mention(other)}" if other else None


def _fusing_reader(value: Value) -> Node | None:
    """The first op after the elementwise ones, unless it reads its operand from memory in any case."""

    def passes_on(node: Node) -> bool:
        return node.post_ops is not None or is_reshape(node)

    values = reachable(value, lambda each: [user.output for user in each.users if passes_on(user)])
    readers = (user for each in values for user in each.users)
    return next((user for user in readers if not passes_on(user) and user.name not in READS_MEMORY), None)


@rule(
    "replace-image-resize",
    op("_resize", "x", "*others", node="node").deriving(_with_call),
    requires=[real_data, proven, within_limits, faster_on_gpu],
    describe=lambda call: f"jax.image.resize with method={call.method!r} and antialias={call.antialias}",
    keeps_derivatives=True,
    follows="jax.image",
)
def replace_image_resize(x: jax.Array, call: Call) -> jax.Array:
    """`jax.image.resize`, also under `vmap`, becomes `conventions.jax_resize`."""
    return jax.lax.transpose(jax_resize(x, call.shape, call.method, call.antialias), call.order)


RULES = (replace_image_resize,)
