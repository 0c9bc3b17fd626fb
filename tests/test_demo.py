import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

Image = pytest.importorskip("PIL.Image")

DEMO = Path(__file__).parents[1] / "examples" / "demo.py"
EXIF_ORIENTATION, TURN_CLOCKWISE = 0x0112, 6


def run_demo(folder, *photos):
    return subprocess.run([sys.executable, DEMO, *photos], cwd=folder, text=True, capture_output=True)


def test_a_folder_of_grey_transparent_deep_and_rotated_photos_comes_out_alike(tmp_path):
    bright_top = np.repeat(np.uint8([200, 40]), 30)[:, None].repeat(90, axis=1)
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = TURN_CLOCKWISE
    Image.fromarray(bright_top).save(tmp_path / "grey.png")
    Image.fromarray(np.dstack([0 * bright_top] * 3 + [255 - bright_top])).save(
        tmp_path / "black_on_clear.png"
    )
    Image.fromarray(bright_top.astype(np.uint16) * 257).save(tmp_path / "deep.pgm")
    Image.fromarray(bright_top.astype(np.float32)).save(tmp_path / "floats.tif")
    Image.fromarray(bright_top.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(np.rot90(bright_top)).save(tmp_path / "turned.jpg", exif=exif, quality=100)

    result = run_demo(tmp_path, ".")

    assert "1 after" in result.stdout, result.stderr
    assert "Skipped floats.tif" in result.stderr and "no fixed range" in result.stderr
    picture = np.asarray(Image.open(tmp_path / "demo.png"), float)
    assert picture.shape == (224, 5 * 224, 3)
    np.testing.assert_allclose(picture[:100], 200, atol=2)
    np.testing.assert_allclose(picture[124:], 40, atol=2)


def test_a_file_that_is_no_image_is_named(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    result = run_demo(tmp_path, "notes.txt")
    assert result.returncode and "Cannot read notes.txt" in result.stderr and "Traceback" not in result.stderr
