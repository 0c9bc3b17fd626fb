"""Each function of `jaxops.conventions` beside its own library, with that library at its best."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cv2
import jax
import numpy as np
import torch
from absl import flags
from PIL import Image

from benchmarks import peers
from benchmarks.timing import THREADS, Table, geometric_mean, jitted, race, seconds
from benchmarks.workloads import Workload
from jaxops import conventions

ONLY = flags.DEFINE_list("libraries", [], "Limits the conventions benchmark to these libraries.")

# Workloads that OpenVINO and ONNX Runtime both cover.
RUNTIME_WORKLOADS = [
    Workload("float32", 1, 21, (128, 128), (512, 512), "linear", False),
    Workload("float32", 2, 64, (48, 64), (96, 128), "nearest", True),
    Workload("float32", 1, 3, (540, 960), (720, 1280), "cubic", False),
    Workload("uint8", 4, 3, (720, 1280), (384, 640), "linear", True),
    Workload("uint8", 4, 3, (720, 1280), (224, 224), "cubic", True, antialias=True),
    Workload("float32", 1, 4, (32, 48, 48), (64, 96, 96), "linear", False),
]


def noise(dtype, *shape):
    rng = np.random.default_rng(0)
    return (
        rng.integers(256, size=shape, dtype=np.uint8) if dtype == "uint8" else rng.random(shape, np.float32)
    )


# Each library yields rows of (title, our function, its input, the tolerance, ways). A way is a call of the
# library and a function that brings its result into the form of ours.


def torch_rows():
    for dtype, shape, size, options in [
        ("float32", (2, 21, 128, 128), (512, 512), {"mode": "bilinear"}),
        ("float32", (8, 64, 33, 33), (129, 129), {"mode": "bilinear", "align_corners": True}),
        ("float32", (2, 256, 50, 68), (100, 136), {"mode": "nearest"}),
        ("float32", (2, 3, 720, 1280), (613, 1091), {"mode": "bicubic"}),
        ("float32", (4, 3, 512, 512), (100, 100), {"mode": "area"}),
        ("float32", (1, 4, 32, 48, 48), (64, 96, 96), {"mode": "trilinear"}),
        ("float32", (16, 2, 48000), (44100,), {"mode": "linear"}),
        ("uint8", (4, 3, 1080, 1920), (224, 224), {"mode": "bilinear", "antialias": True}),
        ("uint8", (4, 3, 375, 500), (256, 341), {"mode": "bicubic", "antialias": True}),
        ("uint8", (4, 3, 720, 1280), (384, 640), {"mode": "bilinear"}),
    ]:
        x = noise(dtype, *shape)
        calls = (
            partial(torch.nn.functional.interpolate, each, size, **options) for each in peers.torch_formats(x)
        )
        ours = partial(conventions.torch_interpolate, size=size, **options)
        title = (size, options["mode"], *list(options)[1:])
        yield title, ours, x, 1 if dtype == "uint8" else 1e-4, [(call, np.asarray) for call in calls]


def pillow_rows():
    with ThreadPoolExecutor(THREADS) as pool:  # Pillow resizes on one thread, but releases the GIL.
        for dtype, shape, size, name, gap in [
            ("uint8", (4, 1080, 1920, 3), (224, 224), "bilinear", None),
            ("uint8", (8, 375, 500, 3), (341, 256), "bicubic", None),
            ("uint8", (2, 540, 960, 3), (1920, 1080), "lanczos", None),
            ("uint8", (4, 720, 1280, 1), (640, 384), "bicubic", None),
            ("uint8", (4, 720, 1280, 1), (500, 333), "nearest", None),
            ("uint8", (2, 1024, 1024, 4), (300, 300), "bicubic", None),
            ("uint8", (2, 256, 256, 4), (700, 700), "bilinear", None),
            ("uint8", (4, 3000, 4000, 3), (256, 192), "bicubic", 2.0),
            ("float32", (4, 480, 640, 1), (256, 192), "bicubic", None),
        ]:
            x = noise(dtype, *shape)
            images = [Image.fromarray(image.squeeze()) for image in x]
            resize = partial(
                Image.Image.resize, size=size, resample=Image.Resampling[name.upper()], reducing_gap=gap
            )
            way = (lambda resize=resize, images=images: list(pool.map(resize, images)), np.array)
            ours = partial(conventions.pillow_resize, size=size, resample=name, reducing_gap=gap)
            title = (size[::-1], name, "reducing_gap") if gap else (size[::-1], name)
            yield title, ours, x, 0 if dtype == "uint8" else 1e-4, [way]


def opencv_rows():
    def resize_each(images, results, size, name):
        for image, result in zip(images, results, strict=True):
            cv2.resize(image, size, result, interpolation=getattr(cv2, f"INTER_{name.upper()}"))
        return results

    for dtype, shape, size, name in [
        ("uint8", (4, 720, 1280, 3), (640, 384), "linear"),
        ("uint8", (4, 720, 1280, 3), (640, 384), "linear_exact"),
        ("uint8", (4, 1080, 1920, 3), (224, 224), "area"),
        ("uint8", (4, 1080, 1920, 3), (960, 540), "area"),
        ("uint8", (2, 480, 640, 3), (1280, 960), "cubic"),
        ("uint8", (4, 720, 1280, 1), (500, 333), "nearest"),
        ("uint8", (2, 480, 640, 3), (800, 600), "lanczos4"),
        ("float32", (2, 480, 640, 3), (1000, 750), "linear"),
        ("float32", (2, 720, 1280, 1), (1091, 613), "cubic"),
    ]:
        x = noise(dtype, *shape)
        results = np.empty((shape[0], *size[::-1], shape[-1]), dtype)
        ours = partial(conventions.opencv_resize, dsize=size, interpolation=name)
        tolerance = 1e-3 if dtype == "float32" else 0 if name in ("nearest", "linear_exact") else 1
        yield (
            (size[::-1], name),
            ours,
            x,
            tolerance,
            [(partial(resize_each, x, results, size, name), np.asarray)],
        )


def runtime_rows(library, resize):
    for workload in RUNTIME_WORKLOADS:
        x, to = workload.data(), -1 if workload.channels_last else 1
        ways = [
            (run, lambda y, restore=restore, to=to: np.moveaxis(restore(y), 1, to))
            for run, restore in peers.PEERS[library](workload, np.ascontiguousarray(np.moveaxis(x, to, 1)))
        ]
        title = (workload.size, workload.mode, *["antialias"] * workload.antialias)
        yield title, partial(resize, workload), x, 1 if x.itemsize == 1 else 1e-2, ways


def interpolate(workload, x):
    mode = (
        f"bi{workload.mode}_pillow" if workload.antialias else workload.mode.replace("linear", "linear_onnx")
    )
    a = -0.5 if workload.antialias else -0.75
    return conventions.interpolate(x, mode=mode, sizes=workload.size, axes=workload.axes, cube_coeff=a)


def onnx_resize(workload, x):
    options = {"axes": workload.axes, "mode": workload.mode, "antialias": workload.antialias}
    return conventions.onnx_resize(x, sizes=workload.size, **options)


def tensorflow_rows():
    import tensorflow as tf

    for dtype, shape, size, method, antialias in [
        ("uint8", (4, 720, 1280, 3), (224, 224), "bilinear", False),
        ("float32", (2, 64, 64, 64), (128, 128), "bilinear", False),
        ("float32", (2, 64, 64, 64), (128, 128), "nearest", False),
        ("float32", (4, 375, 500, 3), (299, 299), "bicubic", False),
        ("uint8", (2, 720, 1280, 3), (224, 224), "lanczos3", True),
        ("float32", (2, 720, 1280, 3), (224, 224), "area", False),
    ]:
        x, options = noise(dtype, *shape), {"size": size, "method": method, "antialias": antialias}
        eager = partial(tf.image.resize, **options)
        ways = [(partial(each, tf.constant(x)), np.asarray) for each in (eager, tf.function(eager))]
        title = (size, method, *["antialias"] * antialias)
        yield title, partial(conventions.tf_resize, **options), x, 1e-4 * x.max(), ways
    x, options = noise("float32", 2, 65, 65, 21), {"size": (513, 513), "align_corners": True}
    way = (partial(tf.compat.v1.image.resize, tf.constant(x), **options), np.asarray)
    yield (
        ((513, 513), "v1 bilinear", "align_corners"),
        partial(conventions.tf_v1_resize, **options),
        x,
        1e-4,
        [way],
    )


def jax_rows():
    for dtype, shape, size, method in [
        ("uint8", (2, 720, 1280, 3), (224, 224), "linear"),
        ("float32", (2, 64, 64, 64), (128, 128), "nearest"),
        ("float32", (1, 270, 480, 3), (540, 960), "cubic"),
        ("float32", (1, 14, 14, 768), (24, 24), "cubic"),
    ]:
        x, options = noise(dtype, *shape), {"shape": (shape[0], *size, shape[-1]), "method": method}
        way = (jitted(partial(jax.image.resize, **options), x), np.asarray)
        yield (size, method), partial(conventions.jax_resize, **options), x, 1e-5 * x.max(), [way]


LIBRARIES = {
    "torch": torch_rows,
    "Pillow": pillow_rows,
    "OpenCV": opencv_rows,
    "OpenVINO": partial(runtime_rows, "OpenVINO", interpolate),
    "ONNX Runtime": partial(runtime_rows, "ONNX Runtime", onnx_resize),
    "TensorFlow": tensorflow_rows,
    "jax.image": jax_rows,
}


def fastest(ways, expected, tolerance):
    """The quickest of the ways that the library supports. Each must agree with our result."""
    times = {}
    for run, restore in ways:
        try:
            result = restore(run()).reshape(expected.shape)
        except RuntimeError:  # ONNX Runtime has some modes in one memory order only.
            continue
        np.testing.assert_allclose(expected.astype(np.float32), result, rtol=0, atol=tolerance)
        times[run] = min(seconds(run) for _ in range(3))
    return min(times, key=times.get)


def main():
    table = Table("Conventions", ["Library", "Workload", "jaxops, ms", "Library, ms", "Speed-up"])
    summaries = []
    for library in ONLY.value or LIBRARIES:
        if library == "TensorFlow" and not importlib.util.find_spec("tensorflow"):
            summaries.append("TensorFlow: not installed")
            continue
        ratios = []
        for (size, *details), resize, x, tolerance, ways in LIBRARIES[library]():
            ours = jitted(resize, x)
            times = race({"ours": ours, "theirs": fastest(ways, np.asarray(ours()), tolerance)})
            ratios.append(times["theirs"] / times["ours"])
            title = f"{x.dtype} {x.shape} to {'x'.join(map(str, size))}, {', '.join(details)}"
            table.row(library, title, times["ours"], times["theirs"], ratios[-1])
        summaries.append(
            f"{library}: geometric mean {geometric_mean(ratios):.2f}x, worst row {min(ratios):.2f}x"
        )
    print("", *summaries, sep="\n- ")
