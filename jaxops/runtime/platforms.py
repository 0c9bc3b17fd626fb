"""Where generated kernels can run, and the way in to each platform's generator."""

import functools
import logging

import jax

from jaxops.codegen.targets import host_target
from jaxops.resizing.kernels.cpu.kernel import resize_kernel
from jaxops.resizing.kernels.cuda.kernel import write_kernel
from jaxops.resizing.kernels.cuda.launches import launches
from jaxops.resizing.kernels.problem import Problem
from jaxops.runtime import ffi_layout
from jaxops.runtime.cpu import calls as cpu_runtime
from jaxops.runtime.cuda import calls as cuda_runtime
from jaxops.runtime.cuda import driver
from jaxops.runtime.ffi_target import Keep
from layouts import jax_compat
from layouts.jax_compat import backends

KERNEL_PLATFORMS = ("cpu", "cuda")
MAX_INPUTS = ffi_layout.MAX_BUFFERS - 3  # leaves room for the result, and a layer's scale and second weights


def why_unavailable(platform: str) -> str | None:
    """Why no kernel runs on this platform of this machine, if none does."""
    if platform == "gpu":
        platform = _gpu_platform()
    if platform not in KERNEL_PLATFORMS:
        return f"there are no kernels for the {platform} platform"
    if reason := ffi_layout.why_unknown(ffi_layout.header()):
        return _warn_once(reason)
    if platform == "cuda":
        gpu = driver.gpu_or_reason()
        return _warn_once(gpu) if isinstance(gpu, str) else None
    if host_target() is None:
        return _warn_once("CPU kernels need AVX2 or NEON, on Linux or macOS")
    return None


def why_not_here(ctx: jax_compat.LoweringContext, platform: str) -> str | None:
    """Why the program that JAX is lowering cannot hold a kernel, if it cannot."""
    if jax_compat.is_exporting(ctx):
        return "an exported program cannot call generated code"
    if jax_compat.is_offloaded(ctx, platform):
        return "compute_on moves it off the program's platform"
    return None


def run_resize(keep: Keep, platform: str, problem: Problem, x: jax.Array, *operands: jax.Array) -> jax.Array:
    if platform == "cpu":
        target = host_target()
        assert target is not None
        return cpu_runtime.call(keep, resize_kernel(problem, target), _result_type(problem), x, *operands)
    gpu = driver.gpu_or_reason()
    assert not isinstance(gpu, str)
    for plan in launches(problem, gpu):
        inputs = x, *map(jax.numpy.broadcast_to, operands, plan.problem.operand_shapes)
        x = cuda_runtime.call(keep, write_kernel(plan, gpu), _result_type(plan.problem), *inputs)
    return x


def _gpu_platform() -> str:
    """JAX's devices say "gpu" whoever made them. The name of their backend tells CUDA from ROCm."""
    return next((name for name, backend in backends().items() if backend.platform == "gpu"), "cuda")


def _result_type(problem: Problem) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(problem.output_shape, problem.post_ops.dtype)


@functools.cache
def _warn_once(reason: str) -> str:
    logging.getLogger(__name__).warning("jaxops runs its slower, plain JAX definitions: %s", reason)
    return reason
