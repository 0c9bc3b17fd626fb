"""Max and min pooling of narrow integers.

XLA's CPU loop for overlapping windows is slower on bytes than on floats. A maximum of strided slices is
vectorized, and many times faster than either.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

_MAX_TAPS = 32

# Along one axis: the window's length, stride, padding before and after, and dilation.
Window = tuple[int, int, tuple[int, int], int]


@functools.partial(jax.jit, static_argnames=("windows", "takes_max"))
def integer_pool(x: jax.Array, windows: Sequence[Window], takes_max: bool) -> jax.Array:
    limits, combine = np.iinfo(x.dtype), jax.lax.max if takes_max else jax.lax.min
    identity = np.asarray(limits.min if takes_max else limits.max, x.dtype)
    lengths, strides, padding, dilation = zip(*windows, strict=True)

    def whole(x: jax.Array) -> jax.Array:
        return jax.lax.reduce_window(x, identity, combine, lengths, strides, padding, None, dilation)

    def by_slices(x: jax.Array) -> jax.Array:
        for axis, (length, stride, pads, gap) in enumerate(windows):
            if (length, stride, *pads) == (1, 1, 0, 0):
                continue
            config: Any = [(*pads, 0) if each == axis else (0, 0, 0) for each in range(x.ndim)]
            # XLA would otherwise redo the op before for every tap.
            x = jax.lax.optimization_barrier(jax.lax.pad(x, identity, config))
            span = x.shape[axis] - (length - 1) * gap
            starts = (tap * gap for tap in range(length))
            taps = (jax.lax.slice_in_dim(x, start, start + span, stride, axis) for start in starts)
            x = functools.reduce(combine, taps)
        return x

    is_known = all(isinstance(each, int) for each in (*x.shape, *lengths))
    if not is_known or max(lengths) > _MAX_TAPS or not jax.eval_shape(whole, x).size:
        return whole(x)
    return jax.lax.platform_dependent(x, cpu=by_slices, default=whole)
