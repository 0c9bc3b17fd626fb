"""The stored calibration. Release 0.2.0 wrote the files beside this one, so never write them again."""

import pathlib

import chex
import jax
import numpy as np
import pytest

from fusion_rules import explain, to_int8
from tests.fusion_rules.int8.networks import relative_error

SAMPLE = dict(np.load(pathlib.Path(__file__).with_name("version_1.npz")))


def waves(*shape):
    """Unlike a random generator's, these numbers depend on no release."""
    return np.sin(np.arange(np.prod(shape)) ** 1.5).reshape(shape).astype(np.float32)


X, FILTERS, MATRIX = waves(4, 8, 8, 3), waves(3, 3, 3, 16), waves(16, 10)


def model(x, filters=FILTERS, matrix=MATRIX, stride=2, scale=0.5):
    y = jax.lax.conv_general_dilated(x, filters, (stride,) * 2, "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
    y = jax.nn.relu(y * scale + 1)
    return y if matrix is None else y @ matrix


def test_the_saved_sample_loads():
    fast = to_int8(model, calibration=SAMPLE)
    assert relative_error(fast(X), model(X)) < 0.02
    layers = explain(fast, X).layers
    assert [layer.name for layer in layers] == ["3x3 convolution 3 to 16, stride 2x2", "matmul 16 to 10"]
    assert [layer.input_range for layer in layers] == list(map(tuple, SAMPLE["input_ranges"]))
    assert jax.default_backend() != "cpu" or {layer.precision for layer in layers} == {"int8"}


def branches(x):
    """Folding swaps its first two layers. The third is unfit for 8 bits, and the last has the batch size."""
    numbers = "NHWC", "HWIO", "NHWC"
    left = jax.lax.conv_general_dilated(x, FILTERS, (1, 1), "SAME", None, None, numbers)
    right = jax.lax.conv_general_dilated(x * x, waves(1, 1, 3, 16), (1, 1), "SAME", None, None, numbers)
    right = jax.nn.relu((right - waves(16)) * (2 + waves(16)))
    y = jax.nn.relu(left * waves(16) + 1) + right
    gains = np.float32([5000] + [1] * 15)
    y = jax.nn.relu((y * gains) @ (waves(16, 16) / gains[:, None]))
    return (y @ MATRIX) / len(x)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="int8 kernels run on a CPU")
def test_a_version_1_calibration_gives_what_it_gave():
    stored = dict(np.load(pathlib.Path(__file__).with_name("version_1_with_results.npz")))
    then, fast = stored.pop("results"), to_int8(branches, calibration=stored)
    assert relative_error(fast(X), then) < relative_error(branches(X), then) / 20
    assert sum(each.applied for each in explain(fast, X).decisions if each.rule == "fold-batch-norm") == 3
    assert explain(fast, X).error is None
    again = to_int8(branches, [X]).calibration
    for key in ("geometry", "weight_checks", "is_int8"):
        np.testing.assert_allclose(again[key], stored[key], rtol=1e-5)


def test_a_round_trip_gives_the_same_function(tmp_path):
    fast = to_int8(model, [X])
    chex.assert_trees_all_equal_shapes_and_dtypes({key: fast.calibration[key] for key in SAMPLE}, SAMPLE)
    np.savez(tmp_path / "saved.npz", **fast.calibration)
    for stored in (np.load(tmp_path / "saved.npz"), jax.device_put(fast.calibration)):
        np.testing.assert_array_equal(to_int8(model, calibration=stored)(X), fast(X))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"stride": 1},
            "layer 0, .* is a 3x3 convolution 3 to 16, but was a 3x3 convolution 3 to 16, stride 2x2",
        ),
        ({"matrix": MATRIX[:, :8]}, "layer 1, .* is a matmul 16 to 8, but was a matmul 16 to 10"),
        ({"matrix": MATRIX[::-1]}, "layer 1, the matmul at test_stored.py.* has other weights"),
        ({"scale": 0.51}, "layer 0, .* has other weights"),
        ({"matrix": None}, "it has 2 layers with closed-over weights, and the function 1"),
    ],
)
def test_one_from_another_model_is_refused(changes, message):
    with pytest.raises(ValueError, match=f"from another model: {message}"):
        to_int8(lambda x: model(x, **changes), calibration=SAMPLE)(X)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (SAMPLE | {"version": 2}, "has version 2, and this release reads version 1"),
        ({"version": 1}, "lacks 'geometry'"),
        (SAMPLE | {"input_means": np.zeros(3)}, r"'input_means'.* of shape \(19,\)"),
        (SAMPLE | {"input_ranges": np.zeros((2, 2))}, "must hold 0 and more"),
        ("saved.npz", "must be a dict of arrays"),
    ],
)
def test_a_damaged_one_is_refused(stored, message):
    with pytest.raises((TypeError, ValueError), match=message):
        to_int8(model, calibration=stored)


@pytest.mark.parametrize("options", [{"batches": [X]}, {"max_error": 0.1}])
def test_no_option_is_ignored(options):
    with pytest.raises(TypeError, match="stored calibration"):
        to_int8(model, calibration=SAMPLE, **options)
