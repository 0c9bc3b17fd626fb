import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jaxops.conventions import opencv_resize
from tests.jaxops.conventions.support import assert_within, few, noise, pairs

cv2 = pytest.importorskip("cv2", minversion="5")

MODES = ["NEAREST", "LINEAR", "CUBIC", "AREA", "LANCZOS4", "LINEAR_EXACT", "NEAREST_EXACT"]


def check(src, dsize, mode, fx=0, fy=0):
    constant = getattr(cv2, f"INTER_{mode}")
    tolerance = 1e-4 if src.dtype.kind == "f" else 0 if "EXACT" in mode or mode == "NEAREST" else 1
    expected = cv2.resize(src, dsize, fx=fx, fy=fy, interpolation=constant)
    assert_within(opencv_resize(src, dsize, None, fx, fy, constant), expected, tolerance)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("mode", MODES)
@few
@given(before=pairs, dsize=pairs, channels=st.sampled_from([(3,), (), (2,), (4,)]), by_factors=st.booleans())
@example(before=(94, 141), dsize=(41, 21), channels=(3,), by_factors=False)
def test_equals_opencv(backend, dtype, mode, before, dsize, channels, by_factors):
    src = noise(before + channels, dtype)
    if by_factors:
        check(src, None, mode, (dsize[0] + 0.3) / before[1], (dsize[1] - 0.4) / before[0])
    else:
        check(src, dsize, mode)


@pytest.mark.skipif(not cv2.ipp.useIPP(), reason="builds without IPP use float32 coordinates throughout")
@pytest.mark.parametrize("mode", ["LINEAR", "CUBIC", "LANCZOS4"])
@pytest.mark.parametrize("shape", [(4, 3001, 3), (4, 3001, 2), (3, 3001), (1, 3001)])
def test_long_axes_round_coordinates_as_opencv_does(mode, shape):
    check(noise(shape), (1777, 5), mode)


@pytest.mark.parametrize("channels", [2, 3, 21])
@pytest.mark.parametrize("before", [(12, 16), (11, 15), (13, 15)])
def test_exact_halving_rounds_ties_as_opencv_does(backend, channels, before):
    check(noise((*before, channels), np.uint8), None, "LINEAR_EXACT", 0.5, 0.5)


@pytest.mark.parametrize("dtype", [np.uint16, np.int16, np.int8])
def test_linear_exact_on_other_integers(backend, dtype):
    check(noise((12, 31, 3), dtype), (47, 18), "LINEAR_EXACT")


@pytest.mark.parametrize(("fx", "fy"), [(1 / 3, 0.25), (0.5, 0.5), (0.4, 1.7), (3, 2)])
def test_area_paths(backend, fx, fy):
    check(noise((23, 41, 3)), (0, 0), "AREA", fx, fy)


@pytest.mark.parametrize("mode", MODES)
def test_factors_that_keep_the_size_copy(mode):
    check(noise((5, 6)), None, mode, 1.05, 0.95)


def test_one_image_may_have_many_channels(backend):
    check(noise((9, 13, 41)), (21, 5), "CUBIC")


def test_batches_and_names():
    images = noise((3, 9, 11, 1))
    expected = np.stack([cv2.resize(image, (5, 14), interpolation=cv2.INTER_CUBIC) for image in images])
    for name in ("cubic", "INTER_CUBIC", np.int64(cv2.INTER_CUBIC)):
        assert_within(opencv_resize(images, (5, 14), interpolation=name), expected[..., None], 1e-5)
    mapped = jax.vmap(lambda image: opencv_resize(image, (5, 14), interpolation="cubic"))(images[..., 0])
    assert_within(mapped, expected, 1e-5)


@pytest.mark.parametrize(
    ("args", "options"),
    [
        (((7, 5), None, 0, 0, cv2.INTER_AREA), {}),
        ((None, None, 0.5, 0.25), {}),
        (((0, 0), None, 2, 1.5, cv2.INTER_CUBIC), {}),
        (((7, 5), None, None, None, None), {}),
        (((7, 5), None), {"fx": None, "fy": None, "interpolation": cv2.INTER_NEAREST}),
        ((), {"dsize": None, "dst": None, "fx": 0.5, "fy": 0.5, "interpolation": None}),
    ],
)
def test_takes_a_call_of_opencv_as_it_is(args, options):
    src = noise((20, 30, 3))
    assert_within(opencv_resize(src, *args, **options), cv2.resize(src, *args, **options), 1e-4)


@pytest.mark.parametrize("args", [(None, 0.5, 0.5), ((7, 5), 0, 0, "area"), ((7, 5), cv2.INTER_AREA)])
def test_a_number_in_the_place_of_dst_is_an_error(args):
    with pytest.raises(TypeError, match=r"dst=.* must be None.*put None third"):
        opencv_resize(noise((20, 30)), *args)


def test_an_array_as_dst_is_an_error():
    with pytest.raises(TypeError, match=r"dst is an array of shape \(5, 7\).*use the result"):
        opencv_resize(noise((20, 30)), (7, 5), noise((5, 7)))
