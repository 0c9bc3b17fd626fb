"""`Op`, and the one choice between an op's kernel and its definition. Lowering and `explain` both make it."""

from __future__ import annotations

import functools
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax

from jaxops.runtime import platforms
from jaxops.runtime.ffi_target import Keep
from jaxops.runtime.sharding import Spec, Spread
from layouts import jax_compat
from layouts.jax_compat import JaxprEqn, LoweringContext, Primitive, ShapedArray

PLANNED = "planned"  # as a backend: `optimize` has seen the op's neighbours, and it keeps its kernel
NOT_NEEDED = "XLA's own code is as fast"
MIN_ELEMENTS = 2**15  # for an op that only passes over memory to repay compiling a kernel


class Call(NamedTuple):
    """What is known about one use of an op when its kernel is chosen."""

    types: Sequence[ShapedArray]
    result: ShapedArray
    platform: str
    spread: Spread | None = None  # if XLA may split it over devices
    follows_xla: bool = False  # whether XLA computes a large operand in a loop that the op could join


class Shards(NamedTuple):
    """What each device runs, and how the arguments and the result are split."""

    op: Op
    specs: Sequence[Spec]
    result: Spec


class Op(ABC):
    """The hashable description of one equation."""

    backend: str
    can_join_xla: ClassVar[bool] = False  # whether its definition is one pass, which XLA fuses with others

    @abstractmethod
    def definition(self, platform: str = "") -> Callable[..., jax.Array]:
        """The op's meaning in plain JAX, in the form that suits XLA on this platform."""

    @abstractmethod
    def why_no_kernel(self, call: Call) -> str | None:
        """The reasons that are the op's own, such as `NOT_NEEDED`."""

    def shards(self, call: Call, spread: Spread) -> Shards | str:
        """How kernels share the op between devices, or why they cannot."""
        return "XLA splits it over several devices"

    @abstractmethod
    def kernel(self, keep: Keep, platform: str, *arrays: jax.Array) -> jax.Array:
        """Generates the kernel for these arrays, and calls it."""


def why_definition(op: Op, call: Call) -> str | None:
    """Why the definition runs, or None if the kernel does."""
    shapes = [each.shape for each in (*call.types, call.result)]
    if (own := op.why_no_kernel(call)) == NOT_NEEDED:
        return own
    if op.backend == "xla":
        return 'the backend is set to "xla"'
    if reason := platforms.why_unavailable(call.platform):
        return reason
    if any(jax.export.is_symbolic_dim(length) for shape in shapes for length in shape):
        return "the shape is symbolic"
    if any(0 in shape for shape in shapes):
        return "the array is empty"
    if call.follows_xla and op.can_join_xla and op.backend != PLANNED:
        return "XLA can fuse it with the op that computes its operand"
    if own or not call.spread:
        return own
    shards = op.shards(call, call.spread)
    return shards if isinstance(shards, str) else None


def is_small(call: Call) -> bool:
    sizes = [each.size for each in (*call.types, call.result)]
    return all(isinstance(size, int) and size < MIN_ELEMENTS for size in sizes)


def _is_large(size: Any) -> bool:
    return isinstance(size, int) and size >= MIN_ELEMENTS


_READERS: dict[Primitive, Callable[..., Op]] = {}


def register(primitive: Primitive, read: Callable[..., Op], can_join_xla: bool = False) -> None:
    """Lowers `primitive` as the op that `read(**params)` gives."""
    _READERS[primitive] = read
    jax_compat.register_lowering(primitive, functools.partial(_lower, read, ""))
    for platform in platforms.KERNEL_PLATFORMS:
        lower = functools.partial(_lower, read, platform)
        # JAX lowers a cacheable rule apart from the ops that compute its operands.
        jax_compat.register_lowering(primitive, lower, platform, cacheable=not can_join_xla)


def op_of(eqn: JaxprEqn) -> Op | None:
    read = _READERS.get(eqn.primitive)
    return read(**eqn.params) if read else None


def _lower(read: Callable[..., Op], platform: str, ctx: LoweringContext, *args: Any, **params: Any) -> Any:
    types: Any = ctx.avals_in
    op, call = read(**params), Call(types, ctx.avals_out[0], platform)
    if platform and op.why_no_kernel(call) != NOT_NEEDED:  # Reading the shardings takes time.
        large = (value for value, each in zip(args, types, strict=True) if _is_large(each.size))
        follows_xla = not all(map(jax_compat.is_in_memory, large))
        call = call._replace(spread=Spread.at_lowering(ctx), follows_xla=follows_xla)
    function = op.definition(platform)
    if reason := platforms.why_not_here(ctx, platform) or why_definition(op, call):
        logging.getLogger(__name__).debug("jaxops: %s runs as plain JAX, since %s", op, reason)
    elif call.spread and isinstance(shards := op.shards(call, call.spread), Shards):
        kernel = functools.partial(shards.op.kernel, jax_compat.keeper(ctx), platform)
        function = call.spread.on_each_shard(kernel, shards.specs, shards.result)
    else:
        function = functools.partial(op.kernel, jax_compat.keeper(ctx), platform)
    return jax_compat.lower_function(ctx, function, *args)
