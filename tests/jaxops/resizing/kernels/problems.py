"""Kernel problems from raw tap tables, and their results by NumPy."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxops.core.post_ops import PostOps
from jaxops.resizing.kernels.problem import Problem
from jaxops.resizing.resampling import Pass, Resampling, Rounding
from jaxops.resizing.resize import plan_resize
from jaxops.resizing.taps import Sampling, TapTable

each_kind_of_sum = pytest.mark.parametrize(
    ("dtype", "taps", "accumulator", "rounding"),
    [
        ("float32", 3, np.float32, None),
        ("int16", 1, None, None),
        ("uint8", 4, np.int32, Rounding(1, np.dtype(np.uint8))),
        ("uint32", 2, np.float64, Rounding(0, np.dtype(np.uint32))),
    ],
)


def post_ops_of(function, *dtypes):
    with jax.enable_x64(True):
        return PostOps.from_jaxpr(
            jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct((), each) for each in dtypes))
        )


def resize_problem(x, size, axes, mode="linear", antialias=True, backward=False, post_op=None, operands=()):
    """With `backward`, `x` is the cotangent and `size` belongs to the forward pass's input."""
    shape = list(x.shape)
    if backward:
        for axis, length in zip(axes, size, strict=True):
            shape[axis] = length
        size = [x.shape[axis] for axis in axes]
    resampling = plan_resize(tuple(shape), x.dtype, size, None, axes, mode, antialias, False, None)
    return problem_for(x, resampling.transpose(x.dtype) if backward else resampling, post_op, operands)


def loading_problem(x, **load):
    resampling = plan_resize(x.shape, x.dtype, (21, 45), None, (0, 1), "cubic", True, False, np.dtype("f4"))
    return problem_for(x, replace(resampling, **load))


def problem_for(x, resampling, post_op=None, operands=()):
    post_ops = post_ops_of(post_op or (lambda y: y), resampling.dtype, *(a.dtype for a in operands))
    (problem,) = Problem.chain(x.shape, x.dtype, resampling, post_ops, [a.shape for a in operands])
    return problem


def ragged(input_length, output_length, taps, whole):
    """A table that no convention gives: it runs backward and forward, with gaps and empty outputs."""
    rng = np.random.default_rng(input_length)
    first = (np.sin(np.linspace(0, 5, output_length)) + 1) * 0.6 * input_length - 2
    weights = rng.integers(-2, 3, (output_length, taps)).astype(float)
    weights = (weights != 0) * 1.0 if taps == 1 else weights if whole else weights * 0.37
    return TapTable(input_length, first.astype(int), weights)


def ragged_resampling(x, sizes, taps, accumulator, rounding=None):
    passes = tuple(
        Pass(axis, Sampling(ragged, x.shape[axis], length, (taps, rounding is not None)), rounding)
        for axis, length in sizes.items()
    )
    return Resampling(passes, None if accumulator is None else np.dtype(accumulator), x.dtype)


def exact_result(problem, x):
    """Before the cast to the result's dtype."""
    x = (np.asarray(x, np.float64) - problem.zero_point) * problem.gain
    for axis, table, rounding in problem.passes:
        samples = np.moveaxis(x, axis, -1)[..., table.indices]
        with np.errstate(invalid="ignore"):
            x = np.moveaxis(np.where(table.weights != 0, samples * table.weights, 0).sum(axis=-1), -1, axis)
        if rounding:
            x = np.floor(x / 2**rounding.shift + 0.5)
            if rounding.saturate_to is not None:
                x = x.clip(np.iinfo(rounding.saturate_to).min, np.iinfo(rounding.saturate_to).max)
    return x
