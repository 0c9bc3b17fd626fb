"""Arrays of other libraries, passed as they are."""

import chex
import jax
import numpy as np
import pytest

import jaxops
from jaxops.conventions import opencv_resize

Image = pytest.importorskip("PIL.Image")


@pytest.mark.parametrize("shape", [(1, 1, 3), (40, 3, 3), (40, 3)])
def test_a_pillow_image_of_any_shape_needs_no_axes(rng, shape):
    pixels = rng.integers(0, 256, shape, np.uint8)
    image, doubled = Image.fromarray(pixels), pixels.repeat(2, axis=0).repeat(2, axis=1)
    np.testing.assert_array_equal(jaxops.resize(image, scale=2, mode="nearest"), doubled)
    np.testing.assert_array_equal(jaxops.resize([image] * 2, scale=2, mode="nearest"), [doubled] * 2)


@pytest.mark.parametrize("resize", [jaxops.resize, opencv_resize])
def test_the_indices_of_a_palette_are_not_filtered(resize):
    for images in (Image.new("P", (8, 8)), [Image.new("P", (8, 8))]):
        with pytest.raises(TypeError, match=r"palette image.*convert\('RGB'\)"):
            resize(images, (4, 4))


def test_true_in_a_one_bit_image_counts_as_one():
    white = np.asarray(Image.new("1", (3, 1), 255))
    assert jaxops.add(white, np.uint8(2)).tolist() == [[3, 3, 3]]


def test_torch_tensors_that_numpy_cannot_read():
    torch = pytest.importorskip("torch")
    for tensor in (torch.ones(4, requires_grad=True), torch.ones(4, dtype=torch.bfloat16)):
        with pytest.raises(TypeError, match=r"x is a Tensor that NumPy cannot read.*detach"):
            jaxops.resize(tensor, (8,))


def test_an_nnx_parameter_gets_a_gradient():
    nnx = pytest.importorskip("flax.nnx")
    gradient = jax.grad(lambda slope: jaxops.prelu(np.float32([-2, 3]), nnx.Param(slope)).sum())(np.ones(2))
    chex.assert_trees_all_equal(gradient, np.float32([-2, 0]))
