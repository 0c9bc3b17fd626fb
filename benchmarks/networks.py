"""Whole networks under `optimize`, beside plain `jax.jit` and OpenVINO in float32."""

import functools
import multiprocessing
import sys
import time
from pathlib import Path

import jax
import numpy as np
from skimage import data

import jaxops
from benchmarks import models
from benchmarks.openvino_models import in_openvino
from benchmarks.timing import Table, geometric_mean, jitted, race
from fusion_rules import optimize

MEAN, STD = np.float32([123.7, 116.3, 103.5]), np.float32([58.4, 57.1, 57.4])


def photographs(batch):
    """Normalised, 224x224 and channels last."""
    photos = [getattr(data, name)() for name in ("chelsea", "coffee", "astronaut", "rocket")]
    resized = [np.asarray(jaxops.resize(photo, (224, 224), dtype="float32")) for photo in photos]
    return (np.stack([resized[number % 4] for number in range(batch)]) - MEAN) / STD


def channels_first(images):
    return np.ascontiguousarray(np.moveaxis(images, -1, 1)) if images.ndim == 4 else images


def compare_latency():
    columns = [
        "jaxops, ms",
        "OpenVINO, ms",
        "jax.jit, ms",
        "Over OpenVINO",
        "Over jax.jit",
        "First call, s",
        "Largest error",
    ]
    table = Table("Networks at 224x224, weights closed over", ["Network", "Batch", *columns])
    ratios = []
    for name in models.NETWORKS:
        weights = models.load_weights(name)
        network = functools.partial(models.in_jax, name, weights)
        for batch in (1, 8):
            images, start = photographs(batch), time.perf_counter()
            ours = jitted(optimize(network), images)
            first_call = time.perf_counter() - start
            plain, peer = jitted(network, images), in_openvino(name, weights, channels_first(images))
            error = float(abs(ours() - plain()).max())
            assert error < 2e-3
            np.testing.assert_allclose(peer(), channels_first(np.asarray(ours())), atol=2e-3)
            times = race({"ours": ours, "peer": peer, "plain": plain})
            ratios.append((times["peer"] / times["ours"], times["plain"] / times["ours"]))
            table.row(name, batch, *times.values(), *ratios[-1], first_call, error)
            jax.clear_caches()
    for title, column in zip(("OpenVINO", "jax.jit"), zip(*ratios, strict=True), strict=True):
        print(f"\nOver {title}: geometric mean {geometric_mean(column):.2f}x, worst row {min(column):.2f}x")


def compare_other_calls():
    table = Table(
        "Other ways to call them, at batch 1", ["Network", "Call", "jaxops, ms", "jax.jit, ms", "Speed-up"]
    )
    for name in models.TRAINED:
        weights, images = models.load_weights(name), photographs(1)
        network = functools.partial(models.in_jax, name)
        closed = functools.partial(network, weights)
        calls = {
            "channels first": (
                lambda wrap, f=closed: wrap(functools.partial(f, order="NCHW")),
                channels_first(images),
            ),
            "weights as arguments": (lambda wrap, f=network: wrap(f), weights, images),
            "vmap": (lambda wrap, f=closed: jax.vmap(wrap(f)), images[None]),
            "grad": (lambda wrap, f=closed: jax.grad(lambda x: wrap(f)(x).sum()), images),
        }
        for call, (build, *arguments) in calls.items():
            ours, plain = (jitted(build(wrap), *arguments) for wrap in (optimize, lambda f: f))
            # By the median, since rounding can move a value across a kink, which changes its gradient.
            assert np.median(abs(ours() - plain())) < 1e-4 * np.median(abs(plain()))
            times = race({"ours": ours, "plain": plain})
            table.row(name, call, *times.values(), times["plain"] / times["ours"])


def run_once(name, wrap):
    """In a process of its own. Returns the peak and the remaining resident megabytes."""
    network = jax.jit(wrap(functools.partial(models.in_jax, name, models.load_weights(name))))
    network(np.zeros((8, 224, 224, 3), np.float32)).block_until_ready()
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return [int(status[field].split()[0]) / 1024 for field in ("VmHWM", "VmRSS")]


def compare_memory():
    columns = ["Weights", "Peak: jaxops", "Peak: jax.jit", "Afterwards: jaxops", "Afterwards: jax.jit"]
    table = Table(
        "Resident megabytes of a process that compiles and runs one batch of 8", ["Network", *columns]
    )
    for name in ("resnet18", "mobilenetv2", "resnet50"):
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            ours, plain = (pool.apply(run_once, (name, wrap)) for wrap in (optimize, functools.partial))
        weights = sum(each.nbytes for each in models.load_weights(name).values()) / 2**20
        table.row(name, weights, ours[0], plain[0], ours[1], plain[1])


def main():
    compare_latency()
    compare_other_calls()
    if sys.platform == "linux":
        compare_memory()
