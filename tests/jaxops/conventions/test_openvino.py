import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layouts
from jaxops.conventions import interpolate
from tests.jaxops.conventions.support import assert_within, few, lengths, noise, pairs, short_lengths

TRANSFORMS = ["half_pixel", "pytorch_half_pixel", "asymmetric", "tf_half_pixel_for_nn", "align_corners"]
NEAREST_MODES = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple"]
MODES = ["nearest", "linear", "linear_onnx", "cubic", "bilinear_pillow", "bicubic_pillow"]


def openvino_result(x, *, axes, on_cpu, sizes=None, scales=None, **attributes):
    """From the CPU plugin, or else from the reference implementation."""
    ov = pytest.importorskip("openvino")
    data = ov.opset11.parameter(x.shape, x.dtype)
    how, target = ("sizes", np.array(sizes)) if scales is None else ("scales", np.float32(scales))
    node = ov.opset11.interpolate(data, target, shape_calculation_mode=how, axes=np.array(axes), **attributes)
    if on_cpu:
        return ov.compile_model(ov.Model([node], [data]), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)[0]
    result = ov.Tensor(x.dtype, node.shape)
    assert node.evaluate([result], [ov.Tensor(x), ov.Tensor(target), ov.Tensor(np.array(axes))])
    return result.data.copy()


@st.composite
def calls(draw, mode, transform):
    rank = draw(st.sampled_from([4, 2, 3, 5]))
    count = 3 if rank == 5 and mode in ("nearest", "linear", "linear_onnx") else 2
    sizes = st.tuples(*[lengths if count == 2 else short_lengths] * count)
    shape = (2, draw(st.sampled_from([3, 21, 1])), 2)[: rank - count] + draw(sizes)
    pads = st.just([0] * rank) | st.lists(st.integers(0, 2), min_size=rank, max_size=rank)
    options = {
        "mode": mode,
        "axes": list(range(rank - count, rank)),
        "coordinate_transformation_mode": transform,
        "nearest_mode": draw(st.sampled_from(NEAREST_MODES)),
        "pads_begin": draw(pads),
        "pads_end": draw(pads),
        # The CPU plugin's bicubic_pillow always uses -0.5.
        "cube_coeff": -0.5 if mode == "bicubic_pillow" else draw(st.sampled_from([-0.75, -0.5])),
    }
    padded = np.sum([shape, options["pads_begin"], options["pads_end"]], axis=0)[-count:]
    if draw(st.booleans()):
        return shape, {**options, "sizes": draw(sizes)}
    return shape, {**options, "scales": (np.array(draw(sizes)) + draw(st.sampled_from([0.4, 0]))) / padded}


@pytest.mark.parametrize(
    ("mode", "transform"),
    [(mode, each) for mode in MODES for each in (TRANSFORMS[:1] if "pillow" in mode else TRANSFORMS)],
)
@few
@given(data=st.data())
def test_equals_openvino(backend, mode, transform, data):
    shape, options = data.draw(calls(mode, transform))
    x = noise(shape)
    expected = openvino_result(x, on_cpu=True, **options)
    assert_within(interpolate(x, **options), expected, 0 if mode == "nearest" else 2e-5)


@pytest.mark.parametrize("nearest_mode", NEAREST_MODES)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_ties(nearest_mode, transform):
    x = noise((1, 2, 14, 5, 6), np.int8)
    options = {"mode": "nearest", "sizes": (2, 9, 12), "axes": (2, 3, 4), "nearest_mode": nearest_mode}
    options["coordinate_transformation_mode"] = transform
    assert_within(interpolate(x, **options), openvino_result(x, on_cpu=True, **options), 0)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.float32])
@pytest.mark.parametrize("mode", ["bilinear_pillow", "bicubic_pillow"])
def test_pillow_modes_equal_the_reference(backend, dtype, mode):
    x, options = noise((2, 13, 21, 3), dtype), {"mode": mode, "sizes": (41, 8), "axes": (1, 2)}
    expected = openvino_result(x, on_cpu=False, **options)
    resized = interpolate(x, **options)
    assert_within(resized, expected, 1e-5 if dtype == np.float32 else 1)
    assert np.isclose(resized, expected, atol=1e-5).mean() > 0.99


def test_pillow_modes_filter_the_second_axis_first():
    x, options = noise((13, 21), np.uint8), {"mode": "bicubic_pillow", "sizes": (41, 8)}
    assert_within(interpolate(x.T, axes=(1, 0), **options).T, interpolate(x, **options), 0)


def triangle_matrix(before, after):
    scale = after / before
    offsets = (np.arange(after)[:, None] + 0.5) / scale - 0.5 - np.arange(before)
    weights = np.maximum(1 - min(scale, 1) * abs(offsets), 0)
    return weights / weights.sum(axis=1, keepdims=True)


@given(before=pairs, after=pairs)
def test_antialias_is_decided_per_axis(backend, before, after):
    x = noise((1, 2, *before))
    rows, columns = map(triangle_matrix, before, after)
    resized = interpolate(x, mode="linear", sizes=after, axes=(2, 3), antialias=True)
    assert_within(resized, np.float32(rows @ x @ columns.T), 1e-4)


def test_antialias_leaves_no_holes_in_an_axis_that_grows(backend):
    resized = interpolate(np.ones((8, 2)), mode="linear", sizes=(2, 16), antialias=True)
    assert_within(resized, np.ones((2, 16), np.float32), 1e-6)


@pytest.mark.parametrize("mode", ["linear", "linear_onnx", "cubic"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_integers_round_to_even_and_saturate_in_every_mode(backend, mode, dtype):
    limits, options = np.iinfo(dtype), {"mode": mode, "scales": (2,), "axes": (1,)}
    x = np.array([[limits.min] * 2 + [limits.max] * 2 + [0, 2, 4, 6, 0]], dtype)
    exact = np.asarray(interpolate(x.astype(np.float32), **options))
    assert exact.max() > limits.max if mode == "cubic" else np.any(exact % 2 == 0.5)
    assert_within(interpolate(x, **options), np.rint(exact).clip(limits.min, limits.max).astype(dtype), 0)


@pytest.mark.parametrize(
    ("length", "scale", "expected"),
    [(100, 0.53, 53), (300, 0.333333, 100), (30, 0.33333, 9), (10**6, 0.5, 500001), (10**7, 1, 10**7)],
)
def test_length_from_a_scale(length, scale, expected):
    x = jax.ShapeDtypeStruct((length,), np.float32)
    assert jax.eval_shape(lambda x: interpolate(x, mode="nearest", scales=[scale]), x).shape == (expected,)


def test_known_values(backend):
    ramp = np.float32([0, 10, 20, 30])
    assert_within(interpolate(ramp, mode="linear", sizes=[2]), np.float32([5, 25]), 1e-5)
    assert_within(
        interpolate(ramp, mode="linear", sizes=[2], antialias=True), np.float32([50, 160]) / 7, 1e-5
    )
    assert_within(interpolate(ramp, mode="cubic", scales=[1.2]), ramp, 0)
    asymmetric = {"coordinate_transformation_mode": "asymmetric"}
    weights = interpolate(np.eye(4), mode="cubic", sizes=[16], axes=[0], **asymmetric)[5]
    assert_within(weights, np.float32([-0.10546875, 0.87890625, 0.26171875, -0.03515625]), 0)
    picks = interpolate(np.arange(5), mode="nearest", sizes=[3], nearest_mode="simple", **asymmetric)
    assert picks.tolist() == [0, 2, 4]


@pytest.mark.parametrize("mode", MODES)
def test_pads_are_zeros_without_a_padded_copy(backend, mode):
    x, begins, ends = noise((2, 3, 7, 9)), (1, 0, 2, 0), (0, 2, 1, 3)
    options = {"mode": mode, "sizes": (13, 5), "axes": (2, 3), "antialias": True}

    def padded_inside(x):
        return interpolate(x, pads_begin=begins, pads_end=ends, **options)

    def padded_before(x):
        return interpolate(jax.numpy.pad(x, list(zip(begins, ends, strict=True))), **options)

    assert [each.primitive.name for each in jax.make_jaxpr(padded_inside)(x).eqns] == ["resize"]
    (actual, pull_actual), (expected, pull_expected) = jax.vjp(padded_inside, x), jax.vjp(padded_before, x)
    assert_within(actual, expected, 1e-6)
    assert_within(pull_actual(actual)[0], pull_expected(actual)[0], 1e-5)


def test_blocked_input(backend):
    x = noise((2, 21, 7, 9))
    options = {"mode": "cubic", "sizes": (13, 5), "axes": (2, 3), "pads_end": (0, 1, 1, 0)}
    resized = interpolate(layouts.pack(x, "b_fs_yx_fsv16", "bfyx"), **options)
    assert_within(layouts.unpack(resized), interpolate(x, **options), 1e-5)


def test_a_scale_may_empty_an_axis_as_in_openvino():
    x, options = noise((1, 1, 20, 30)), {"mode": "linear", "scales": [0.01, 1], "axes": [2, 3]}
    assert_within(interpolate(x, **options), openvino_result(x, on_cpu=True, **options), 0)
