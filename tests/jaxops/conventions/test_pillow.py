from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jax.test_util import check_grads

from fusion_rules import optimize
from jaxops.conventions import pillow_resize
from tests.jaxops.conventions.support import assert_within, few, noise, pairs, short_lengths

Image = pytest.importorskip("PIL.Image", minversion="13")

every_filter = pytest.mark.parametrize("resample", Image.Resampling, ids=lambda each: each.name)
channels = st.sampled_from([(3,), (), (2,), (4,)])


def expected(image, size, resample, box=None, reducing_gap=None):
    return np.asarray(Image.fromarray(image).resize(size, resample, box, reducing_gap))


@every_filter
@few
@given(before=pairs, size=pairs, channels=channels)
@example(before=(401, 17), size=(523, 19), channels=(3,))
def test_bytes_equal_pillow(backend, resample, before, size, channels):
    image = noise(before + channels, np.uint8)
    assert_within(pillow_resize(image, size, resample), expected(image, size, resample), 0)


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "RGBa", "RGBX", "CMYK", "LAB", "P", "PA", "1"])
def test_pillow_images_follow_their_mode(mode):
    image = Image.frombytes(mode, (4, 9), noise(4 * 9 * 4, np.uint8).tobytes())
    resized = np.asarray(image.resize((7, 5)))
    assert_within(pillow_resize(image, (7, 5)), resized, 0)
    assert_within(pillow_resize([image, image], (7, 5)), np.stack([resized, resized]), 0)


def test_an_array_of_four_channels_without_alpha():
    image = Image.frombytes("CMYK", (4, 9), noise(4 * 9 * 4, np.uint8).tobytes())
    assert_within(pillow_resize(np.asarray(image), (7, 5), alpha=False), image.resize((7, 5)), 0)
    with pytest.raises(ValueError, match="alpha=True needs uint8 with 2 or 4 channels"):
        pillow_resize(np.asarray(image)[..., :3], (7, 5), alpha=True)
    with pytest.raises(ValueError, match=r"mixes the modes \['CMYK', 'RGBA'\]"):
        pillow_resize([image, image.convert("RGBA")], (7, 5))


@every_filter
def test_floats_equal_pillow(backend, resample):
    image, box = noise((41, 21)), (0.7, 3, 20.1, 33.3)
    assert_within(
        pillow_resize(image, (47, 13), resample, box), expected(image, (47, 13), resample, box), 1e-5
    )


@given(
    resample=st.sampled_from(Image.Resampling),
    size=pairs,
    channels=channels,
    across=st.lists(st.integers(0, 31) | st.floats(0, 31), min_size=2, max_size=2).map(sorted),
    down=st.lists(st.integers(0, 23) | st.floats(0, 23), min_size=2, max_size=2).map(sorted),
)
@example(resample=Image.Resampling.MKS2013, size=(7, 4), channels=(4,), across=[2, 9], down=[1, 5])
@example(resample=Image.Resampling.MKS2013, size=(7, 9), channels=(), across=[2, 9], down=[1, 5])
@example(resample=Image.Resampling.MKS2013, size=(31, 9), channels=(), across=[0, 31], down=[0, 23])
@example(resample=Image.Resampling.BICUBIC, size=(31, 23), channels=(4,), across=[0, 31], down=[0, 23])
def test_box(backend, resample, size, channels, across, down):
    image, box = noise((23, 31, *channels), np.uint8), (across[0], down[0], across[1], down[1])
    assert_within(pillow_resize(image, size, resample, box), expected(image, size, resample, box), 0)


def test_stripes_need_the_rounding_between_passes(backend):
    stripes = (np.indices((8, 8)).sum(axis=0) // 2 % 2 * 255).astype(np.uint8)
    resized = pillow_resize(stripes, (13, 13))
    assert_within(resized, expected(stripes, (13, 13), Image.BICUBIC), 0)
    assert abs(pillow_resize(stripes.astype(np.float32), (13, 13)).clip(0, 255) - resized).max() > 10


@pytest.mark.parametrize("count", [2, 4])
def test_every_pair_of_colour_and_alpha(backend, count):
    colour, alpha = np.indices((256, 256), np.uint8)
    image = np.stack([colour] * (count - 1) + [alpha], axis=-1)
    for resample in (Image.BOX, Image.LANCZOS):
        assert_within(pillow_resize(image, (512, 256), resample), expected(image, (512, 256), resample), 0)


@pytest.mark.parametrize("width", [79, 80, 81])
def test_pass_order(width):
    image = noise((100, 100), np.uint8)
    assert_within(pillow_resize(image, (width, 60)), expected(image, (width, 60), Image.BICUBIC), 0)
    in_two_steps = expected(expected(image, (width, 100), Image.BICUBIC), (width, 60), Image.BICUBIC)
    assert_within(pillow_resize(image, (width, 60), width_first=True), in_two_steps, 0)


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, bool])
@pytest.mark.parametrize(("resample", "tolerance"), [(Image.NEAREST, 0), (Image.BICUBIC, 1)])
def test_other_image_modes(backend, dtype, resample, tolerance):
    image = noise((286, 234)) > 0 if dtype is bool else noise((286, 234), np.uint16).astype(dtype)
    resized = pillow_resize(image, (26, 111), resample)
    assert_within(resized, expected(image, (26, 111), resample), 0 if dtype is bool else tolerance)


@pytest.mark.parametrize("count", [1, 3, 4])
def test_batches(backend, count):
    images = noise((2, 3, 9, 11, count), np.uint8)
    each = [expected(image.squeeze(), (5, 14), Image.LANCZOS) for image in images.reshape(6, 9, 11, count)]
    resized = np.reshape(each, (2, 3, 14, 5, count))
    assert_within(pillow_resize(images, (5, 14), "Lanczos"), resized, 0)
    assert_within(jax.vmap(lambda batch: pillow_resize(batch, (5, 14), 1))(images), resized, 0)


def test_takes_a_pillow_image():
    image = Image.fromarray(noise((9, 11, 3), np.uint8))
    assert_within(pillow_resize(image, (4, 6), None), image.resize((4, 6)), 0)


def check_gap(image, *arguments, tolerance=0):
    assert_within(pillow_resize(image, *arguments), expected(image, *arguments), tolerance)


def spans(length):
    return st.lists(st.integers(0, length) | st.floats(0, length), min_size=2, max_size=2).map(sorted)


@every_filter
@few
@given(
    size=st.tuples(short_lengths, short_lengths),
    channels=channels,
    gap=st.sampled_from([2.0, 1, 3]) | st.floats(1, 5),
    across=st.just([0, 141]) | spans(141),
    down=st.just([0, 94]) | spans(94),
)
@example(size=(7, 4), channels=(3,), gap=2, across=[40.5, 101], down=[30, 70.2])
def test_reducing_gap(backend, resample, size, channels, gap, across, down):
    box = across[0], down[0], across[1], down[1]
    check_gap(noise((94, 141, *channels), np.uint8), size, resample, box, gap)


@pytest.mark.parametrize(
    "factors", [(1, 3), (3, 1), (3, 3), (5, 5), (2, 2), (2, 3), (4, 3), (7, 14), (70, 61)]
)
def test_cells_round_as_pillow_does(backend, factors):
    """Pillow rounds some shapes of cell low, and the short cells at the edges exactly."""
    width, height = (40 * factor + factor * 3 // 4 for factor in factors)
    image = noise((height, width), np.uint8)
    check_gap(image, (40, 40), Image.BOX, None, 1)


@pytest.mark.parametrize("shape", [(64, 64), (2048, 4096), (2050, 4096)])
def test_a_large_cell_at_a_tie(shape):
    image = np.full(shape, 254, np.uint8)
    image[::2] = 255
    assert pillow_resize(image, (1, 1), reducing_gap=1) == 255
    image[0, 0] = 254
    assert pillow_resize(image, (1, 1), reducing_gap=1) == 254


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "RGBa", "CMYK", "LAB", "P", "1", "I;16", "I"])
def test_reducing_gap_follows_the_mode(mode):
    image = Image.frombytes(mode, (45, 38), noise(45 * 38 * 4, np.uint8).tobytes())
    if mode == "I":  # Pillow lets an overshoot wrap around.
        image = Image.fromarray(np.asarray(image) // 4)
    resized = np.asarray(image.resize((7, 9), reducing_gap=2))
    assert_within(pillow_resize(image, (7, 9), reducing_gap=2), resized, 0)
    assert_within(pillow_resize([image, image], (7, 9), reducing_gap=2), np.stack([resized, resized]), 0)


def test_a_reduction_that_is_the_whole_resize_still_weights_by_alpha():
    check_gap(noise((12, 18, 4), np.uint8), (6, 4), Image.BICUBIC, None, 1)


def test_a_reduction_of_no_pixels():
    check_gap(noise((40, 40, 3), np.uint8), (2, 3), Image.BOX, (0, 3, 40, 3), 2)


def test_reducing_gap_on_floats(backend):
    image, arguments = noise((41, 50)), ((4, 6), Image.LANCZOS, (10.5, 3, 49, 40), 2)
    check_gap(image, *arguments, tolerance=1e-6)
    check_grads(lambda x: pillow_resize(x, *arguments), (image,), order=1, eps=1, atol=1e-3, rtol=1e-3)
    half = image.astype(np.float16)
    rounded_once = expected(half.astype(np.float32), *arguments).astype(np.float16)
    assert_within(pillow_resize(half, *arguments), rounded_once, 0)


@pytest.mark.parametrize("count", [3, 4])
def test_reducing_gap_under_transformations(backend, count):
    images = noise((2, 32, 47, count), np.uint8)
    resized = np.stack([expected(image, (7, 5), Image.BICUBIC, None, 2) for image in images])
    resize = partial(pillow_resize, size=(7, 5), reducing_gap=2)
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"n, 32, 47, {count}"), np.uint8)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_within(jax.jit(jax.vmap(resize))(images), resized, 0)
    assert_within(jax.jit(optimize(lambda x: resize(x) / 2))(images), np.float32(resized / 2), 0)
    assert_within(jax.export.export(jax.jit(resize))(any_batch).call(images), resized, 0)


def test_thumbnail():
    image = Image.fromarray(noise((301, 457, 3), np.uint8))
    thumbnail = image.copy()
    thumbnail.thumbnail((64, 64))
    assert_within(pillow_resize(image, thumbnail.size, reducing_gap=2), thumbnail, 0)
