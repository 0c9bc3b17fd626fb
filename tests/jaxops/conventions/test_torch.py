import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jaxops.conventions import torch_interpolate
from tests.jaxops.conventions.support import assert_within, few, lengths, noise, pairs, short_lengths

torch = pytest.importorskip("torch")
interpolate = torch.nn.functional.interpolate

FILTERS_2D = [
    ("bilinear", False),
    ("bilinear", True),
    ("bicubic", False),
    ("bicubic", True),
    *[("lanczos", True)] * ("lanczos" in interpolate.__doc__),  # older releases lack it
]
MODES = [
    *((mode, rank, False) for mode in ("nearest", "nearest-exact", "area") for rank in (1, 2, 3)),
    ("linear", 1, False),
    ("trilinear", 3, False),
    *((mode, 2, antialias) for mode, antialias in FILTERS_2D),
]


def expected(x, *args, **options):
    return interpolate(torch.from_numpy(x), *args, **options).numpy()


@pytest.mark.parametrize(("mode", "rank", "antialias"), MODES)
@few
@given(data=st.data())
def test_equals_torch(backend, mode, rank, antialias, data):
    sizes = st.tuples(*[lengths if rank < 3 else short_lengths] * rank)
    before, after = data.draw(sizes), data.draw(sizes.filter(lambda size: not antialias or size[-1] > 1))
    options = {"mode": mode, "antialias": antialias}
    if mode.endswith(("linear", "cubic")):
        options["align_corners"] = data.draw(st.booleans())
    if data.draw(st.booleans()):
        options["size"] = after
    else:
        options["scale_factor"] = [(new + 0.4) / old for old, new in zip(before, after, strict=True)]
        options["recompute_scale_factor"] = data.draw(st.sampled_from([None, True, False]))
    x = noise((2, data.draw(st.sampled_from([3, 1, 21])), *before))
    assert_within(torch_interpolate(x, **options), expected(x, **options), 0 if "nearest" in mode else 1e-5)


@pytest.mark.parametrize(("mode", "rank", "antialias"), MODES)
def test_gradients_equal_torch(backend, mode, rank, antialias):
    options = {"size": (17, 5, 6)[:rank], "mode": mode, "antialias": antialias}
    x = noise((2, 3, *(7, 13, 4)[:rank]))
    result, pull_back = jax.vjp(lambda x: torch_interpolate(x, **options), x)
    cotangent, tensor = noise(result.shape), torch.tensor(x, requires_grad=True)
    interpolate(tensor, **options).backward(torch.from_numpy(cotangent))
    assert_within(pull_back(cotangent)[0], tensor.grad, 1e-5)


@pytest.mark.parametrize(("mode", "antialias"), FILTERS_2D)
@few
@given(before=pairs, after=pairs.filter(lambda size: size[1] > 1))
@example(before=(301, 17), after=(23, 409))
def test_uint8_equals_torch(backend, mode, antialias, before, after):
    x = noise((2, 3, *before), np.uint8)
    options = {"mode": mode, "antialias": antialias}
    assert_within(torch_interpolate(x, after, **options), expected(x, after, **options), 0)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@pytest.mark.parametrize("shape", [(4, 5), (4, 200)], ids=["small", "large"])
@pytest.mark.parametrize("factor", [(1.2, 2.003), (2.2, 1.004)])
def test_factors_that_keep_or_double_a_length(mode, shape, factor):
    x, options = noise((1, 2, *shape)), {"scale_factor": factor, "mode": mode}
    assert_within(torch_interpolate(x, **options), expected(x, **options), 1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-10)])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_long_axes_round_coordinates_as_torch_does(backend, dtype, tolerance, mode):
    x = noise((1, 1, 2, 3001), dtype)
    with jax.enable_x64(True):
        assert_within(
            torch_interpolate(x, (3, 7919), mode=mode), expected(x, (3, 7919), mode=mode), tolerance
        )


def test_one_column_is_filtered_like_any_other():
    """torch's antialiasing kernel gives every row the first row's result when the output is one wide."""
    x, options = noise((1, 1, 4, 6)), {"mode": "bilinear", "antialias": True}
    sideways = expected(x.swapaxes(2, 3).copy(), (1, 8), **options)
    assert_within(torch_interpolate(x, (8, 1), **options), sideways.swapaxes(2, 3), 1e-6)


def test_takes_torch_objects_and_single_numbers():
    x = noise((1, 2, 5, 6))
    assert_within(torch_interpolate(torch.from_numpy(x), torch.Size([7, 9])), expected(x, (7, 9)), 0)
    assert_within(torch_interpolate(x, 8, mode="Nearest_Exact"), expected(x, 8, mode="nearest-exact"), 0)
    assert_within(torch_interpolate(x, scale_factor=2), expected(x, scale_factor=2), 0)
