"""Every pipeline that the planner could choose, on every instruction set here, between guard pages."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from jaxops.codegen.targets import host_target, host_targets
from jaxops.resizing.kernels.cpu.kernel import resize_kernel, write_kernel
from jaxops.resizing.kernels.cpu.plan import candidate_plans, smaller_tiles
from jaxops.resizing.resampling import Pass, Resampling
from jaxops.resizing.taps import Sampling, TapTable
from tests.jaxops.resizing import oracle
from tests.jaxops.resizing.kernels.problems import (
    each_kind_of_sum,
    exact_result,
    loading_problem,
    problem_for,
    ragged_resampling,
    resize_problem,
)
from tests.jaxops.runtime.guarded import run_guarded

each_target = pytest.mark.parametrize("target", host_targets().values(), ids=list(host_targets()))


def run(kernel, problem, *inputs):
    return run_guarded(kernel, problem.output_shape, problem.post_ops.dtype, *inputs)


def check_every_pipeline(problem, target, x):
    for plan in candidate_plans(problem, target, limit=None):
        oracle.assert_rounded(run(write_kernel(plan), problem, x), exact_result(problem, x))


def with_holes(x):
    if x.dtype.kind not in "iu":
        x.flat[[0, x.size // 2]] = np.nan, np.inf
    return x


@each_target
@pytest.mark.parametrize(
    ("shape", "size", "dtype", "mode"),
    [
        ((2, 37, 150, 3), (18, 23), "uint8", "linear"),
        ((9, 70, 1), (21, 131), "float32", "cubic"),
        ((9, 70, 5), (21, 45), "float16", "area"),
        ((9, 70, 1), (21, 131), "uint8", "nearest"),
        ((9, 70, 2), (5, 45), "float64", "linear"),
    ],
)
def test_every_pipeline(rng, target, shape, size, dtype, mode):
    x = with_holes(oracle.noise(rng, shape, dtype))
    check_every_pipeline(resize_problem(x, size, (-3, -2), mode), target, x)


@each_target
@each_kind_of_sum
def test_every_pipeline_on_a_ragged_table(rng, target, dtype, taps, accumulator, rounding):
    x = with_holes(oracle.noise(rng, (20, 50, 2), dtype))
    check_every_pipeline(
        problem_for(x, ragged_resampling(x, {1: 90, 0: 19}, taps, accumulator, rounding)), target, x
    )


@each_target
@pytest.mark.parametrize(("dtype", "load"), [("uint8", {"zero_point": 77}), ("float32", {"gain": 0.25})])
def test_every_pipeline_shifts_and_scales_each_input_once(rng, target, dtype, load):
    x = oracle.noise(rng, (9, 70, 4), dtype)
    check_every_pipeline(loading_problem(x, **load), target, x)


@each_target
def test_every_pipeline_on_a_narrow_window_at_the_end_of_a_row(rng, target):
    def last_three(input_length, output_length):
        return TapTable(input_length, np.full(output_length, input_length - 3), np.ones((output_length, 3)))

    x = oracle.noise(rng, (3, 40), "float32")
    resampling = Resampling((Pass(1, Sampling(last_three, 40, 20)),), x.dtype, x.dtype)
    check_every_pipeline(problem_for(x, resampling), target, x)


@each_target
@pytest.mark.parametrize(
    ("dtype", "mode"), [("float32", "linear"), ("uint8", "linear"), ("uint8", "nearest")]
)
def test_every_width_around_the_vectors(rng, target, dtype, mode):
    for width in (*range(1, 20), *range(30, 35), *range(62, 67), *range(126, 131)):
        for before, after in ((width, width + 3), (3 * width, width)):
            x = oracle.noise(rng, (5, before), dtype)
            problem = resize_problem(x, (4, after), (0, 1), mode)
            expected = oracle.resize(x, (4, after), (0, 1), mode=mode)
            oracle.assert_rounded(run(resize_kernel(problem, target), problem, x), expected)


@each_target
@given(st.data())
def test_any_pipeline_with_any_tile(target, data):
    lengths = st.sampled_from([1, 2, 5, 15, 16, 17, 33, 70, 200])
    channels = data.draw(st.sampled_from([1, 2, 3, 4, 7, 16, 21, 70]))
    shape = (*data.draw(st.lists(lengths, min_size=1, max_size=3)), channels)
    axes = data.draw(st.lists(st.sampled_from(range(len(shape) - 1)), min_size=1, unique=True))
    size = [data.draw(lengths) for _ in axes]
    assume(max(np.prod(shape), np.prod(size) * np.prod(np.delete(shape, axes))) < 200_000)
    dtype = data.draw(st.sampled_from(["float32", "uint8", "int8", "bfloat16", "uint16", "int32"]))
    x = with_holes(oracle.noise(np.random.default_rng(0), shape, dtype))
    mode, antialias = data.draw(st.sampled_from(oracle.MODES)), data.draw(st.booleans())
    problem = resize_problem(x, size, axes, mode, antialias, dtype == "float32" and data.draw(st.booleans()))
    plan = data.draw(st.sampled_from(candidate_plans(problem, target, limit=None)))
    plan = replace(plan, tile=tuple(axis.output_length for axis in plan.grid.axes))
    for _ in range(data.draw(st.integers(0, 8))):
        plan = data.draw(st.sampled_from(smaller_tiles(plan) or [plan]))
    oracle.assert_rounded(run(write_kernel(plan), problem, x), exact_result(problem, x))


@pytest.mark.parametrize("channels", [1, 3, 40])
@pytest.mark.parametrize("varies", ["", "c", "w", "wc", "n", "nc", "hw", "nhwc"])
def test_operands_broadcast_along_any_axes(rng, channels, varies):
    x = oracle.noise(rng, (2, 5, 14, channels), "float32")
    shape = [
        length if axis in varies else 1 for axis, length in zip("nhwc", (2, 7, 37, channels), strict=True)
    ]
    operand = oracle.noise(rng, shape, "int8")
    problem = resize_problem(x, (7, 37), (1, 2), post_op=lambda y, other: y * other, operands=[operand])
    result = run(resize_kernel(problem, host_target()), problem, x, operand)
    oracle.assert_rounded(result, oracle.resize(x, (7, 37), (1, 2)) * operand)


def test_scratch_is_a_few_rows_however_large_the_image():
    x = np.broadcast_to(np.float32(0), (8, 4320, 7680, 3))
    for size in ((224, 224), (2000, 3000), (8000, 9000)):
        kernel = resize_kernel(resize_problem(x, size, (1, 2), "cubic"), host_target())
        assert kernel.schedule.scratch_bytes < 16 * x[0, 0].nbytes


def test_similar_shapes_share_their_code():
    photos = (np.broadcast_to(np.uint8(0), (height, 4 * height // 3, 3)) for height in range(2000, 2400, 20))
    sources = {resize_kernel(resize_problem(x, (224, 224), (0, 1)), host_target()).source for x in photos}
    assert len(sources) <= 4
