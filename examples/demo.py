"""Resizes and normalises photographs in one generated kernel, and times that beside plain JAX.

python examples/demo.py [--output demo.png] [PHOTO ...]
"""

import statistics
import timeit
from pathlib import Path

import jax
import numpy as np
from absl import app, flags, logging
from PIL import Image, ImageOps

import jaxops
from fusion_rules import explain, optimize

OUTPUT = flags.DEFINE_string("output", "demo.png", "Where to write the picture of the results.")

SIZE = 224
MEAN = np.float32([123.7, 116.3, 103.5])
STD = np.float32([58.4, 57.1, 57.4])


def preprocess(photos):
    x = jaxops.resize(photos, (SIZE, SIZE), axes=(1, 2), dtype="float32")
    return (x - MEAN) / STD


def preprocess_in_plain_jax(photos):
    x = jax.image.resize(photos.astype("float32"), (len(photos), SIZE, SIZE, 3), "linear")
    return (x - MEAN) / STD


def read_photo(path):
    try:
        photo = ImageOps.exif_transpose(Image.open(path))
    except (OSError, Image.DecompressionBombError) as error:
        raise SystemExit(f"Cannot read {path} as an image: {error}") from None
    if photo.mode in ("I", "F"):
        raise SystemExit(f"{path} has 32-bit samples of no fixed range; save it with 8 or 16 bits")
    if photo.mode.startswith("I;16"):  # converting to RGB would clip these, not scale them
        photo = Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
    return np.asarray(photo.convert("RGB"))


def sample_photos():
    from skimage import data

    return [(name, getattr(data, name)()) for name in ("astronaut", "coffee", "chelsea", "rocket")]


def milliseconds(function, photos):
    return 1e3 * statistics.median(
        timeit.repeat(lambda: function(photos).block_until_ready(), number=1, repeat=9)
    )


def main(argv):
    named = [(Path(path).name, read_photo(path)) for path in argv[1:]] or sample_photos()
    fast, plain = jax.jit(optimize(preprocess)), jax.jit(preprocess_in_plain_jax)
    print(explain(preprocess, named[0][1][None]))
    print(f"\n{'photo':24} {'size':>11} {'jaxops':>10} {'plain JAX':>11} {'speed-up':>9} {'difference':>11}")
    tiles = []
    for name, photo in named:
        photos = jax.device_put(photo[None])
        result = fast(photos)
        difference = float(abs(result - plain(photos)).max())
        ours, theirs = milliseconds(fast, photos), milliseconds(plain, photos)
        size = f"{photo.shape[1]}x{photo.shape[0]}"
        print(
            f"{name:24} {size:>11} {ours:7.3f} ms {theirs:8.3f} ms {theirs / ours:8.1f}x {difference:11.1e}"
        )
        tiles.append(np.asarray(result[0]) * STD + MEAN)
    try:
        Image.fromarray(np.hstack(tiles).round().clip(0, 255).astype(np.uint8)).save(OUTPUT.value)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot write --output={OUTPUT.value}: {error}") from None
    print(f"\nWrote the resized photographs to {OUTPUT.value}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
