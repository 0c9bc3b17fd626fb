"""One program or more for each guard. A refusal must name its guard and leave the results as they were."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.experimental.xla_metadata import set_xla_metadata

import jaxops
import layouts
from fusion_rules import DEFAULT_RULES, explain, optimize
from jaxops import QParams, QTensor
from jaxops.resizing import sampling
from jaxops.resizing.primitive import apply_resampling
from jaxops.resizing.resampling import Pass, Resampling, Rounding
from jaxops.resizing.taps import Sampling
from jaxops.runtime.platforms import MAX_INPUTS
from tests.fusion_rules.checks import (
    assert_close,
    average_pool,
    conv,
    dequantized,
    floats,
    integers,
    max_pool,
    positive,
    refused,
    resized,
)

X, W, Q = floats(2, 4, 6, 4), floats(3, 3, 4, 4), integers(2, 4, 6, 4)
HALF = layouts.pack(floats(2, 32, 2, 2, dtype="float16"), "fs_b_yx_fsv32", "bfyx")
BLOCKED = layouts.pack(X, "b_fs_yx_fsv16", "bfyx")
SCALES = np.float32([0.1, 0.2, 0.05, 0.4])
PADS = {"pads_begin": (0, 0, 1, 0), "pads_end": (0, 0, 0, 0)}
PLANE = [(0, 0), (1, 1), (1, 1), (0, 0)]


def twice(y, f):
    return f(y), y.sum()


def training_norm(y):
    return (y - y.mean((0, 1, 2))) * jax.lax.rsqrt(y.var((0, 1, 2)) + 1e-5)


def with_metadata(y):
    with set_xla_metadata(marked="true"):
        return jnp.tanh(y)


def interpolated(x, **options):
    return jaxops.interpolate(x, **{"mode": "nearest", "sizes": (9,), "axes": (2,)} | options)


def version_1(x, **options):
    return jaxops.interpolate_v1(
        x, (9,), **{"mode": "nearest", "axes": (2,), "align_corners": False} | options
    )


def logged_fake_quantize(x):
    io_callback(lambda: None, None)
    return max_pool(jaxops.fake_quantize(x, 0.0, 1.0, 0.0, 1.0))


def rounding_resize(x):
    rows = Pass(1, Sampling(sampling.area, 4, 3, (False,)), Rounding())
    return apply_resampling(x, Resampling((rows,), x.dtype, x.dtype))


def relabelled(x):
    return layouts.unpack(
        layouts.Blocked(layouts.pack(x, "b_fs_yx_fsv16", "bfyx").data, "b_fs_yx_fsv16", (2, 3, 6, 4))
    )


@jax.custom_jvp
def custom_resize(x):
    return resized(x)


custom_resize.defjvp(lambda x, t: (resized(*x), 2 * resized(*t)))

CASES = [
    ("fuse-activation", "single-consumer", lambda x: twice(resized(x), jax.nn.relu), X),
    ("fuse-activation", "single-consumer", lambda x: twice(conv(x, W), jnp.tanh), X),
    ("fuse-activation", "same-placement", lambda x: with_metadata(resized(x)), X),
    ("fuse-scale", "not-broadcast", lambda x: resized(x[..., :1]) * SCALES, X),
    ("fuse-scale", "float16-eltwise", lambda x: jaxops.multiply(jaxops.add(x, x), 2.0), HALF),
    ("fuse-quantize", "float16-eltwise", lambda x: jaxops.quantize(jaxops.add(x, x), QParams(0.25)), HALF),
    (
        "fuse-activation",
        "same-quantization",
        lambda q: jaxops.activation(resized(QTensor(q, QParams(0.1))), "relu", out=QParams(0.1, 1)),
        Q,
    ),
    (
        "fuse-activation",
        "same-quantization",
        lambda q, s: jaxops.activation(resized(QTensor(q, QParams(s))), "relu"),
        Q,
        jnp.float32(0.5),
    ),
    ("fuse-activation", "kernel-support", lambda x: jax.lax.digamma(resized(abs(x) + 1)), X),
    ("fuse-activation", "kernel-support", lambda x: jnp.tanh(resized(x).reshape(2, -1)), X),
    (
        "fuse-scale",
        "kernel-size",
        lambda x: functools.reduce(lambda y, _: y + 0.5, range(260), resized(x)),
        X,
    ),
    (
        "fuse-scale",
        "kernel-size",
        lambda x: sum((floats(4, seed=s) for s in range(MAX_INPUTS)), resized(x)),
        X,
    ),
    ("fuse-input", "value-preserving", lambda x: resized((x * 9).astype("int8")), X),
    ("fuse-input", "value-preserving", lambda x: resized(x.astype("bfloat16")), X),
    (
        "fuse-input",
        "value-preserving",
        lambda x: resized(x.astype("float32")),
        integers(2, 4, 6, 4, dtype="int32"),
    ),
    ("fuse-input", "rounds-once", lambda q: rounding_resize(q * 0.5), Q),
    ("fuse-input", "constant-parameters", lambda q, s: resized(q * s), Q, jnp.float32(0.5)),
    ("fuse-input", "constant-parameters", lambda x: resized(x / 0.0), X),
    ("fuse-input", "same-along-resized-axes", lambda x: resized(x * SCALES[:, None, None]), X),
    ("fuse-input", "weights-sum-to-one", lambda q: interpolated(q - 3.0, mode="linear", **PADS), Q),
    ("fuse-input", "one-zero-point", lambda q: resized(q - np.float32([1, 2, 3, 4])), Q),
    ("fuse-input", "modest-scale", lambda q: resized(q * -0.5), Q),
    ("fuse-input", "modest-scale", lambda x: resized(x * 1e12), X),
    ("fuse-input", "only-resized", lambda q: twice(q / 255, resized), Q),
    ("fold-batch-norm", "precision-allows", lambda x: conv(x, W, precision="highest") * SCALES, X),
    ("fold-batch-norm", "known-weights", lambda x, w: conv(x, w) * SCALES, X, W),
    ("fold-batch-norm", "inexact-anyway", lambda x: conv(x, np.round(np.asarray(W) * 4) / 4) * SCALES, X),
    ("fold-batch-norm", "unshared-weights", lambda x: conv(conv(x, W) * SCALES, W), X),
    ("fold-batch-norm", "modest-constants", lambda x: conv(x, W) * -SCALES, X),
    ("fold-batch-norm", "modest-constants", lambda x: (conv(x, W) - 1e10) * 1e10, X),
    ("fold-batch-norm", "inference-statistics", lambda x: training_norm(conv(x, W) + 1), X),
    ("fold-batch-norm", "no-activation-between", lambda x: jax.nn.relu(conv(x, W)) * -SCALES, X),
    ("fold-batch-norm", "per-channel", lambda x: conv(x, W) * SCALES[:, None, None], X),
    ("fold-batch-norm", "per-channel", lambda x: (x @ W[0, 0]) * SCALES[:, None, None], X),
    (
        "fold-batch-norm",
        "float-weights",
        lambda q: conv(q, integers(1, 1, 4, 4), preferred_element_type="float32") * SCALES,
        Q,
    ),
    ("fold-batch-norm", "in-range", lambda x: conv(x, W) * np.inf, X),
    ("fold-batch-norm", "in-range", lambda x: conv(x / 1e3, W.astype("float16")) * 5e4, X.astype("float16")),
    ("fold-batch-norm", "in-range", lambda x, w: conv(x, w) * 2, X.astype("float16"), W.astype("float16")),
    ("fold-batch-norm", "pays-off", lambda x, w: x @ w * positive(200), floats(2, 100), floats(100, 200)),
    ("fold-batch-norm", "single-consumer", lambda x: twice(conv(x, W), lambda y: y * SCALES), X),
    ("fold-pad", "zero-fill", lambda x: conv(jnp.pad(x, PLANE, constant_values=1), W), X),
    (
        "fold-pad",
        "zero-fill",
        lambda x, c: conv(jax.lax.pad(x, c, [(*p, 0) for p in PLANE]), W),
        X,
        jnp.float32(0),
    ),
    ("fold-pad", "spatial-edges-only", lambda x: conv(jnp.pad(x[..., :2], 1), W), X),
    (
        "fold-pad",
        "spatial-edges-only",
        lambda x: conv(jax.lax.pad(x, 0.0, [(0, 0, n) for n, _ in PLANE]), W),
        X,
    ),
    (
        "fold-pad",
        "spatial-edges-only",
        lambda x: conv(jax.lax.pad(x, 0.0, [(-n, 0, 0) for n, _ in PLANE]), W),
        X,
    ),
    ("fold-pad", "single-consumer", lambda x: twice(jnp.pad(x, PLANE), lambda y: conv(y, W)), X),
    ("merge-reorders", "same-data", relabelled, X),
    ("cancel-reorders", "clean-spare-lanes", lambda x: layouts.reorder(x, x.layout), BLOCKED),
    ("replace-image-resize", "real-data", lambda x: jax.image.resize(x, (2, 5, 5, 4), "linear"), X * 1j),
    (
        "replace-image-resize",
        "proven",
        jax.grad(lambda x: jax.image.resize(x, (2, 5, 5, 4), "linear").sum()),
        X,
    ),
    (
        "replace-image-resize",
        "faster-on-gpu",
        lambda x: jax.image.resize(x, (2, 8, 12, 4), "nearest").max(-1),
        X,
    ),
    (
        "replace-image-resize",
        "faster-on-gpu",
        lambda x: jax.image.resize(jnp.tanh(x), (2, 2, 3, 4), "nearest"),
        X,
    ),
    (
        "replace-image-resize",
        "within-limits",
        lambda x: jax.lax.cond(False, lambda: jax.image.resize(x, (2**26 + 1,), "nearest")[:4], lambda: x),
        floats(4),
    ),
    ("enter-call", "keeps-derivatives", custom_resize, X),
    (
        "move-dequantize",
        "split-pays-off",
        lambda x: jaxops.fake_quantize(x, -1.0, 1.0, -1.0, 1.0).T,
        floats(200, 200),
    ),
    (
        "move-dequantize",
        "split-pays-off",
        lambda x: jnp.pad(jaxops.fake_quantize(x, 0.0, 1.0, 0.0, 1.0), 1),
        floats(200, 200),
    ),
    ("move-dequantize", "keeps-derivatives", lambda q: logged_fake_quantize(dequantized(q)), Q),
    ("move-dequantize", "nan-can-be-kept", logged_fake_quantize, X),
    ("move-dequantize", "constant-parameters", lambda q, s: max_pool(dequantized(q, s)), Q, jnp.float32(0.5)),
    (
        "move-dequantize",
        "constant-parameters",
        lambda x, h: max_pool(jaxops.fake_quantize(x, 0.0, h, 0.0, h)),
        X,
        jnp.float32(2),
    ),
]
# Each is the guard, the op, the scale and the zero point.
STUCK = [
    ("nearest-only", resized, 0.1, None),
    ("nearest-only", lambda x: interpolated(x, mode="cubic"), 0.1, None),
    ("constant-sizes", lambda x: resized(x, (0, 3), mode="nearest"), 0.1, None),
    ("no-pads", lambda x: interpolated(x, **PADS), 0.1, 3),
    ("no-pads", lambda x: interpolated(x, sizes=(2,), **PADS), 0.1, None),
    ("no-pads", lambda x: version_1(x, **PADS), 0.1, 3),
    ("no-align-corners", lambda x: resized(x, mode="nearest", align_corners=True), 0.1, None),
    (
        "no-align-corners",
        lambda x: interpolated(x, coordinate_transformation_mode="align_corners"),
        0.1,
        None,
    ),
    ("no-align-corners", lambda x: version_1(x, align_corners=True), 0.1, None),
    ("spatial-axes-in-v1", lambda x: version_1(x, axes=(1,)), 0.1, None),
    ("same-along-resized-axes", lambda x: interpolated(x, axes=(3,)), SCALES, None),
    ("per-channel", jax.nn.relu, np.asarray(positive(6, 4)), None),
    ("no-negative-scale", max_pool, -0.1, None),
    ("order-kept", lambda x: x.max(1), SCALES - 0.15, None),
    ("no-fill", lambda x: max_pool(x, [(0, 0), (2, 2), (0, 0), (0, 0)]), 0.1, None),
    ("no-fill", lambda x: jnp.take(x, np.array([0, 9]), 1), 0.1, None),
    ("constants-can-follow", lambda x: x.max(3), SCALES, None),
    ("same-within-windows", lambda x: max_pool(x, window=(1, 1, 1, 2)), SCALES, None),
    ("constants-can-follow", lambda x: x.reshape(-1), SCALES, None),
    ("constants-can-follow", lambda x: x.transpose(0, 3, 1, 2), SCALES, None),
    ("constants-can-follow", lambda x: x[..., np.array([2, 0])], SCALES, None),
    ("same-within-windows", lambda x: average_pool(x, window=(1, 1, 1, 2)), SCALES, None),
    ("no-counted-padding", lambda x: average_pool(x, "SAME", (1, 3, 3, 1)), 0.1, 3),
    ("no-zero-point", jax.nn.relu, 0.1, 3),
    ("no-zero-point", jax.nn.leaky_relu, 0.1, 3),
    ("no-negative-scale", jax.nn.relu, -0.1, None),
    ("per-tensor", jax.nn.relu6, SCALES, None),
    ("bounds-survive", lambda x: jnp.log(jnp.clip(x, 1e-7, 1)), 0.1, 100),
    ("all-dequantized", lambda x: jnp.concatenate([x, X]), 0.1, None),
    ("all-dequantized", lambda x: jnp.concatenate([x, dequantized(x.astype("uint8"))]), 0.1, None),
    ("joinable", lambda x: jnp.concatenate([x, dequantized(x.astype("int8"), 2.0)]), SCALES, None),
    ("whole-fill", lambda x: jnp.pad(x, PLANE, constant_values=0.5), 0.1, None),
    ("whole-fill", lambda x: jnp.pad(x, PLANE, constant_values=300), 0.1, None),
    ("one-padded-axis", lambda x: jnp.pad(x, PLANE), 0.1, 3),
]
CASES += [
    ("move-dequantize", guard, lambda q, op=op, m=scale, z=zero_point: op(dequantized(q, m, z)), Q)
    for guard, op, scale, zero_point in STUCK
]
CASES.append(
    ("move-dequantize", "exact-in-float", lambda q: jax.nn.leaky_relu(q.astype("float16") * 0.25), Q)
)


WIDE, WIDE_WEIGHTS = floats(1, 32, 32, 64), floats(3, 3, 64, 64)
CASES += [
    ("choose-layout", "has-cpu-kernels", lambda x: conv(x, W), X),
    ("choose-layout", "is-a-layer", lambda x: conv(x, W, PLANE[1:3], lhs_dilation=(2, 2)), X),
    ("choose-layout", "is-a-layer", lambda q: conv(q, Q[:, :3, :4]), Q),
    ("choose-layout", "beats-xla", lambda x: conv(x, W), X),
    ("choose-layout", "beats-xla", lambda x: conv(x, WIDE_WEIGHTS[..., :2]), WIDE),
    ("choose-layout", "beats-xla", lambda x, w: x @ w, WIDE, WIDE_WEIGHTS[0, 0]),
    ("use-winograd", "inexact-anyway", lambda x: conv(x, np.abs(WIDE_WEIGHTS)), WIDE),
    ("use-winograd", "inexact-anyway", lambda x: conv(x, np.round(np.asarray(WIDE_WEIGHTS))), WIDE),
    (
        "use-winograd",
        "inexact-anyway",
        lambda x: conv(x, WIDE_WEIGHTS * np.float32([1, 1, 0])[:, None, None]),
        WIDE,
    ),
    ("use-winograd", "precision-allows", lambda x: conv(x, WIDE_WEIGHTS, precision="highest"), WIDE),
    ("use-winograd", "known-finite-weights", lambda x, w: conv(x, w), WIDE, WIDE_WEIGHTS),
]
BYTES, STEPS = integers(1, 32, 32, 64), dequantized(integers(3, 3, 64, 64))
LONG = np.ones((66000, 8), np.float32)
INTEGER_CASES = [
    ("one-whole-zero-point", lambda q: conv(dequantized(q, 0.1, 0.5), STEPS), BYTES),
    ("one-whole-zero-point", lambda q: conv(dequantized(q, positive(64)), STEPS), BYTES),
    ("int8-weights", lambda q: conv(dequantized(q), WIDE_WEIGHTS), BYTES),
    ("has-int8-kernel", lambda q: conv(dequantized(q), STEPS[:, :, :2], feature_group_count=32), BYTES),
    ("sums-fit", lambda q: dequantized(q, 0.5) @ LONG, integers(2, len(LONG))),
    ("fills-vectors", lambda q: conv(dequantized(q), STEPS[..., :2]), BYTES),
    ("repays-a-kernel", lambda q: conv(dequantized(q), STEPS[:, :, :4, :8]), Q),
]
CASES += [("move-dequantize", *case) for case in INTEGER_CASES]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]} {case[1]}")
def test_refusal(case, monkeypatch):
    rule, guard, fn, *args = case
    if guard == "faster-on-gpu":
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        args = [np.asarray(x) for x in args]
    is_for_cpus = rule in ("choose-layout", "use-winograd") or guard in {each[0] for each in INTEGER_CASES}
    if is_for_cpus and jax.default_backend() != "cpu":
        pytest.skip("layer kernels are for CPUs")
    with jaxops.backend("xla" if guard == "has-cpu-kernels" else "auto"):
        report = explain(fn, *args)
    assert (rule, guard) in refused(report), report
    for decision in report.decisions:
        assert decision.reason and "tests" in decision.source
    tolerance = 1e-2 if any(x.dtype.itemsize == 2 for x in jax.tree.leaves(args)) else 2e-5
    assert_close(jax.jit(optimize(fn))(*args), jax.jit(fn)(*args), tolerance)


def test_every_guard_has_a_case():
    guards = {guard.name for rule in DEFAULT_RULES for guard in rule.guards}
    assert guards <= {case[1] for case in CASES}
