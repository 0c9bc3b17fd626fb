"""Chains of post-ops between any dtypes, on extreme values, whose results are exactly specified."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.core.casting import is_float, saturating_cast
from tests.jaxops.codegen.test_post_op_emitter import BINARY, BITWISE, TYPES, extremes
from tests.jaxops.resizing.kernels.problems import post_ops_of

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


def with_extremes(draw, shape):
    dtype = draw.one_of(*TYPES)
    special = draw.rng.choice(extremes(dtype), shape)
    return np.where(draw.rng.random(shape) < 0.5, special, draw.array(shape, dtype))


class ExactChain:
    """For data of this shape and dtype. It needs 64-bit types."""

    def __init__(self, draw, shape, dtype):
        self.operands = [with_extremes(draw, draw.broadcast(shape)) for _ in range(draw.integer(0, 3))]
        dtypes = [dtype, *(each.dtype for each in self.operands)]
        self._steps = []
        for _ in range(draw.integer(1, 6)):
            self._steps.append((_step(draw, dtype), draw.integer(0, len(self.operands))))
            self.post_ops = post_ops_of(self._apply, *dtypes)
            dtype = self.post_ops.dtype
        steps = [(each.primitive, each.arguments, each.dtype.name) for each in self.post_ops.steps]
        draw.note(data=(shape, dtypes[0]), steps=steps)
        draw.note(operands=[(each.shape, each.dtype.name) for each in self.operands])

    def _apply(self, *arrays):
        y = arrays[0]
        for step, operand in self._steps:
            y = step(y, arrays[operand])
        return y

    def check(self, actual, data):
        """XLA runs one op at a time, so that it cannot contract or regroup them."""
        expected = self._apply(*map(jnp.asarray, np.broadcast_arrays(data, *self.operands)))
        assert actual.dtype == expected.dtype
        if is_float(actual.dtype):  # XLA flushes subnormal numbers
            atol = float(jnp.finfo(actual.dtype).tiny)
            np.testing.assert_allclose(np.float64(actual), np.float64(expected), rtol=0, atol=atol)
        else:
            np.testing.assert_array_equal(actual, expected)
