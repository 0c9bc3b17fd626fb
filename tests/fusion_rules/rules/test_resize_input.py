import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
import layouts
from fusion_rules import explain, optimize
from jaxops import QParams, QTensor
from tests.fusion_rules.checks import (
    applied,
    check,
    equations,
    floats,
    integers,
    kind_of,
    primitives,
    refused,
    resized,
)

PHOTOS = integers(2, 20, 24, 3, dtype="uint8")
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
BEFORE = {
    "cast": lambda x: x.astype("float32"),
    "scale": lambda x: x / 255,
    "signed": lambda x: x.astype("float32") / 127.5 - 1,
    "normalised": lambda x: (x * (1 / 255) - MEAN) / STD,
    "dequantize": lambda x: jaxops.dequantize(QTensor(x, QParams(STD, 100.5, "uint8", axis=3))),
}


@pytest.mark.parametrize("name", BEFORE)
@pytest.mark.parametrize("method", ["nearest", "linear", "cubic"])
def test_the_kernel_reads_the_bytes(name, method, backend):
    def fn(photos):
        return jax.image.resize(BEFORE[name](photos), (2, 9, 11, 3), method)

    assert check(fn, PHOTOS).ops_after == 1
    (eqn,) = [each for each in equations(fn, PHOTOS) if "resize" in kind_of(each)]
    assert eqn.invars[0].aval.dtype == "uint8"
    assert len(primitives(fn, PHOTOS)) == 1


def test_a_shared_cast_is_absorbed_by_each_resize():
    def pyramid(photos):
        x = photos / 255
        return [resized(x, (size, size)) for size in (4, 8, 16)]

    check(pyramid, PHOTOS)
    assert primitives(pyramid, PHOTOS) == ["fused_resize"] * 3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_floats(dtype, backend):
    check(lambda x: resized(x.astype("float32") * 0.5), floats(2, 6, 7, 3, dtype=dtype), tolerance=1e-2)
    report = check(lambda x: resized(x.astype(dtype) / 128 - 1, mode="cubic"), PHOTOS, tolerance=1e-2)
    assert report.ops_after == 1


def test_a_scale_moved_past_a_float16_resize_does_not_overflow():
    x = jnp.tile(jnp.float16([0, 65000, 65000, 0]), 4)
    check(lambda x: jaxops.resize(x / 16, 50, mode="cubic"), x, tolerance=2e-3)


def test_an_integer_result_is_rounded_after_the_moved_scale():
    def fn(x):
        return resized(x * 2.5, dtype="uint8")

    difference = np.int32(optimize(fn)(PHOTOS)) - np.int32(fn(PHOTOS))
    assert abs(difference).max() <= 1 and np.mean(difference != 0) < 0.01


def test_a_shift_of_floats_stays_before_the_resize():
    assert not applied(check(lambda x: resized(x - 1e6), 1e6 + floats(2, 6, 7, 3)))


def test_blocked_quantized_data(backend):
    q = jaxops.quantize(layouts.pack(floats(2, 32, 4, 5), "b_fs_yx_fsv16", "NCHW"), QParams(0.05, 3))
    assert check(lambda q: jaxops.resize(q, (7, 9), dtype="float32"), q).ops_after == 1


METHODS = [(method, antialias) for method in jax.image.ResizeMethod for antialias in (True, False)]


@pytest.mark.parametrize(("method", "antialias"), METHODS)
def test_every_method_of_image_resize_is_replaced(method, antialias):
    def fn(x):
        return jax.image.resize(x, (2, 5, 13, 3), method, antialias)

    assert applied(check(fn, floats(2, 12, 7, 3))) == ["replace-image-resize"]
    assert primitives(fn, floats(2, 12, 7, 3)) == ["resize"]


@pytest.mark.parametrize("dtype", ["uint8", "int32", "bool", "float16", "bfloat16"])
@pytest.mark.parametrize("method", ["nearest", "bilinear"])
def test_image_resize_keeps_its_result_dtype(dtype, method):
    report = check(
        lambda x: jax.image.resize(x, (2, 9, 11, 3), method), (PHOTOS // 64).astype(dtype), tolerance=2e-2
    )
    assert applied(report) == ["replace-image-resize"]


@pytest.mark.parametrize("precision", [None, "default", "high", jax.lax.Precision.HIGHEST])
def test_any_precision(precision):
    report = explain(lambda x: jax.image.resize(x, (5, 4), "linear", precision=precision), floats(8, 9))
    assert applied(report) == ["replace-image-resize"]


def test_the_proof_needs_no_cached_trace():
    program = jax.make_jaxpr(lambda x: jax.image.resize(x, (5, 4), "cubic", False))(floats(8, 9))
    jax.clear_caches()
    (decision,) = check(jax.extend.core.jaxpr_as_fun(program), floats(8, 9)).decisions
    assert "'cubic' and antialias=False" in decision.reason


@pytest.mark.parametrize("method", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("mapped", "shape"),
    [
        (jax.vmap, (5, 8, 9, 3)),
        (lambda f: jax.vmap(jax.vmap(f)), (2, 5, 8, 9, 3)),
        (lambda f: jax.vmap(f, 2, 2), (8, 9, 4, 3)),
    ],
)
def test_a_pipeline_for_one_image_under_vmap(method, mapped, shape):
    fn = mapped(
        lambda image: (jax.nn.relu(jax.image.resize(image * 0.5, (5, 5, 3), method) / 2) - MEAN) / STD
    )
    report = check(fn, floats(*shape))
    # vmap transposes around a late axis, which XLA fuses with its own nearest on a GPU.
    stays = (method, shape[0], jax.default_backend()) == ("nearest", 8, "gpu")
    assert ("replace-image-resize" in applied(report)) != stays
    if shape[0] != 8:
        assert report.ops_after == 1


def test_a_function_that_is_only_named_like_it_is_left_alone():
    @jax.jit
    def _resize(x):
        return x[::2, ::2]

    assert not check(_resize, floats(8, 8)).decisions


def test_a_differentiated_image_resize_stays_right():
    report = check(jax.grad(lambda x: (jax.image.resize(x, (5, 4), "linear") ** 3).sum()), floats(8, 9))
    assert ("replace-image-resize", "proven") in refused(report)


def test_a_nan_stays_local(backend):
    x = jnp.ones((8, 8)).at[0, 0].set(np.nan)
    assert np.isnan(optimize(lambda x: jax.image.resize(x, (16, 16), "linear"))(x)).sum() == 9
