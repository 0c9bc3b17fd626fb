"""A calibration serves every batch size and length, and exports."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from fusion_rules import explain, to_int8
from tests.fusion_rules.int8 import networks
from tests.fusion_rules.int8.networks import images, noise, precisions, relative_error

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="int8 kernels run on a CPU")

FIRST, SECOND = noise(32, 32) / 6, noise(32, 16) / 6

# Each with the precision of its layers
BY_SHAPE = {
    "batch size": (lambda x: (x @ FIRST) / len(x), ["int8"]),
    "length": (lambda x: (x @ FIRST) / np.sqrt(x.shape[1] + 1), ["int8"]),
    "mean": (lambda x: 2 * (x @ FIRST).mean(1), ["int8"]),
    "in the weights": (lambda x: x @ (FIRST / x.shape[1]), ["int8"]),
    "before a layer": (lambda x: jax.nn.relu((x @ FIRST) / len(x)) @ SECOND, ["int8", "float32"]),
    "sum of the batch": (lambda x: (x @ FIRST).sum(0) @ SECOND, ["int8", "float32"]),
    "squeezed": (lambda x: (x @ FIRST).squeeze(), ["int8"]),
}


@pytest.mark.parametrize("name", BY_SHAPE)
def test_other_batch_sizes_and_lengths(name):
    fn, expected = BY_SHAPE[name]
    stored = to_int8(fn, [noise(4, 6, 32, seed=seed) for seed in range(4)]).calibration
    fast = to_int8(fn, calibration=stored)
    for x in noise(2, 6, 32), noise(1, 1, 32), noise(32, 9, 32):
        assert 1e-4 < relative_error(fast(x), fn(x)) < 0.05
        assert precisions(fast, x) == expected


def test_vmap_over_a_function_of_the_batch_size():
    fn, x = BY_SHAPE["batch size"][0], noise(3, 2, 32)
    assert 1e-4 < relative_error(jax.vmap(to_int8(fn, [noise(16, 32)]))(x), jax.vmap(fn)(x)) < 0.05


def test_a_function_of_one_image():
    def fn(image):
        return networks.u_net(image[None])[0]

    assert precisions(to_int8(fn, list(images(8))), images()[0]) == ["int8"] * 3


def test_another_model_is_refused_at_another_batch_size_too():
    stored = to_int8(lambda x: (x @ FIRST) / len(x), [noise(4, 32)]).calibration
    with pytest.raises(ValueError, match="from another model"):
        to_int8(lambda x: (x @ FIRST) / len(x) * 1.1, calibration=stored)(noise(2, 32))


def texts(count, length):
    tokens = np.random.default_rng(length).integers(1, 50, (count, length))
    return {"tokens": tokens, "mask": np.arange(length) < np.linspace(1, length, count)[:, None]}


def encoder(batch):
    y = jax.nn.gelu(jnp.asarray(noise(50, 32))[batch["tokens"]] @ FIRST)
    mask = batch["mask"][..., None]
    return y, ((y * mask).sum(1) / mask.sum(1)) @ SECOND, (y.sum(1) @ SECOND) / y.shape[1]


def test_batches_may_differ_in_every_length():
    fast = to_int8(encoder, [texts(8, 5), texts(8, 12), texts(1, 7)])
    batch = texts(3, 9)
    assert precisions(fast, batch) == ["int8"] * 3
    assert all(relative_error(*pair) < 0.05 for pair in zip(fast(batch), encoder(batch), strict=True))


def test_weights_that_are_cut_to_the_length_stay_in_float():
    def fn(x):
        return (x @ FIRST).mT @ SECOND[: x.shape[1]]

    fast, x = to_int8(fn, [noise(4, 8, 32), noise(4, 12, 32)]), noise(2, 20, 32)
    assert [layer.precision for layer in explain(fast, x).layers] == ["int8", "float32"]
    assert relative_error(fast(x), fn(x)) < 0.05


def test_a_number_of_layers_that_follows_the_length_is_an_error():
    def fn(x):
        return sum(x[:, step] @ FIRST for step in range(x.shape[1]))

    with pytest.raises(ValueError, match="3 layers on batch 1, and 2 on batch 0; pad"):
        to_int8(fn, [noise(4, 2, 32), noise(4, 3, 32)])
    with pytest.raises(ValueError, match="3 layers with arguments of these shapes, and had 2"):
        to_int8(fn, [noise(4, 2, 32)])(noise(4, 3, 32))


def exported(fn, shape):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    return jax.export.export(jax.jit(fn))(spec).call


@pytest.mark.parametrize(
    ("name", "shapes", "share"),
    [
        ("residual", ["3, 16, 16, 3", "b, 16, 16, 3"], 0.05),
        ("excited", ["b, 16, 16, 3"], 0.05),
        ("u_net", ["b, 2*h, 2*w, 3"], 0.35),  # Its resize of bytes has many ties, which round either way.
    ],
)
def test_an_export_gives_the_int8_values(name, shapes, share):
    fn = getattr(networks, name)
    fast, x = to_int8(fn, networks.batches()), images(3)
    for shape in shapes:
        call = exported(fast, shape)
        assert relative_error(call(x), fast(x)) < share * relative_error(fn(x), fast(x))
        assert np.isnan(call(x * np.float32([1, np.nan, 1])[:, None, None, None])[1]).all()


def test_an_export_with_a_symbolic_divisor():
    def fn(x):
        return (x @ FIRST) / x.shape[0]

    fast, x = to_int8(fn, [noise(16, 32)]), noise(2, 32)
    chex.assert_trees_all_close(exported(fast, "b, 32")(x), fast(x), atol=1e-5)


def test_an_export_never_falls_back_to_float():
    fast = to_int8(lambda x: x @ FIRST, [noise(16, 32)])
    with jaxops.backend("xla"), pytest.raises(ValueError, match=r"would export the float model.*xla"):
        exported(fast, "4, 32")
