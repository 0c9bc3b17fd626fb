"""Every pipeline that the planner could choose: emulated between guard pages, and on any real GPU."""

import mmap
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from jaxops.resizing.kernels.cuda.kernel import write_kernel
from jaxops.resizing.kernels.cuda.launches import in_pieces, launches
from jaxops.resizing.kernels.cuda.moves import Move, is_usable, moves
from jaxops.resizing.kernels.cuda.planner import first_plans
from jaxops.resizing.resampling import Rounding
from jaxops.runtime.cuda import calls, driver
from tests.jaxops.resizing import oracle
from tests.jaxops.resizing.kernels.cuda.emulator import HOPPER, Emulation, emulate
from tests.jaxops.resizing.kernels.problems import (
    each_kind_of_sum,
    exact_result,
    loading_problem,
    post_ops_of,
    problem_for,
    ragged_resampling,
    resize_problem,
)


def launch(plan, *inputs):
    kernel = write_kernel(plan, driver.gpu_or_reason())
    result = jax.ShapeDtypeStruct(plan.problem.output_shape, plan.problem.post_ops.dtype)
    with jax.enable_x64(True):
        return np.asarray(jax.jit(lambda *arrays: calls.call([].append, kernel, result, *arrays))(*inputs))


each_runner = pytest.mark.parametrize(
    "run", [emulate, launch] if jax.default_backend() == "gpu" else [emulate]
)


def noise_with_holes(shape, dtype):
    x = oracle.noise(np.random.default_rng(0), shape, dtype)
    if x.dtype.kind not in "iu":
        x.flat[[0, x.size // 2]] = np.nan, np.inf
    return x


def variations(plan):
    """The plan, and the same with each other way for a result to leave."""
    changes = Move(), Move(collects=1), Move([-1], {"width": 1}), Move([-1], {"width": -1, "groups": 1})
    return filter(
        is_usable, {each.settings: each for each in (move.apply(plan) for move in changes)}.values()
    )


def check_every_pipeline(run, problem, x):
    for plan in first_plans(problem):
        oracle.assert_rounded(run(plan, x), exact_result(problem, x))


@each_runner
@pytest.mark.parametrize(
    ("shape", "size", "dtype", "mode"),
    [
        ((2, 37, 150, 3), (18, 23), "uint8", "linear"),
        ((9, 70, 1), (21, 131), "float32", "cubic"),
        ((9, 20, 8), (21, 45), "bfloat16", "linear"),
        ((9, 70, 5), (21, 45), "float16", "area"),
        ((9, 70, 1), (21, 131), "uint8", "nearest"),
        ((9, 70, 2), (5, 45), "float64", "linear"),
        ((300, 200, 1), (7, 3), "int16", "lanczos3"),
    ],
)
def test_every_pipeline(run, shape, size, dtype, mode):
    x = noise_with_holes(shape, dtype)
    check_every_pipeline(run, resize_problem(x, size, (-3, -2), mode), x)


@each_runner
@pytest.mark.parametrize(("dtype", "load"), [("uint8", {"zero_point": 77}), ("float32", {"gain": 0.25})])
def test_every_pipeline_shifts_and_scales_each_input_once(run, dtype, load):
    x = noise_with_holes((9, 70, 4), dtype)
    check_every_pipeline(run, loading_problem(x, **load), x)


@each_runner
def test_every_pipeline_on_a_volume(run):
    x = noise_with_holes((6, 11, 18), "float32")
    check_every_pipeline(run, resize_problem(x, (9, 7, 29), (0, 1, 2)), x)


@each_runner
@pytest.mark.parametrize("sizes", [{1: 90, 0: 19}, {0: 19, 1: 90}])
@each_kind_of_sum
def test_every_pipeline_on_a_ragged_table(run, sizes, dtype, taps, accumulator, rounding):
    x = noise_with_holes((20, 50, 2), dtype)
    check_every_pipeline(run, problem_for(x, ragged_resampling(x, sizes, taps, accumulator, rounding)), x)


@each_runner
@pytest.mark.parametrize(
    ("dtype", "mode"), [("float32", "linear"), ("float16", "nearest"), ("uint8", "linear")]
)
def test_rows_at_every_alignment(run, dtype, mode):
    for width in (1, 2, 3, 15, 16, 17, 33, 70):
        x = noise_with_holes((17, width), dtype)
        problem = resize_problem(x, (19,), (0,), mode)
        plan = first_plans(problem)[0]
        while is_usable(wider := Move([0], {"width": 1}).apply(plan)):
            plan = wider
        oracle.assert_rounded(run(plan, x), exact_result(problem, x))


@each_runner
@given(st.data())
def test_any_pipeline_with_any_settings(run, data):
    lengths = st.sampled_from([1, 2, 5, 15, 16, 17, 33, 70, 200])
    channels = data.draw(st.sampled_from([1, 2, 3, 4, 7, 16, 21, 70]))
    shape = (*data.draw(st.lists(lengths, min_size=1, max_size=3)), channels)
    axes = data.draw(st.lists(st.sampled_from(range(len(shape) - 1)), min_size=1, unique=True))
    size = [data.draw(lengths) for _ in axes]
    assume(max(np.prod(shape), np.prod(size) * np.prod(np.delete(shape, axes))) < 100_000)
    dtype = data.draw(st.sampled_from(["float32", "uint8", "int8", "bfloat16", "uint16", "int32", "float64"]))
    x = noise_with_holes(shape, dtype)
    mode, antialias = data.draw(st.sampled_from(oracle.MODES)), data.draw(st.booleans())
    problem = resize_problem(x, size, axes, mode, antialias, dtype == "float32" and data.draw(st.booleans()))
    plan = data.draw(st.sampled_from(first_plans(problem)))
    for move in data.draw(st.lists(st.sampled_from(moves(plan)), min_size=10, max_size=40)):
        plan = moved if is_usable(moved := move.apply(plan)) else plan
    oracle.assert_rounded(run(plan, x), exact_result(problem, x))


@each_runner
@pytest.mark.parametrize("channels", [1, 3, 40])
@pytest.mark.parametrize("varies", ["", "c", "w", "wc", "nc", "hw", "nhwc"])
def test_operands_broadcast_along_any_axes(run, rng, channels, varies):
    x = oracle.noise(rng, (2, 5, 14, channels), "float32")
    shape = [
        length if axis in varies else 1 for axis, length in zip("nhwc", (2, 7, 37, channels), strict=True)
    ]
    operand = oracle.noise(rng, shape, "int8")
    problem = resize_problem(x, (7, 37), (1, 2), post_op=lambda y, other: y * other, operands=[operand])
    operand = np.broadcast_to(operand, problem.operand_shapes[0])
    for plan in variations(launches(problem, HOPPER)[0]):
        oracle.assert_rounded(run(plan, x, operand), oracle.resize(x, (7, 37), (1, 2)) * operand)


@each_runner
@pytest.mark.parametrize("dtype", ["int8", "uint16"])
def test_the_low_bits_of_a_float_are_stored_as_they_are(run, rng, dtype):
    def low_bits(y):
        return jax.lax.bitcast_convert_type(y + 1, np.int32).astype(dtype)

    x = oracle.noise(rng, (7,), "float32")
    problem = resize_problem(x, (14,), (0,), "nearest", post_op=low_bits)
    np.testing.assert_array_equal(
        run(first_plans(problem)[0], x), (x + 1).view(np.int32).astype(dtype).repeat(2)
    )


@each_runner
def test_booleans_as_data_operand_and_result(run, rng):
    x, mask = rng.random((9, 31)) < 0.5, rng.random((20, 45)) < 0.5
    problem = resize_problem(x, (20, 45), (0, 1), "nearest", post_op=jnp.logical_xor, operands=[mask])
    for plan in first_plans(problem):
        wide = Move([-1], {"width": 1}).apply(plan)
        expected = (oracle.resize(x, (20, 45), (0, 1), mode="nearest") != 0) ^ mask
        np.testing.assert_array_equal(run(wide if is_usable(wide) else plan, x, mask), expected)


@each_runner
@pytest.mark.parametrize(
    ("dtype", "accumulator", "rounding"), [("float32", "float32", None), ("uint8", "int32", Rounding(3))]
)
def test_long_sums_in_pieces(run, dtype, accumulator, rounding):
    x = noise_with_holes((700, 5, 600), dtype)
    problem = problem_for(x, ragged_resampling(x, {2: 4, 0: 3}, 300, np.dtype(accumulator), rounding))
    parts, result = problem.split([(part,) for each in problem.passes for part in in_pieces(each)]), x
    assert len(parts) == 4
    for part in parts:
        result = run(first_plans(part)[0], result)
    oracle.assert_rounded(result, exact_result(problem, x))


@each_runner
def test_an_operand_follows_its_problem_into_the_last_launch(run, rng):
    x, scale = oracle.noise(rng, (9, 200, 3), "float32"), np.float32([1, 2, 3])
    problem = resize_problem(x, (8, 2), (0, 1), post_op=jnp.multiply, operands=[scale])
    first, last = problem.split([(each,) for each in problem.passes])
    sums, operand = run(first_plans(first)[0], x), np.broadcast_to(scale, last.operand_shapes[0])
    oracle.assert_rounded(run(first_plans(last)[0], sums, operand), exact_result(problem, x) * scale)


@each_runner
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize(("mode", "size"), [("linear", 50), ("cubic", 19), ("lanczos3", 60), ("area", 31)])
def test_inputs_spread_over_open_sums(run, dtype, mode, size):
    x = noise_with_holes((150, 37), dtype)
    problem = resize_problem(x, (size, 20), (0, 1), mode)
    plans = [plan for plan in first_plans(problem) if plan.phases[0].spreads]
    assert plans
    for plan in plans:
        oracle.assert_rounded(run(plan, x), exact_result(problem, x))


def test_only_a_few_enormous_sums_take_several_launches():
    def count(shape, size):
        return len(launches(resize_problem(np.broadcast_to(np.float32(0), shape), size, (1, 2)), HOPPER))

    assert count((1, 200, 200, 3), (8, 8)) == count((64, 2160, 3840, 3), (224, 224)) == 1
    assert count((1, 8000, 8000, 1), (2, 2)) > 1


@pytest.mark.parametrize("channels", [1, 32])
def test_offsets_past_32_bits(rng, channels):
    """Only the last sample's pages are ever touched."""
    shape, size = (2**21 // channels + 3, 45, 48, channels), (50, 64)
    problem = resize_problem(np.broadcast_to(np.uint8(0), shape), size, (1, 2))
    (plan,) = launches(problem, HOPPER)
    x, result = (
        np.frombuffer(mmap.mmap(-1, np.prod(each), mmap.MAP_PRIVATE), np.uint8).reshape(each)
        for each in (shape, problem.output_shape)
    )
    assert x.size > 2**32
    x[-1] = oracle.noise(rng, shape[1:], "uint8")
    blocks = range(plan.launch.blocks - np.prod(plan.tiles[1:], dtype=int), plan.launch.blocks)
    Emulation(plan).run(result.ctypes.data, [x.ctypes.data], blocks, forward=True)
    oracle.assert_rounded(result[-1], oracle.resize(x[-1], size, (0, 1)))


@each_runner
def test_only_the_first_of_several_launches_shifts_and_scales(run):
    x = np.full((900, 800, 1), 100, "uint8")
    problem = resize_problem(x, (7, 3), (0, 1), "lanczos3")
    floats = {"dtype": np.dtype("float32"), "post_ops": post_ops_of(lambda y: y, "float32")}
    plans = launches(replace(problem, zero_point=77, gain=0.5, **floats), HOPPER)
    assert len(plans) > 2
    for plan in plans:
        x = run(plan, x)
    np.testing.assert_allclose(x, 11.5, rtol=1e-5)
