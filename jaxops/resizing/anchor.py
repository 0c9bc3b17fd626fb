"""A resize as the anchor of a fused op. A bare resize lowers as one with no post-ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.codegen.targets import usable_target
from jaxops.codegen.values import DTYPES
from jaxops.core.post_ops import PostOps
from jaxops.resizing import definition
from jaxops.resizing.kernels.cpu.kernel import resize_kernel
from jaxops.resizing.kernels.cuda.kernel import write_kernel
from jaxops.resizing.kernels.cuda.launches import launches
from jaxops.resizing.kernels.problem import Problem
from jaxops.resizing.primitive import resize_p, resized_type
from jaxops.resizing.resampling import Resampling
from jaxops.runtime.cpu import calls as cpu_calls
from jaxops.runtime.cuda import calls as cuda_calls
from jaxops.runtime.cuda import driver
from jaxops.runtime.ffi_target import Keep
from jaxops.runtime.fused import Anchor, Fused
from jaxops.runtime.op import Call, Shards, register
from jaxops.runtime.sharding import Spread, broadcast_spec
from layouts import jax_compat
from layouts.backends import current_backend
from layouts.jax_compat import ShapedArray


@dataclass(frozen=True, repr=False)
class Resize(Anchor):
    """Its only loads are those that `resampling` states."""

    resampling: Resampling

    def __repr__(self) -> str:
        return f"resize {self.resampling}"

    def result_type(self, data: ShapedArray) -> ShapedArray:
        return resized_type(data, resampling=self.resampling)

    def apply(self, data: jax.Array, *weights: jax.Array, platform: str) -> jax.Array:
        return definition.resample(data, self.resampling)

    def differentiable(self, data: jax.Array, *weights: jax.Array, backend: str) -> jax.Array:
        return resize_p.bind(data, resampling=self.resampling, backend=backend)

    def why_no_kernel(self, call: Call) -> str | None:
        if not self.resampling.passes:
            return "no axis is resized"
        dtype = call.types[0].dtype
        return None if dtype in DTYPES else f"kernels have no code for dtype {dtype}"

    def shards(self, op: Fused, call: Call, spread: Spread) -> Shards | str:
        free = set(range(call.result.ndim)) - {each.axis for each in self.resampling.passes}
        spec = spread.spec_for(call.result.shape, call.result.sharding.spec, free)
        if isinstance(spec, str):
            return spec
        return Shards(op, [broadcast_spec(each.shape, spec) for each in call.types], spec)

    def kernel(self, op: Fused, keep: Keep, platform: str, *arrays: jax.Array) -> jax.Array:
        x, *operands = arrays
        run = _on_cpu if platform == "cpu" else _on_gpu
        shapes = [each.shape for each in operands]
        with jax.enable_x64(True):
            for problem in Problem.chain(x.shape, x.dtype, self.resampling, op.post_ops, shapes):
                x = run(keep, problem, x, operands)
        return x

    def mapped(self, op: Fused, arrays: Sequence[Any], axes: Sequence[int | None]) -> jax.Array:
        return replace(op, anchor=Resize(self.resampling.batched()))(*jax_compat.aligned(arrays, axes))


def resize_then(
    post_ops: Callable[..., jax.Array], x: jax.Array, *operands: Any, resampling: Resampling
) -> jax.Array:
    """`post_ops(resize(x), *operands)` as one equation."""
    anchor = Resize(resampling)
    steps = PostOps.from_jaxpr(jax.make_jaxpr(post_ops)(anchor.result_type(jax.typeof(x)), *operands))
    return Fused(anchor, steps, backend=current_backend())(x, *operands)


def _on_cpu(keep: Keep, problem: Problem, x: jax.Array, operands: list[jax.Array]) -> jax.Array:
    return cpu_calls.call(keep, resize_kernel(problem, usable_target()), *_arguments(problem, x, operands))


def _on_gpu(keep: Keep, problem: Problem, x: jax.Array, operands: list[jax.Array]) -> jax.Array:
    gpu = driver.gpu_or_reason()
    assert not isinstance(gpu, str)
    for plan in launches(problem, gpu):
        x = cuda_calls.call(keep, write_kernel(plan, gpu), *_arguments(plan.problem, x, operands))
    return x


def _arguments(problem: Problem, x: jax.Array, operands: list[jax.Array]) -> tuple[Any, ...]:
    """The type of the result, and then the inputs."""
    result = jax.ShapeDtypeStruct(problem.output_shape, problem.post_ops.dtype)
    return result, x, *map(jnp.broadcast_to, operands, problem.operand_shapes)


def _bare(resampling: Resampling, backend: str) -> Fused:
    return Fused(Resize(resampling), PostOps((resampling.dtype,)), backend=backend)


register(resize_p, _bare)
