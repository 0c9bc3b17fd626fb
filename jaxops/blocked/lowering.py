"""Chooses between a kernel and XLA for each reorder, and each elementwise op.

XLA is slow at transposing, at loops over 16 or 32 lanes and at exact rounding, but it runs a whole chain of
ops in one pass. So consecutive elementwise ops share one kernel, and a chain that would take more than two
passes goes to XLA.
"""

import logging
import math
from collections.abc import Sequence
from typing import Any

import jax

from jaxops.blocked.producers import (
    Call,
    Step,
    absorbing,
    is_in_memory,
    kernel_call,
    lower_call,
    tagged_steps,
)
from jaxops.codegen.targets import Target, host_target
from jaxops.codegen.values import DTYPES
from jaxops.core.backends import current_backend
from jaxops.core.casting import is_float
from jaxops.core.post_ops import NotElementwise, PostOps
from jaxops.elementwise.activations import Activation
from jaxops.elementwise.arithmetic import Arithmetic
from jaxops.elementwise.kernel import elementwise_kernel, inner_length
from jaxops.elementwise.op import MAX_FAST_LANES, Op
from jaxops.elementwise.primitive import elementwise_p
from jaxops.elementwise.reals import opaque
from jaxops.reordering.boxes import boxes
from jaxops.reordering.kernel import reorder_kernel
from jaxops.resizing.lowering import why_not_post_op
from jaxops.runtime import platforms
from jaxops.runtime.cpu import calls
from layouts import Layout, jax_compat
from layouts.jax_compat import LoweringContext
from layouts.primitive import definition, reorder_p, use_backend_setting

MIN_ELEMENTS = 2**15
# Each op of a chain compiles a kernel that the next one replaces, so these two bound the time to compile.
_MAX_STEPS = 200
_MAX_KERNELS = 48


def register() -> None:
    use_backend_setting(current_backend)
    # JAX would lower a cacheable rule apart from its operands' producers.
    jax_compat.register_lowering(reorder_p, _lower_reorder, "cpu", cacheable=False)
    jax_compat.register_lowering(elementwise_p, _lower_elementwise, "cpu", cacheable=False)


def _lower_reorder(
    ctx: LoweringContext, data: Any, *, source: Layout, target: Layout, shape: tuple[Any, ...], backend: str
) -> Any:
    call = Call(Step(definition(source, target, shape), tuple(ctx.avals_in), True), (data,))  # type: ignore[arg-type]
    (aval,) = call.step.types
    if reason := _why_no_kernel(ctx, call, backend):
        return _lower_plain(ctx, call, reason)
    copies = boxes(source, target, shape, math.prod(aval.shape[: -len(source.physical_axes)]))
    if (
        len(copies) == len(copies[0].digits) == copies[0].digits[0].source_stride == 1
        and aval.size == _result_type(ctx).size
    ):
        return _lower_plain(ctx, call, "no element moves")
    producer = kernel_call(ctx, data)
    if producer and (producer.step.is_reorder or _reorders_read(ctx, producer)):
        return _lower_plain(ctx, call, "XLA can merge it with an earlier reorder")
    return _lower_kernel(ctx, call, reorder_kernel(copies, aval.dtype.itemsize, _host()))


def _lower_elementwise(ctx: LoweringContext, *operands: Any, op: Op) -> Any:
    call = Call(Step(op.definition(), tuple(ctx.avals_in), False), operands)  # type: ignore[arg-type]
    if reason := _why_no_kernel(ctx, call, op.backend):
        return _lower_plain(ctx, call, reason)
    if not _is_slow_in_xla(op):
        return _lower_plain(ctx, _on_fast_path(ctx, call), "XLA's own loop is as fast")
    producers = _large_producers(ctx, call)
    chain = absorbing(call, [None if each and each.step.is_reorder else each for each in producers])
    if _reorders_read(ctx, chain) > 1:
        return _lower_plain(ctx, call, "XLA can fuse it with the reorders of its operands")
    try:
        post_ops = PostOps.from_jaxpr(jax.make_jaxpr(chain.step.function)(*chain.step.types))
    except NotElementwise as error:
        return _lower_plain(ctx, call, str(error))
    if len(post_ops.steps) > _MAX_STEPS or len(tagged_steps(ctx)) >= _MAX_KERNELS:
        return _lower_plain(ctx, call, "the chain of ops is too long")
    if reason := why_not_post_op(post_ops):
        return _lower_plain(ctx, call, reason)
    shapes = [aval.shape for aval in chain.step.types]
    if inner_length(shapes) <= MAX_FAST_LANES:
        return _lower_plain(ctx, call, "an operand changes along a short last axis")
    return _lower_kernel(ctx, chain, elementwise_kernel(post_ops, shapes, _host()))


def _is_slow_in_xla(op: Op) -> bool:
    if op.has_wide_blocks:
        return True
    if isinstance(op.function, Activation) and op.function.bounds and op.input_params == (op.output_params,):
        return False
    is_scaled = isinstance(op.function, Arithmetic) and op.function.scale != 1 and op.dtype.kind in "iu"
    return is_scaled or op.output_params is not None or op.name == "fake_quantize"


def _on_fast_path(ctx: LoweringContext, call: Call) -> Call:
    """XLA has a slower code path for fusions of only simple float ops. A bitcast keeps them off it."""
    pairs = enumerate(zip(call.step.types, _large(ctx, call), strict=True))
    first = next((index for index, (aval, is_large) in pairs if is_large and is_float(aval.dtype)), None)

    def function(*arrays: jax.Array) -> jax.Array:
        return call.step.function(*(opaque(x, like=x) if i == first else x for i, x in enumerate(arrays)))

    return call._replace(step=call.step._replace(function=function))


def _why_no_kernel(ctx: LoweringContext, call: Call, backend: str) -> str | None:
    types = (*call.step.types, _result_type(ctx))
    if backend == "xla":
        return 'the backend is set to "xla"'
    if reason := platforms.why_not_here(ctx, "cpu") or platforms.why_unavailable("cpu"):
        return reason
    if jax_compat.is_partitioned(ctx):
        return "XLA splits it over several devices"
    if any(jax.export.is_symbolic_dim(length) for aval in types for length in aval.shape):
        return "the shape is symbolic"
    if not DTYPES.issuperset(aval.dtype for aval in types):
        return "kernels have no code for its dtype"
    if max(aval.size for aval in types) < MIN_ELEMENTS or not types[-1].size:
        return "the array is too small to repay compiling a kernel"
    if not all(
        is_in_memory(value)
        for value, is_large in zip(call.operands, _large(ctx, call), strict=True)
        if is_large
    ):
        return "XLA can fuse it with the op that computes its operand"
    return None


def _large(ctx: LoweringContext, call: Call) -> list[bool]:
    """Which operands take a pass over memory, as opposed to being broadcast."""
    return [call.step.is_reorder or aval.shape == _result_type(ctx).shape for aval in call.step.types]


def _large_producers(ctx: LoweringContext, call: Call) -> Sequence[Call | None]:
    pairs = zip(call.operands, _large(ctx, call), strict=True)
    return [kernel_call(ctx, value) if is_large else None for value, is_large in pairs]


def _reorders_read(ctx: LoweringContext, call: Call) -> int:
    return sum(each.step.is_reorder for value in call.operands if (each := kernel_call(ctx, value)))


def _lower_kernel(ctx: LoweringContext, call: Call, kernel: calls.Kernel) -> Any:
    result = jax.ShapeDtypeStruct(_result_type(ctx).shape, _result_type(ctx).dtype)
    return lower_call(ctx, call, lambda *arrays: calls.call(jax_compat.keeper(ctx), kernel, result, *arrays))


def _lower_plain(ctx: LoweringContext, call: Call, reason: str) -> Any:
    logging.getLogger(__name__).debug("jaxops: %s runs as plain JAX, since %s", ctx.primitive, reason)
    # XLA gets the whole chain: at most a reorder and an elementwise kernel lie behind each operand.
    for _ in range(2 if tagged_steps(ctx) else 0):
        call = absorbing(call, [kernel_call(ctx, value) for value in call.operands])
    return lower_call(ctx, call)


def _result_type(ctx: LoweringContext) -> Any:
    return ctx.avals_out[0]


def _host() -> Target:
    target = host_target()
    assert target is not None
    return target
