"""Whole networks under `to_int8`, beside our float32 and OpenVINO with NNCF, on the same photographs."""

import contextlib
import functools
import logging
import sys
import time

import jax
import nncf
import numpy as np
from openvino._offline_transformations import apply_moc_transformations
from PIL import Image
from skimage import data

from benchmarks import models
from benchmarks.networks import MEAN, STD, channels_first
from benchmarks.openvino_models import as_contestant, openvino_model
from benchmarks.timing import Table, geometric_mean, jitted, race
from fusion_rules import optimize, to_int8

# Random weights would say nothing about accuracy, and EfficientNet's trained ones are the hard case.
TRAINED = models.TRAINED | {
    "resnet50": "timm/resnet50.a1_in1k",
    "efficientnet_b0": "timm/efficientnet_b0.ra_in1k",
}
CALIBRATION_PHOTOS = ("astronaut", "coffee", "immunohistochemistry", "camera", "grass", "colorwheel", "coins")
EVALUATION_PHOTOS = ("chelsea", "rocket", "hubble_deep_field", "retina", "brick", "clock")


def crops(names, count, seed=0):
    """Random crops, scales and flips of scikit-image's photographs, normalised and 224x224."""
    rng, results = np.random.default_rng(seed), []
    photos = [Image.fromarray(getattr(data, name)()).convert("RGB") for name in names]
    for number in range(count):
        photo = photos[number % len(photos)]
        side = int(rng.uniform(0.5, 1) * min(photo.size))
        left, top = (int(rng.integers(length - side + 1)) for length in photo.size)
        crop = np.asarray(photo.resize((224, 224), Image.BILINEAR, (left, top, left + side, top + side)))
        results.append(crop[:, :: rng.choice([-1, 1])])
    return (np.stack(results) - MEAN) / STD


def centred_cosine(actual, expected):
    """The mean over photographs."""
    a, b = (np.reshape(x, (len(x), -1)) for x in (actual, expected))
    a, b = (x - x.mean(axis=1, keepdims=True) for x in (a, b))
    return float(np.mean((a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)))


def with_nncf(name, weights, photos):
    dataset = nncf.Dataset(list(channels_first(photos)[:, None]))
    model = openvino_model(name, weights, (1, 3, 224, 224))
    # As OpenVINO's converter does. It folds batch norms, without which NNCF corrects no biases.
    apply_moc_transformations(model, cf=True)
    with contextlib.redirect_stdout(sys.stderr):  # its progress bars
        return nncf.quantize(model, dataset, subset_size=len(photos))


def main(names=tuple(models.NETWORKS)):
    nncf.set_log_level(logging.ERROR)
    calibration, unseen = crops(CALIBRATION_PHOTOS, 100), crops(EVALUATION_PHOTOS, 48)
    accuracy, latency = [], []
    for name in names:
        weights = models.load_weights(name, TRAINED)
        network, start = functools.partial(models.in_jax, name, weights), time.perf_counter()
        fast = to_int8(network, np.split(calibration, 25))
        seconds, peer = time.perf_counter() - start, with_nncf(name, weights, calibration)
        exact, is_int8 = jax.jit(optimize(network)), fast.calibration["is_int8"]
        expected, ours = (np.concatenate([f(x) for x in np.split(unseen, 6)]) for f in (exact, fast))
        image = channels_first(unseen[:1])
        infer, theirs = as_contestant(peer, image), []
        for image[0] in channels_first(unseen):
            theirs.append(infer()[0].copy())
        cosines = centred_cosine(ours, expected), centred_cosine(theirs, channels_first(expected))
        assert cosines[0] > 0.95
        kind = "trained" if name in TRAINED else "random"
        layers, error = f"{is_int8.sum()} of {len(is_int8)}", f"{fast.calibration['model_error']:.3f}"
        accuracy.append((name, kind, layers, error, *(f"{x:.4f}" for x in cosines), seconds))
        for batch in (1, 8):
            images = unseen[:batch]
            contestants = {"ours": jitted(fast, images), "peer": as_contestant(peer, channels_first(images))}
            times = race(contestants | {"float": jitted(exact, images)})
            ratios = times["peer"] / times["ours"], times["float"] / times["ours"]
            latency.append((name, batch, *times.values(), *ratios))
        jax.clear_caches()

    columns = ["to_int8, ms", "OpenVINO int8, ms", "jaxops float32, ms", "Over OpenVINO", "Over float32"]
    table = Table("Networks in int8 at 224x224", ["Network", "Batch", *columns])
    for row in latency:
        table.row(*row)
    for title, column in (("OpenVINO", -2), ("float32", -1)):
        ratios = [row[column] for row in latency]
        print(f"\nOver {title}: geometric mean {geometric_mean(ratios):.2f}x, worst row {min(ratios):.2f}x")
    columns = ["Weights", "Layers in int8", "Measured error", "to_int8", "NNCF", "Calibrating on 100, s"]
    table = Table("Cosine of centred logits against float32, on other photographs", ["Network", *columns])
    for row in accuracy:
        table.row(*row)
