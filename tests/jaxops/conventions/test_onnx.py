import importlib

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxops.conventions import onnx_resize
from tests.jaxops.conventions.support import assert_within, few, noise, pairs

onnx = pytest.importorskip("onnx", minversion="1.24")
reference = pytest.importorskip("onnx.reference")

INPUTS = ("x", "roi", "scales", "sizes")
CROP = "tf_crop_and_resize"
TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", CROP]


def generated_cases():
    """Importing an operator's module registers its cases; `collect_testcases` builds every operator's."""
    importlib.import_module("onnx.backend.test.case.node.resize")
    registry = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    cases = [case for case in registry if case.name.startswith("test_resize")]
    assert len(cases) >= 39
    return cases


def evaluated(**arguments):
    inputs = {name: arguments.pop(name) for name in INPUTS if name in arguments}
    node = onnx.helper.make_node(
        "Resize", [name if name in inputs else "" for name in INPUTS], ["y"], **arguments
    )
    declare = onnx.helper.make_empty_tensor_value_info
    graph = onnx.helper.make_graph([node], "resize", list(map(declare, inputs)), [declare("y")])
    return reference.ReferenceEvaluator(graph, opsets={"": 19}).run(None, inputs)[0]


def check(tolerance=1e-5, **arguments):
    assert_within(onnx_resize(**arguments), evaluated(**arguments), tolerance)


@pytest.mark.parametrize("case", generated_cases(), ids=lambda case: case.name.removeprefix("test_resize_"))
def test_generated_cases(backend, case):
    (node,), ((inputs, (expected,)),) = case.model.graph.node, case.data_sets
    given_inputs = iter(inputs)
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    resized = onnx_resize(*(next(given_inputs) if name else None for name in node.input), **attributes)
    assert_within(resized, expected, 1e-5)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transform", TRANSFORMS)
@few
@given(before=pairs, after=pairs, data=st.data())
def test_equals_the_evaluator(backend, mode, transform, before, after, data):
    def one_of(*values):
        return data.draw(st.sampled_from(values))

    arguments = {
        "axes": one_of([1, 2], [-1, 1]),
        "nearest_mode": one_of("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        "antialias": 0 if mode == "nearest" else one_of(1, 0),
        "exclude_outside": one_of(0, 1),
        "cubic_coeff_a": one_of(-0.6, -0.75),
        "extrapolation_value": 10.0,
    }
    if one_of(True, False):
        arguments["scales"] = np.float32((np.array(after) + 0.4) / before)
    else:
        arguments["sizes"] = np.array(after)
    if transform == CROP:
        arguments["roi"] = np.float32(one_of([0.1, -0.2, 0.7, 1.1], [0.9, 0, 0.2, 1], [0, 0, 1, 1]))
    x = noise((2, *before)).swapaxes(1, 2) if arguments["axes"][0] < 0 else noise((2, *before))
    check(x=x, mode=mode, coordinate_transformation_mode=transform, **arguments)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_keeps_aspect_ratio(backend, policy):
    arguments = {"sizes": np.array([10, 33]), "axes": [0, 1], "keep_aspect_ratio_policy": policy}
    check(x=noise((13, 21, 41)), mode="cubic", antialias=1, **arguments)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_integers_round_and_saturate(backend, dtype):
    crop = {"roi": np.float32([-0.2, 0, 1, 1]), "coordinate_transformation_mode": CROP}
    check(
        1, x=noise((9, 21), dtype), sizes=np.array([14, 41]), mode="cubic", extrapolation_value=300.0, **crop
    )


def test_scales_are_float32_and_have_no_epsilon():
    assert onnx_resize(noise((10,)), scales=[0.7]).shape == (6,)
    check(x=noise((4,)), scales=np.float32([1.2]), mode="linear")


def test_a_coordinate_just_past_a_sample_reads_that_sample():
    """Output 8 is at 15 + 2e-15, where the evaluator's window slips back by a whole sample."""
    resized = onnx_resize(np.arange(31.0), sizes=[17], mode="linear")
    assert resized[8] == pytest.approx(15)


def test_empty_inputs_are_absent():
    x, empty = noise((3, 4)), np.zeros(0, np.float32)
    assert_within(onnx_resize(x, empty, empty, [6, 8]), x.repeat(2, 0).repeat(2, 1), 0)


def test_extrapolated_outputs_pass_no_gradient(backend):
    def crop(x):
        options = {"coordinate_transformation_mode": CROP, "extrapolation_value": np.nan}
        return onnx_resize(x, [-0.5, 1], sizes=[4], mode="linear", **options)

    resized, pull_back = jax.vjp(crop, np.float32([1, 2, 3]))
    assert_within(resized, np.float32([np.nan, 1, 2, 3]), 1e-6)
    assert_within(pull_back(np.ones(4, np.float32))[0], np.ones(3, np.float32), 1e-6)


def test_gradient_of_a_mirrored_crop(backend):
    options = {"sizes": np.array([41, 5]), "mode": "cubic", "coordinate_transformation_mode": CROP}
    options["roi"] = np.float32([0.9, 1.1, 0.1, 0])
    x, cotangent = noise((13, 21)), noise((41, 5))
    (gradient,) = jax.vjp(lambda x: onnx_resize(x, **options), x)[1](cotangent)
    basis = np.eye(x.size, dtype=np.float32).reshape(-1, *x.shape)
    matrix = evaluated(x=basis, axes=[1, 2], **options)
    assert_within(gradient, np.tensordot(matrix, cotangent).reshape(x.shape), 1e-5)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_scale_may_empty_an_axis_as_in_onnx(mode):
    check(x=noise((20, 30)), scales=np.float32([0.01, 1]), mode=mode)
