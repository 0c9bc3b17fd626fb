"""The pass: unchanged photo pipelines under `optimize`, each rule on and off, and the pass's own time."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
import layouts
from benchmarks.timing import Table, geometric_mean, jitted, race, seconds
from fusion_rules import DEFAULT_RULES, explain, optimize
from jaxops import QParams, QTensor

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
Case = tuple[Any, ...]  # a function and its arguments


def floats(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def octets(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def conv(x: jax.Array, w: Any, padding: str = "SAME", groups: int = 1) -> jax.Array:
    numbers = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, w, (1, 1), padding, None, None, numbers, groups)


def batch_norm(y: jax.Array) -> jax.Array:
    mean, variance = floats(y.shape[-1]), jnp.asarray(1 + abs(floats(y.shape[-1])))
    return (y - mean) * (jax.lax.rsqrt(variance + 1e-5) * 0.5) + 0.1


def doubled(x: Any, **options: Any) -> jax.Array:
    return jaxops.resize(x, scale=2, axes=(1, 2), **options)


def pool(x: jax.Array, start: float, combine: Any, size: int = 3) -> jax.Array:
    return jax.lax.reduce_window(x, start, combine, (1, size, size, 1), (1, 2, 2, 1), "VALID")


def real(q: jax.Array, zero_point: int = 0) -> jax.Array:
    return jaxops.dequantize(QTensor(q, QParams(0.05, zero_point, "uint8")))


def photo_pipelines() -> dict[str, Case]:
    def to(x: jax.Array, height: int, width: int, method: str, antialias: bool = True) -> jax.Array:
        return jax.image.resize(x, (*x.shape[:-3], height, width, 3), method, antialias)

    return {
        "1080p to 224, linear, normalised": (
            lambda x: (to(x.astype("float32") / 255, 224, 224, "linear") - MEAN) / STD,
            octets(2, 1080, 1920, 3),
        ),
        "720p to 384, cubic, to [-1, 1], under vmap": (
            jax.vmap(lambda x: to(x, 384, 384, "cubic") / 127.5 - 1),
            octets(2, 720, 1280, 3),
        ),
        "normalised, then 375x500 to 224, to bfloat16": (
            lambda x: to((x / 255 - MEAN) / STD, 224, 224, "linear").astype("bfloat16"),
            octets(8, 375, 500, 3),
        ),
        "720p to 384x640, no antialias, to NCHW": (
            lambda x: (to(x, 384, 640, "linear", False) / 255).transpose(0, 3, 1, 2),
            octets(2, 720, 1280, 3),
        ),
        "1200x1600 to 300x400, lanczos3, to uint8": (
            lambda x: to(x, 300, 400, "lanczos3").round().clip(0, 255).astype("uint8"),
            octets(1200, 1600, 3),
        ),
        "float32 540p to 1080p, cubic, clipped": (
            lambda x: to(x, 1080, 1920, "cubic").clip(0, 1),
            floats(1, 540, 960, 3),
        ),
    }


def rule_cases() -> list[tuple[str, str, Case]]:
    x, q, skip = floats(2, 56, 56, 64), octets(2, 112, 112, 64), floats(2, 112, 112, 64)
    w, pointwise, depthwise = floats(3, 3, 64, 64) / 24, floats(1, 1, 64, 64) / 8, floats(3, 3, 1, 64)
    dense, edges = floats(1024, 1024) / 32, [(0, 0), (1, 1), (1, 1), (0, 0)]
    steps = np.rint(w * 512).clip(-127, 127) / 512
    blocked = layouts.pack(q, "b_fs_yx_fsv32", "NHWC")

    def through_layouts(x: jax.Array) -> Any:
        return layouts.unpack(
            layouts.reorder(layouts.pack(x, "b_fs_yx_fsv16", "NHWC"), "fs_b_yx_fsv32"), "NCHW"
        )

    def fake(x: jax.Array) -> jax.Array:
        return jaxops.fake_quantize(x, 0.0, 2.55, 0.0, 2.55)

    return [
        ("fuse-activation", "resize, relu", (lambda x: jax.nn.relu(doubled(x)), x)),
        ("fuse-activation", "resize, gelu", (lambda x: jax.nn.gelu(doubled(x)), x)),
        ("fuse-activation", "resize, silu", (lambda x: jax.nn.silu(doubled(x)), x)),
        ("fuse-activation", "resize, mish", (lambda x: jax.nn.mish(doubled(x)), x)),
        ("fuse-activation", "small resize, relu", (lambda x: jax.nn.relu(doubled(x)), floats(1, 8, 8, 3))),
        ("fuse-activation", "convolution, bias, relu", (lambda x: jax.nn.relu(conv(x, w) + floats(64)), x)),
        ("fuse-scale", "resize, normalise", (lambda x: (doubled(x) - MEAN) / STD, floats(2, 224, 224, 3))),
        (
            "fuse-scale",
            "bytes, normalise, to NCHW",
            (lambda x: ((doubled(x) - MEAN) / STD).transpose(0, 3, 1, 2), octets(2, 224, 224, 3)),
        ),
        ("fuse-eltwise", "nearest, residual", (lambda x, skip: doubled(x, mode="nearest") + skip, x, skip)),
        ("fuse-quantize", "resize, quantize", (lambda x: jaxops.quantize(doubled(x), QParams(0.05)), x)),
        ("fuse-dequantize", "resize, dequantize", (lambda q: real(doubled(q)), q[:, :56, :56])),
        ("fuse-cast", "resize, to bfloat16", (lambda x: doubled(x).astype("bfloat16"), x)),
        (
            "fuse-input",
            "bytes / 255, shrink",
            (lambda x: jaxops.resize(x / 255, (224, 224)), octets(2, 720, 1280, 3)),
        ),
        ("fuse-input", "dequantize, enlarge", (lambda q: doubled(real(q, 128)), q[:, :56, :56])),
        ("fuse-scale", "3x3, batch norm", (lambda x: jax.nn.relu(batch_norm(conv(x, w))), x)),
        ("fuse-scale", "1x1, batch norm", (lambda x: jax.nn.relu(batch_norm(conv(x, pointwise))), x)),
        ("fuse-scale", "the same, weights passed", (lambda x, w: jax.nn.relu(batch_norm(conv(x, w))), x, w)),
        ("fold-batch-norm", "deep matmul", (lambda x: batch_norm(x @ dense), floats(512, 1024))),
        ("fold-pad", "3x3", (lambda x: conv(jnp.pad(x, edges), w, "VALID"), x)),
        ("fold-pad", "depthwise", (lambda x: conv(jnp.pad(x, edges), depthwise, "VALID", 64), x)),
        ("move-dequantize", "nearest", (lambda q: doubled(real(q, 128), mode="nearest"), q[:, :56, :56])),
        (
            "move-dequantize",
            "nearest, blocked",
            (lambda q: jaxops.resize(real(q, 128), (150, 150), mode="nearest"), blocked),
        ),
        ("move-dequantize", "max pool", (lambda q: pool(real(q, 128), -np.inf, jax.lax.max), q)),
        ("move-dequantize", "average pool", (lambda q: pool(real(q, 128), 0.0, jax.lax.add, 2) / 4, q)),
        ("move-dequantize", "relu6", (lambda q: jax.nn.relu6(real(q, 128)), q)),
        ("move-dequantize", "transpose", (lambda q: real(q).transpose(0, 3, 1, 2), q)),
        (
            "move-dequantize",
            "concatenate",
            (lambda q, r: jnp.concatenate([real(q), real(r, 3)], 3), q, q[::-1]),
        ),
        ("move-dequantize", "pad", (lambda q: jnp.pad(real(q), edges), q)),
        ("move-dequantize", "reflect pad", (lambda q: jnp.pad(real(q), edges, "reflect"), q)),
        ("move-dequantize", "reduce max", (lambda q: real(q).max((1, 2)), q)),
        ("move-dequantize", "reduce max of channels", (lambda q: real(q).max(3), q)),
        ("move-dequantize", "gather", (lambda q: real(q)[:, np.arange(0, 112, 3)], q)),
        ("move-dequantize", "fake_quantize, max pool", (lambda x: pool(fake(x), -np.inf, jax.lax.max), skip)),
        (
            "move-dequantize",
            "fake_quantize, nearest, convolution",
            (lambda x: conv(doubled(fake(x), mode="nearest"), steps), x),
        ),
        (
            "move-dequantize",
            "fake_quantize, reflect pad, convolution",
            (lambda x: conv(jnp.pad(fake(x), edges, "reflect"), steps, "VALID"), x),
        ),
        (
            "replace-image-resize",
            "features, linear",
            (lambda x: jax.image.resize(x, skip.shape, "linear"), x),
        ),
        (
            "replace-image-resize",
            "features, nearest",
            (lambda x: jax.image.resize(x, skip.shape, "nearest"), x),
        ),
        (
            "replace-image-resize",
            "small",
            (lambda x: jax.image.resize(x, (1, 16, 16, 3), "linear"), floats(1, 8, 8, 3)),
        ),
        ("replace-image-resize", "gradient", (lambda x: jax.image.resize(x, skip.shape, "linear"), x)),
        ("merge-reorders", "three reorders", (through_layouts, skip)),
        (
            "cancel-reorders",
            "pack, unpack",
            (lambda x: layouts.unpack(layouts.pack(x, "b_fs_yx_fsv16", "NHWC")) + 1, skip),
        ),
    ]


def compare(functions: dict[str, Callable[..., Any]], *args: Any) -> dict[str, float]:
    """Times them, after checking each against the first. An integer may be a step away at a tie."""
    runs = {name: jitted(function, *args) for name, function in functions.items()}
    expected, *others = (jax.tree.leaves(run())[0] for run in runs.values())
    step = {1: 1, 2: 2e-2}.get(expected.dtype.itemsize, 2e-3)
    for actual in others:
        np.testing.assert_allclose(np.float32(actual), np.float32(expected), atol=step, rtol=1e-3)
    return race(runs)


def time_photo_pipelines() -> None:
    table, ratios = (
        Table("Unchanged jax.image pipelines (ms)", ["pipeline", "jit", "optimize", "speed-up"]),
        [],
    )
    for name, (function, *args) in photo_pipelines().items():
        times = compare({"plain": function, "optimized": optimize(function)}, *args)
        ratios.append(times["plain"] / times["optimized"])
        table.row(name, times["plain"], times["optimized"], ratios[-1])
    table.row("geometric mean", "", "", geometric_mean(ratios))


def time_rules(only: str = "") -> None:
    columns = ["rule", "program", "jit", "rule off", "rule on", "on against off", "on against jit"]
    table = Table("Each rule on and off (ms)", columns)
    for rule, name, (function, *args) in rule_cases():
        if not rule.startswith(only):
            continue
        if not any(each.applied and each.rule == rule for each in explain(function, *args).decisions):
            raise AssertionError(f"{rule} does not apply to {name}")
        off = optimize(function, rules=DEFAULT_RULES.without(rule))
        functions = {"plain": function, "off": off, "on": optimize(function)}
        if name == "gradient":
            functions = {key: jax.grad(lambda x, f=f: (f(x) ** 2).sum()) for key, f in functions.items()}
        times = compare(functions, *args)
        table.row(rule, name, *times.values(), times["off"] / times["on"], times["plain"] / times["on"])


def time_the_pass() -> None:
    w, mean, variance = floats(3, 3, 8, 8), jnp.asarray(floats(8)), jnp.ones(8)
    layers = {
        "convolution, batch norm, relu": lambda x: jax.nn.relu(
            (conv(x, w) - mean) * (jax.lax.rsqrt(variance + 1e-5) * 2) + mean
        ),
        "resize, bias, gelu": lambda x: jax.nn.gelu(jaxops.resize(x, (17 - x.shape[1],), axes=1) + mean),
        "one elementwise chain": lambda x: jnp.sin(x) * 2,
        "quantize, dequantize, flip": lambda x: jnp.flip(
            real(jaxops.quantize(x, QParams(0.05, 0, "uint8")).values), 1
        ),
    }
    table = Table(
        "The pass itself (s)", ["program", "equations", "tracing alone", "with optimize", "explain"]
    )
    x = jax.ShapeDtypeStruct((1, 8, 8, 8), "float32")
    for name, layer in layers.items():
        for equations in (2000, 20000):
            count = equations // len(jax.make_jaxpr(layer)(x).eqns)

            def program(x: jax.Array, layer: Any = layer, count: int = count) -> jax.Array:
                return functools.reduce(lambda x, _: layer(x), range(count), x)

            gc.collect()
            runs = [functools.partial(jax.make_jaxpr(f), x) for f in (program, optimize(program))]
            table.row(name, equations, *map(seconds, [*runs, functools.partial(explain, program, x)]))


def main() -> None:
    time_photo_pipelines()
    time_rules()
    time_the_pass()


if __name__ == "__main__":
    main()
