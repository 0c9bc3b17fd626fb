import numpy as np
import pytest

from jaxops.conventions import convert_interpolate_v1, interpolate, interpolate_v1
from tests.jaxops.conventions.support import assert_within, noise


@pytest.mark.parametrize(
    ("rank", "axes", "options", "mode", "current_transform"),
    [
        (4, (2, 3), {"mode": "nearest"}, "nearest", "asymmetric"),
        (4, (1, 2), {"mode": "cubic"}, "cubic", "asymmetric"),
        (4, (2, 3), {"mode": "linear"}, "linear_onnx", "asymmetric"),
        (4, (3, 2), {"mode": "linear"}, "linear_onnx", "asymmetric"),
        (4, (1, 2), {"mode": "linear"}, "linear_onnx", "half_pixel"),
        (4, (1, 2), {"mode": "linear", "pads_end": 1}, "linear_onnx", "asymmetric"),
        (3, (1, 2), {"mode": "linear", "antialias": True}, "linear", "half_pixel"),
        (5, (2, 3), {"mode": "linear"}, "linear", "half_pixel"),
    ],
)
@pytest.mark.parametrize("conversion", ["current", "2020"])
@pytest.mark.parametrize("align_corners", [False, True])
def test_attributes_and_values(rank, axes, options, mode, current_transform, conversion, align_corners):
    x = noise((2, 5, 7, 6, 2)[:rank])
    transform = current_transform if conversion == "current" else "asymmetric"
    expected = {
        "mode": mode,
        "sizes": (3, 11),
        "axes": axes,
        "coordinate_transformation_mode": "align_corners" if align_corners else transform,
        "nearest_mode": "simple" if conversion == "current" else "floor",
        "antialias": options.get("antialias", False),
        "pads_begin": (0,) * rank,
        "pads_end": (0, 1, 1, 0) if "pads_end" in options else (0,) * rank,
        "cube_coeff": -0.75,
    }
    options = {**options, "axes": axes, "align_corners": align_corners, "conversion": conversion}
    assert convert_interpolate_v1(x.shape, [3, 11], **options) == expected
    assert_within(interpolate_v1(x, [3, 11], **options), interpolate(x, **expected), 0)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("shape", [(2, 3, 14, 7), (14, 7)])
def test_equals_openvino(backend, mode, align_corners, shape):
    ov = pytest.importorskip("openvino")
    x, options = (
        noise(shape),
        {"axes": [len(shape) - 2, len(shape) - 1], "mode": mode, "align_corners": align_corners},
    )
    data = ov.opset1.parameter(shape, x.dtype)
    model = ov.Model([ov.opset1.interpolate(data, np.array([5, 17]), dict(options))], [data])
    expected = ov.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)[0]
    assert_within(interpolate_v1(x, (5, 17), **options), expected, 1e-5)


def test_the_conversions_pick_different_samples():
    options = {"axes": [0], "mode": "nearest", "align_corners": False}
    assert interpolate_v1(np.arange(5), [3], **options).tolist() == [0, 2, 4]
    assert interpolate_v1(np.arange(5), [3], conversion="2020", **options).tolist() == [0, 1, 3]


@pytest.mark.parametrize("conversion", ["current", "2020"])
def test_antialias_survives(backend, conversion):
    options = {"axes": (2, 3), "mode": "linear", "align_corners": False, "conversion": conversion}
    x = np.float32([0, 10, 20, 30]).reshape(1, 1, 1, 4)
    assert_within(interpolate_v1(x, (1, 2), **options).ravel(), np.float32([0, 20]), 1e-5)
    assert_within(
        interpolate_v1(x, (1, 2), antialias=True, **options).ravel(), np.float32([10 / 3, 20]), 1e-5
    )


@pytest.mark.parametrize("pad", [1, [1], (0, 0, 1, 1)])
def test_one_pad_goes_to_the_resized_axes(pad):
    x = noise((2, 3, 4, 5))
    resized = interpolate_v1(x, (5, 6), axes=(2, 3), mode="linear", pads_begin=pad)
    assert_within(resized, np.pad(x, [(0, 0), (0, 0), (1, 0), (1, 0)]), 0)


@pytest.mark.parametrize(
    ("rank", "options", "message"),
    [
        (4, {"mode": "area"}, "mode='area'"),
        (4, {"mode": "linear_onnx", "conversion": "2020"}, "mode='linear_onnx'"),
        (6, {"mode": "linear"}, "above rank 5"),
        (4, {"mode": "cubic", "conversion": "2019"}, "conversion='2019'"),
        (4, {"mode": "cubic", "pads_begin": (1, 1)}, "pads_begin=.* 2 entries"),
    ],
)
def test_refusals(rank, options, message):
    with pytest.raises(ValueError, match=message):
        convert_interpolate_v1((2,) * rank, (3, 3), axes=(2, 3), **options)
