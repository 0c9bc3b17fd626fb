"""Resizes and normalises photographs in one generated kernel, and times that beside plain JAX.

pip install ".[demo]"
python examples/demo.py [--output demo.png] [PHOTO or FOLDER ...]
"""

import statistics
import sys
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
COLUMNS = 8
MEAN = np.float32([123.7, 116.3, 103.5])
STD = np.float32([58.4, 57.1, 57.4])


def preprocess(photos):
    x = jaxops.resize(photos, (SIZE, SIZE), axes=(1, 2), dtype="float32")
    return (x - MEAN) / STD


def preprocess_in_plain_jax(photos):
    x = jax.image.resize(photos.astype("float32"), (len(photos), SIZE, SIZE, 3), "linear")
    return (x - MEAN) / STD


def read_photo(path):
    """Upright 8-bit RGB, whatever the file holds. What is transparent becomes white."""
    with Image.open(path) as file:
        photo = ImageOps.exif_transpose(file)
    # Converting 16 bits to RGB would clip them, not scale them. Pillow opens a 16-bit PGM in mode I.
    if photo.mode.startswith("I;16") or (photo.mode, file.format) == ("I", "PPM"):
        photo = Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
    elif photo.mode in ("I", "F"):
        raise ValueError("its float or signed samples have no fixed range; save it with 8 or 16 bits")
    if photo.has_transparency_data:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    return np.asarray(photo.convert("RGB"))


def read_photos(paths):
    """One at a time. A file that cannot be read ends the run, unless it was only found in a folder."""
    for path in map(Path, paths):
        for file in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
            try:
                yield file.name, read_photo(file)
            except (OSError, ValueError, Image.DecompressionBombError) as error:
                if file == path:
                    raise SystemExit(f"Cannot read {file}: {error}") from None
                print(f"Skipped {file}: {error}", file=sys.stderr)


def sample_photos():
    from skimage import data

    return [(name, getattr(data, name)()) for name in ("astronaut", "coffee", "chelsea", "rocket")]


def milliseconds(function, photos):
    return 1e3 * statistics.median(
        timeit.repeat(lambda: function(photos).block_until_ready(), number=1, repeat=9)
    )


def contact_sheet(tiles):
    sheet = Image.new("RGB", (SIZE * min(len(tiles), COLUMNS), SIZE * -(-len(tiles) // COLUMNS)))
    for number, tile in enumerate(tiles):
        sheet.paste(Image.fromarray(tile), (number % COLUMNS * SIZE, number // COLUMNS * SIZE))
    return sheet


def main(argv):
    named = read_photos(argv[1:]) if argv[1:] else sample_photos()
    fast, plain = jax.jit(optimize(preprocess)), jax.jit(preprocess_in_plain_jax)
    tiles = []
    for name, photo in named:
        photos = jax.device_put(photo[None])
        if not tiles:
            print(explain(preprocess, photos), end="\n\n")
            print(f"{'photo':24} {'size':>11} {'jaxops':>10} {'plain JAX':>11} {'speed-up':>9}  difference")
        result = fast(photos)
        difference = float(abs(result - plain(photos)).max())
        ours, theirs = milliseconds(fast, photos), milliseconds(plain, photos)
        size = f"{photo.shape[1]}x{photo.shape[0]}"
        print(
            f"{name:24} {size:>11} {ours:7.3f} ms {theirs:8.3f} ms {theirs / ours:8.1f}x {difference:11.1e}"
        )
        tiles.append((np.asarray(result[0]) * STD + MEAN).round().clip(0, 255).astype(np.uint8))
    if not tiles:
        raise SystemExit(f"Found no photographs in {', '.join(argv[1:])}")
    try:
        contact_sheet(tiles).save(OUTPUT.value)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot write --output={OUTPUT.value}: {error}") from None
    print(f"\nWrote the resized photographs to {OUTPUT.value}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
