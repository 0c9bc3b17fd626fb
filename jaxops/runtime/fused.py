"""The `fused` equation: elementwise loads, an anchor, and elementwise post-ops, as one kernel.

Its derivatives are those of its steps. The pass puts any custom rule around it.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxops.codegen.post_op_emitter import why_no_code
from jaxops.core.derivatives import jvp_of, transpose_of
from jaxops.core.post_ops import PostOps
from jaxops.runtime.ffi_target import Keep
from jaxops.runtime.op import Call, Op, Shards, register
from jaxops.runtime.platforms import MAX_INPUTS
from jaxops.runtime.sharding import Spread
from layouts import jax_compat
from layouts.jax_compat import ShapedArray


class Anchor(ABC):
    """The part of a fused op that may mix elements. It is hashable, and owns the op's kernel."""

    @property
    def weight_count(self) -> int:
        return 0

    @abstractmethod
    def result_type(self, data: ShapedArray) -> ShapedArray: ...

    @abstractmethod
    def apply(self, data: jax.Array, *weights: jax.Array, platform: str) -> jax.Array:
        """The definition."""

    def differentiable(self, data: jax.Array, *weights: jax.Array, backend: str) -> jax.Array:
        """The same, in the form that `grad` and `vmap` should see."""
        return self.apply(data, *weights, platform="")

    def why_no_kernel(self, call: Call) -> str | None:
        return None

    def shards(self, op: Fused, call: Call, spread: Spread) -> Shards | str:
        return Op.shards(op, call, spread)

    @abstractmethod
    def kernel(self, op: Fused, keep: Keep, platform: str, *arrays: jax.Array) -> jax.Array: ...

    def mapped(self, op: Fused, arrays: Sequence[Any], axes: Sequence[int | None]) -> jax.Array | None:
        """`vmap` of the op as another fused op, with the new axis first, if it can be one."""
        return None


class Arguments(NamedTuple):
    """A fused op's arguments, or something about each, by role. Operands broadcast as in NumPy."""

    data: Any
    weights: Sequence[Any]
    load_operands: Sequence[Any]  # against the data
    operands: Sequence[Any]  # against the result

    def flat(self) -> list[Any]:
        return [self.data, *self.weights, *self.load_operands, *self.operands]


@dataclass(frozen=True, repr=False)
class Fused(Op):
    anchor: Anchor
    post_ops: PostOps
    loads: PostOps | None = None
    backend: str = "auto"

    def __repr__(self) -> str:
        return " ".join(str(each) for each in (self.loads, self.anchor, self.post_ops) if each)

    def __call__(self, *arrays: Any) -> jax.Array:
        return fused_p.bind(*arrays, op=self)

    def by_role(self, arguments: Sequence[Any]) -> Arguments:
        loads = 1 + self.anchor.weight_count
        operands = loads + (len(self.loads.input_dtypes) - 1 if self.loads else 0)
        return Arguments(arguments[0], arguments[1:loads], arguments[loads:operands], arguments[operands:])

    def definition(self, platform: str = "") -> Callable[..., jax.Array]:
        def definition(*arrays: jax.Array) -> jax.Array:
            # The user's settings are for the user's code. Wide sums and run-time tables need 64 bits.
            with (
                jax.enable_x64(True),
                jax.numpy_dtype_promotion("standard"),
                jax.numpy_rank_promotion("allow"),
            ):
                anchor = functools.partial(self.anchor.apply, platform=platform)
                return self._around(anchor, arrays, on_gpu=platform == "cuda")

        return definition

    def unfused(self, *arrays: jax.Array) -> jax.Array:
        return self._around(functools.partial(self.anchor.differentiable, backend=self.backend), arrays)

    def _around(self, anchor: Callable[..., jax.Array], arrays: Any, on_gpu: bool = False) -> jax.Array:
        data, weights, load_operands, operands = self.by_role(arrays)
        if self.loads:
            data = self.loads(data, *load_operands, on_gpu=on_gpu)
        return self.post_ops(anchor(data, *weights), *operands, on_gpu=on_gpu)

    def why_no_kernel(self, call: Call) -> str | None:
        return self.anchor.why_no_kernel(call) or why_not_post_op(self.post_ops)

    def shards(self, call: Call, spread: Spread) -> Shards | str:
        return self.anchor.shards(self, call, spread)

    def kernel(self, keep: Keep, platform: str, *arrays: jax.Array) -> jax.Array:
        return self.anchor.kernel(self, keep, platform, *arrays)


@jax_compat.cached(1024)
def why_not_post_op(post_ops: PostOps) -> str | None:
    """Why kernels cannot apply these steps, if they cannot."""
    if len(post_ops.input_dtypes) > MAX_INPUTS:
        return f"a kernel reads at most {MAX_INPUTS} arrays"
    return why_no_code(post_ops)


def _result_type(*types: ShapedArray, op: Fused) -> ShapedArray:
    if any(not each.sharding.mesh.empty for each in types):
        return jax.make_jaxpr(op.unfused)(*types).out_avals[0].update(weak_type=False)
    return op.anchor.result_type(types[0]).update(dtype=op.post_ops.dtype)


@jax_compat.cached(1024)
def _jitted(op: Fused) -> Callable[..., jax.Array]:
    return jax.jit(functools.partial(fused_p.bind, op=op))


def _batch(arrays: Any, axes: Any, *, op: Fused) -> tuple[jax.Array, int]:
    # If the data is the same for all, so is the anchor's result, which fusing would repeat.
    result = None if axes[0] is None else op.anchor.mapped(op, arrays, axes)
    return jax.vmap(op.unfused, tuple(axes))(*arrays) if result is None else result, 0


fused_p = jax_compat.define_primitive(
    "fused",
    abstract_eval=_result_type,
    impl=lambda *arrays, op: _jitted(op)(*arrays),
    batch=_batch,
    jvp=lambda primals, tangents, *, op: jvp_of(op.unfused, primals, tangents),
    transpose=lambda cotangent, *arrays, op: transpose_of(op.unfused, cotangent, arrays),
)
register(fused_p, lambda op: op)
