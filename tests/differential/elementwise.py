"""Elementwise kernels against XLA, one op at a time, and reorders against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import layouts
from jaxops.casting import is_float, saturating_cast
from jaxops.fusion.post_ops import PostOps
from jaxops.kernels.cpu import runtime
from jaxops.kernels.cpu.elementwise import elementwise_kernel
from jaxops.kernels.cpu.targets import host_target
from tests.jaxops.kernels import test_reorder
from tests.jaxops.kernels.guarded import run_guarded
from tests.jaxops.kernels.test_post_op_emitter import BINARY, BITWISE, TYPES, extremes
from tests.layouts.oracle import FLAT, VOLUMES, physical

_NUMBERS = (lax.neg, jnp.abs, lax.sign, lax.square)
_FLOATS = (lax.floor, lax.ceil, lax.round, jnp.round, lax.is_finite)
_INTEGERS = (lax.bitwise_not, lax.clz, lax.population_count)


def _step(draw, dtype):
    """A function of a value of `dtype` and another array, whose result is exactly specified."""
    other = jnp.dtype(draw.one_of(*TYPES))
    if draw.chance(0.3):
        return draw.one_of(lambda y, _: y.astype(other), lambda y, _: saturating_cast(y, other))
    if dtype == np.bool_:
        return draw.one_of(lambda y, x: jnp.where(y, x, ~y), jnp.logical_xor, jnp.logical_and)
    if draw.chance(0.3):
        unary = draw.one_of(*_NUMBERS, *(_FLOATS if is_float(dtype) else _INTEGERS))
        return lambda y, _: unary(y)
    binary = draw.one_of(
        *BINARY[:6], *BINARY, *([] if is_float(dtype) else [*BITWISE, lax.shift_right_arithmetic])
    )
    return draw.one_of(lambda y, x: binary(y, x.astype(dtype)), lambda y, x: binary(x.astype(dtype), y))


@jax.enable_x64(True)
def any_chain(draw):
    shape = draw.shape(draw.integer(1, 6), draw.one_of(100, 10_000, 1_000_000))
    inputs = []
    for each in [shape, *(draw.broadcast(shape) for _ in range(draw.integer(0, 3)))]:
        dtype = draw.one_of(*TYPES)
        special = draw.rng.choice(extremes(dtype), each)
        inputs.append(np.where(draw.rng.random(each) < 0.5, special, draw.array(each, dtype)))
    steps, dtype = [], inputs[0].dtype
    for _ in range(draw.integer(1, 6)):
        steps.append((_step(draw, dtype), draw.integer(0, len(inputs) - 1)))
        types = (jax.ShapeDtypeStruct((), each) for each in (dtype, inputs[steps[-1][1]].dtype))
        dtype = jax.eval_shape(steps[-1][0], *types).dtype

    def chain(*arrays):
        y = arrays[0]
        for step, operand in steps:
            y = step(y, arrays[operand])
        return y

    post_ops = PostOps.from_function(chain, *(each.dtype for each in inputs))
    draw.note(inputs=[(each.shape, each.dtype.name) for each in inputs], steps=post_ops.steps)
    kernel = elementwise_kernel(post_ops, [each.shape for each in inputs], host_target())
    if draw.chance():
        actual = run_guarded(kernel, shape, dtype, *inputs)
    else:
        actual = jax.jit(lambda *arrays: runtime.call(kernel, jax.ShapeDtypeStruct(shape, dtype), *arrays))(
            *inputs
        )
    expected = chain(*(jnp.asarray(np.broadcast_to(each, shape)) for each in inputs))
    if is_float(dtype):  # XLA flushes subnormal numbers
        atol = float(jnp.finfo(dtype).tiny)
        np.testing.assert_allclose(np.float64(actual), np.float64(expected), rtol=0, atol=atol)
    else:
        np.testing.assert_array_equal(actual, expected)


def any_reorder(draw):
    names = draw.one_of(FLAT, FLAT, VOLUMES)
    source, target = draw.one_of(*names), draw.one_of(*names)
    shape = draw.shape(4 + (names is VOLUMES), draw.one_of(1000, 30_000, 500_000))
    draw.note(source=source, target=target, shape=shape)
    if draw.chance(0.6):
        test_reorder.check(source, target, shape, draw.integer(1, 2), draw.one_of(1, 2, 4, 8), host_target())
        return
    x = draw.array(shape, draw.one_of("uint8", "int16", "float32"))
    packed = layouts.pack(x, source, "bfzyx" if names is VOLUMES else "bfyx")
    np.testing.assert_array_equal(layouts.reorder(packed, target).data, physical(x, target), strict=True)
