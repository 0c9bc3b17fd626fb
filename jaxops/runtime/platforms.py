"""Where generated kernels can run."""

import functools
import logging

from jaxops.codegen.targets import host_target
from jaxops.runtime import ffi_layout
from jaxops.runtime.cuda import driver
from layouts import jax_compat
from layouts.jax_compat import backends

KERNEL_PLATFORMS = ("cpu", "cuda")
# Leaves room for the result, a layer's second weights and an operand of its loads.
MAX_INPUTS = ffi_layout.MAX_BUFFERS - 3


def why_unavailable(platform: str) -> str | None:
    """Why no kernel runs on this platform of this machine, if none does."""
    platform = backend_of(platform)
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
    if not platform:
        return "its platform has no kernels"
    if jax_compat.is_exporting(ctx):
        return "an exported program cannot call generated code"
    if jax_compat.is_offloaded(ctx, platform):
        return "compute_on moves it off the program's platform"
    return None


def backend_of(platform: str) -> str:
    """JAX's devices say "gpu" whoever made them. The name of their backend tells CUDA from ROCm."""
    if platform != "gpu":
        return platform
    return next((name for name, backend in backends().items() if backend.platform == "gpu"), "cuda")


@functools.cache
def _warn_once(reason: str) -> str:
    logging.getLogger(__name__).warning("jaxops runs its slower, plain JAX definitions: %s", reason)
    return reason
