"""uint8 photographs to normalised float32: one fused kernel, beside torch's chain and plain JAX."""

import time

import jax
import numpy as np
import torch
from PIL import Image
from skimage import data

import jaxops
from benchmarks import peers, workloads
from benchmarks.timing import Table, jitted, race, summary
from fusion_rules import optimize

MEAN, STD = np.float32([123.7, 116.3, 103.5]), np.float32([58.4, 57.1, 57.4])
CASES = [
    (4, 1080, 1920, 224),
    (32, 375, 500, 224),
    (1, 3000, 4000, 384),
    (8, 720, 1280, 512),
    (256, 64, 64, 96),
]


def photograph(height, width):
    return np.asarray(Image.fromarray(data.astronaut()).resize((width, height)))


def pipeline(size):
    def preprocess(photos):
        return (jaxops.resize(photos, (size, size), dtype="float32") - MEAN) / STD

    return optimize(preprocess)


def torch_chains(photos, size):
    """Resizes in uint8, which is torch's fast way though it rounds, and then normalises in place."""
    mean, std = (torch.from_numpy(each)[:, None, None] for each in (MEAN, STD))
    for tensor in peers.torch_formats(np.ascontiguousarray(np.moveaxis(photos, -1, 1))):
        for memory_format in (torch.contiguous_format, torch.preserve_format):

            def chain(tensor=tensor, memory_format=memory_format):
                resized = torch.nn.functional.interpolate(
                    tensor, (size, size), mode="bilinear", antialias=True
                )
                return resized.to(torch.float32, memory_format=memory_format).sub_(mean).div_(std)

            yield chain


def compare_chains():
    table = Table(
        "Photographs to normalised float32",
        ["Input", "Size", "jaxops, ms", "torch, ms", "jax.image, ms", "Over torch"],
    )
    ratios = []
    for batch, height, width, size in CASES:
        photos = np.stack([photograph(height, width)] * batch)
        ours = jitted(pipeline(size), photos)
        shape = (batch, size, size, 3)
        plain = jitted(lambda x, shape=shape: (jax.image.resize(x, shape, "linear") - MEAN) / STD, photos)
        chains = dict(enumerate(torch_chains(photos, size)))
        np.testing.assert_allclose(ours(), plain(), atol=2e-3)
        np.testing.assert_allclose(ours(), chains[0]().permute(0, 2, 3, 1), atol=1.1 / STD.min())
        times = race({"jaxops": ours, "plain": plain, **chains})
        best = min(times[number] for number in chains)
        ratios.append(best / times["jaxops"])
        table.row(photos.shape, size, times["jaxops"], best, times["plain"], ratios[-1])
    print(summary(ratios))


def compare_cold_start(count=200):
    """A folder in which no two photographs have one size, so every call is a first call."""
    rng = np.random.default_rng(workloads.SEED.value)
    large = photograph(2000, 2000)
    photos = [large[:height, :width].copy() for height, width in rng.integers(300, 2000, (count, 2))]
    images = list(map(Image.fromarray, photos))
    runs = {
        "jaxops.resize": lambda: [jaxops.resize(each, (224, 224)).block_until_ready() for each in photos],
        "Pillow": lambda: [each.resize((224, 224), Image.BILINEAR) for each in images],
    }
    table = Table(
        f"{count} photographs of different sizes to 224x224", ["Call", "First pass, s", "Second pass, s"]
    )
    for name, run in runs.items():
        times = []
        for _ in range(2):
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        table.row(name, *times)


def main():
    compare_cold_start()
    compare_chains()
