"""Elementwise kernels against XLA, one op at a time, and reorders against NumPy."""

import jax
import numpy as np

import layouts
from jaxops.codegen.targets import host_target
from jaxops.elementwise.kernel import elementwise_kernel
from jaxops.runtime.cpu import calls
from tests.differential.chains import ExactChain, with_extremes
from tests.jaxops.reordering import test_kernel
from tests.jaxops.runtime.guarded import run_guarded
from tests.layouts.oracle import FLAT, VOLUMES, physical


@jax.enable_x64(True)
def any_chain(draw):
    x = with_extremes(draw, draw.shape(draw.integer(1, 6), draw.one_of(100, 10_000, 1_000_000)))
    chain = ExactChain(draw, x.shape, x.dtype)
    inputs, result = [x, *chain.operands], jax.ShapeDtypeStruct(x.shape, chain.post_ops.dtype)
    kernel = elementwise_kernel(chain.post_ops, [each.shape for each in inputs], host_target())
    if draw.chance():
        chain.check(run_guarded(kernel, result.shape, result.dtype, *inputs), x)
    else:
        keep = [].append
        chain.check(jax.jit(lambda *arrays: calls.call(keep, kernel, result, *arrays))(*inputs), x)


def any_reorder(draw):
    names = draw.one_of(FLAT, FLAT, VOLUMES)
    source, target = draw.one_of(*names), draw.one_of(*names)
    shape = draw.shape(4 + (names is VOLUMES), draw.one_of(1000, 30_000, 500_000))
    draw.note(source=source, target=target, shape=shape)
    if draw.chance(0.6):
        test_kernel.check(source, target, shape, draw.integer(1, 2), draw.one_of(1, 2, 4, 8), host_target())
        return
    x = draw.array(shape, draw.one_of("uint8", "int16", "float32"))
    packed = layouts.pack(x, source, "bfzyx" if names is VOLUMES else "bfyx")
    np.testing.assert_array_equal(layouts.reorder(packed, target).data, physical(x, target), strict=True)
