"""Lets a lowering rule see what produced its operands, and take over the work of an earlier kernel.

XLA cannot fuse across a kernel. So each call of one is tagged with its meaning in plain JAX, and a later rule
may start again from that call's operands. XLA drops the call if nothing else uses its result.
A tag refers to no values, so it stays right when JAX copies the call.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.mlir import ir

from layouts import jax_compat
from layouts.jax_compat import LoweringContext, ShapedArray

_TAG = "jaxops.step"
_CALL = "stablehlo.custom_call"
# XLA writes the results of these to memory, whatever reads them.
_UNFUSED = frozenset({_CALL, "stablehlo.convolution", "stablehlo.dot_general", "stablehlo.while"})


class Step(NamedTuple):
    """A function in plain JAX, and the types of its operands."""

    function: Callable[..., jax.Array]
    types: tuple[ShapedArray, ...]
    is_reorder: bool


class Call(NamedTuple):
    step: Step
    operands: tuple[ir.Value, ...]


def tagged_steps(ctx: LoweringContext) -> list[Step]:
    """Those of the module that is being lowered."""
    return ctx.module_context.cached_primitive_lowerings.setdefault(_TAG, [])


def lower_call(ctx: LoweringContext, call: Call, kernel: Callable[..., jax.Array] | None = None) -> Any:
    """Lowers `call` as plain JAX, or as a `kernel` whose last operands are those of the call."""
    function = kernel or call.step.function
    results = jax_compat.lower_function(ctx.replace(avals_in=call.step.types), function, *call.operands)
    producer = _producer(results[0])
    if (
        kernel
        and producer
        and producer.name == _CALL
        and _last_operands(producer, call.step) == call.operands
    ):
        steps = tagged_steps(ctx)
        producer.attributes[_TAG] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), len(steps))
        steps.append(call.step)
    return results


def kernel_call(ctx: LoweringContext, value: ir.Value) -> Call | None:
    """The tagged call that produced `value`, if one did."""
    producer = _producer(value)
    if producer is None or _TAG not in producer.attributes:
        return None
    step = tagged_steps(ctx)[ir.IntegerAttr(producer.attributes[_TAG]).value]
    return Call(step, _last_operands(producer, step))


def is_in_memory(value: ir.Value) -> bool:
    """Whether XLA would read `value` from memory too, as opposed to computing it on the way."""
    while (producer := _producer(value)) and producer.name == "stablehlo.reshape":
        value = producer.operands[0]
    return producer is None or producer.name in _UNFUSED


def absorbing(call: Call, producers: Sequence[Call | None]) -> Call:
    """`call`, extended to compute each operand that has an entry in `producers`."""
    if not any(producers):
        return call
    types: dict[ir.Value, ShapedArray] = {}
    for value, aval, producer in zip(call.operands, call.step.types, producers, strict=True):
        types.update(
            zip(producer.operands, producer.step.types, strict=True) if producer else [(value, aval)]
        )
    places = {value: place for place, value in enumerate(types)}
    sources = [
        (producer.step.function, tuple(places[each] for each in producer.operands))
        if producer
        else (None, (places[value],))
        for value, producer in zip(call.operands, producers, strict=True)
    ]
    last = call.step.function

    def function(*arrays: jax.Array) -> jax.Array:
        computed = {}
        for first, reads in dict.fromkeys(sources):
            computed[first, reads] = first(*(arrays[place] for place in reads)) if first else arrays[reads[0]]
        return last(*(computed[source] for source in sources))

    return Call(Step(function, tuple(types.values()), call.step.is_reorder), tuple(types))


def _producer(value: ir.Value) -> Any:
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def _last_operands(producer: Any, step: Step) -> tuple[ir.Value, ...]:
    return tuple(producer.operands)[-len(step.types) :]
