"""What is rare, small or masked must not hide from the ranges or the error."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusion_rules import explain, to_int8
from tests.fusion_rules.int8.networks import noise, precisions

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="int8 kernels run on a CPU")

MAX_ERROR = 0.15
DATA, UNSEEN = noise(96, 32), noise(400, 32, seed=1)
LOPSIDED = np.float32([10_000] + [1] * 31)


def fit(x, width=16):
    return x @ (noise(32, width) / 6)


def unfit(x, width=16):
    """One input is so large that 8 bits leave nothing of the others."""
    return (x * LOPSIDED) @ (noise(32, width, seed=1) / 6 / LOPSIDED[:, None])


def error_across_examples(actual, expected):
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    return np.sqrt(np.mean((actual - expected) ** 2) / expected.var(axis=0).mean())


def spotted(count, every, side, seed):
    """Noise of 0.02, with a bright 3x3 spot in one image of `every`."""
    rng = np.random.default_rng(seed)
    x = rng.normal(0, 0.02, (count, side, side, 1)).astype(np.float32)
    for image in x[every // 2 :: every]:
        top, left = rng.integers(2, side - 4, 2)
        image[top : top + 3, left : left + 3] += rng.uniform(0.5, 0.9)
    return x


def spot_logits(x):
    filters = (1 + noise(3, 3, 1, 16) / 4) / 9
    y = jax.lax.conv_general_dilated(x, filters, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
    return (jax.nn.relu(y) @ ((1 + noise(16, 8) / 4) / 16) - 0.25) * 40


DETECTORS = {
    "map": lambda x: jax.nn.sigmoid(spot_logits(x)),
    "score": lambda x: jax.nn.sigmoid(spot_logits(x).max((1, 2, 3))),
    "flag": lambda x: spot_logits(x).max((1, 2, 3)) > 0,
}


@pytest.mark.parametrize(
    ("name", "count", "every"), [("map", 100, 10), ("map", 100, 100), ("score", 100, 100), ("flag", 600, 600)]
)
def test_rare_objects_are_found(name, count, every):
    fast = to_int8(DETECTORS[name], np.split(spotted(count, every, 48, seed=0), count // 4))
    objects, empty = spotted(20, 1, 48, seed=1), spotted(20, 99, 48, seed=2)
    assert (np.reshape(fast(objects), (20, -1)).max(axis=1) > 0.5).all()
    assert (np.asarray(fast(empty)) < 0.5).all()
    assert "int8" in precisions(fast, empty)


@pytest.mark.parametrize("count", [100, 1000])
def test_a_rare_example_that_only_the_error_can_see(count):
    """Its one small input lies within the range, but below a step of it."""
    gains = np.float32([1] * 31 + [5000])
    x = noise(count, 32) * np.float32([1] * 31 + [0])
    x[count // 3, 31] = 0.003

    def fn(x):
        return x @ (noise(32, 16) * gains[:, None] / 6)

    rare = x[count // 3][None]
    assert abs(to_int8(fn, np.split(x, count // 4))(rare) - fn(rare)).max() < 0.1


@pytest.mark.parametrize("outlier", [100, 1e6])
def test_an_outlier_is_kept_and_spoils_no_other_example(outlier):
    x = DATA.copy()
    x[40, 3] = outlier
    fast = to_int8(fit, np.split(x, 12))
    assert error_across_examples(fast(UNSEEN), fit(UNSEEN)) < MAX_ERROR
    np.testing.assert_allclose(fast(x)[40], fit(x)[40], atol=outlier / 200)


def boxes(x, width=16):
    return 320 + 100 * fit(x, width)


def scores(x):
    return jax.nn.sigmoid(unfit(x))


# Each is a function, and how to find its scores in its result.
MIXED = {
    "last axis": (lambda x: jnp.concatenate([boxes(x, 64), scores(x)], 1), lambda y: y[:, 64:]),
    "one column": (lambda x: jnp.concatenate([boxes(x, 200), scores(x)[:, :1]], 1), lambda y: y[:, 200]),
    "middle axis": (lambda x: jnp.stack([boxes(x), scores(x)], 1), lambda y: y[:, 1]),
    "batch last": (lambda x: jnp.concatenate([boxes(x), scores(x)], 1).T, lambda y: y[16:].T),
    "first axis": (lambda x: jnp.stack([boxes(x), scores(x)]), lambda y: y[1]),
    "flat": (lambda x: jnp.stack([boxes(x), scores(x)], -1).ravel(), lambda y: y[1::2].reshape(-1, 16)),
    "leaves": (lambda x: {"boxes": boxes(x), "scores": scores(x)}, lambda y: y["scores"]),
    "tiny": (lambda x: jnp.concatenate([fit(x), 1e-25 * scores(x)], 1), lambda y: y[:, 16:]),
    "offsets": (lambda x: jnp.concatenate([fit(x), scores(x)], 1) + 1e3 * np.arange(32), lambda y: y[:, 16:]),
    "complex": (lambda x: jax.lax.complex(boxes(x), scores(x)), lambda y: y.imag),
}


@pytest.mark.parametrize("name", MIXED)
def test_each_part_is_judged_on_its_own_scale(name):
    fn, scores_of = MIXED[name]
    fast = to_int8(fn, np.split(DATA, 6))
    assert error_across_examples(scores_of(fast(UNSEEN)), scores_of(fn(UNSEEN))) < MAX_ERROR
    assert sorted(precisions(fast, DATA)) == ["float32", "int8"]


@pytest.mark.parametrize("order", [1, -1], ids=["first", "last"])
def test_a_token_on_a_scale_of_its_own(order):
    def fn(x):
        return jnp.concatenate([unfit(x)[:, :1], 1000 * fit(x)][::order], 1)

    data = [noise(8, length, 32) for length in (3, 5, 7)]
    assert precisions(to_int8(fn, data), data[0]) == ["float32", "int8"]


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_few_examples_are_enough_to_see_a_ruined_part(count):
    fast = to_int8(MIXED["last axis"][0], [DATA[:count]])
    assert precisions(fast, DATA) == ["int8", "float32"]


def masked(fill, varies):
    def mask(y, x):
        return jnp.where(x[:, :16] > -0.5 if varies else np.arange(16) < 4, fill, y)

    return mask


ENDINGS = {
    "fixed mask": masked(-1e9, False),
    "mask of -1e9": masked(-1e9, True),
    "mask of -inf": masked(-np.inf, True),
    "mask of the least float": masked(np.finfo(np.float32).min, True),
    "mask of -100": masked(-100.0, True),
    "added masks": lambda y, x: y - 1e4 * (x[:, :16] > 0) - 1e4 * (x[:, 16:] > 0),
    "offset": lambda y, x: y + 1e5,
    "softmax": lambda y, x: jax.nn.softmax(3 * y),
    "relu": lambda y, x: jax.nn.relu(y - 1),
    "argmax": lambda y, x: y.argmax(-1),
    "top-k": lambda y, x: jax.lax.top_k(y, 2),
    "booleans": lambda y, x: y > 1,
    "bytes": lambda y, x: (128 + 40 * y).clip(0, 255).astype(np.uint8),
    "labels beside floats": lambda y, x: (y.argmax(-1), x),
    "scalar": lambda y, x: jnp.square(y).mean(),
    "beside a constant": lambda y, x: (y, jnp.ones(3), jax.nn.softmax(y).sum(-1)),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_any_ending_tells_a_ruined_layer_from_a_sound_one(name):
    def fn(x):
        return ENDINGS[name](fit(x) + unfit(x), x)

    assert precisions(to_int8(fn, np.split(DATA, 6)), DATA) == ["int8", "float32"]


def test_masked_logits_keep_their_labels():
    def fn(x):
        return jnp.where(np.arange(16) < 4, -1e9, jax.nn.relu(unfit(x, 32)) @ noise(32, 16))

    fast = to_int8(fn, np.split(DATA, 6))
    assert np.mean(fast(UNSEEN).argmax(-1) == fn(UNSEEN).argmax(-1)) >= 0.98


def deep(x):
    for seed in range(4):
        x = jnp.tanh(x @ (noise(32, 32, seed=seed) / 4))
    return x


@functools.cache
def quantized_deep():
    return to_int8(deep, np.split(DATA, 6))


def test_the_whole_error_is_the_measured_one():
    fast = quantized_deep()
    report = explain(fast, DATA)
    assert report.error == pytest.approx(error_across_examples(fast(DATA), deep(DATA)), rel=0.1)
    assert report.error < 0.7 * sum(layer.error for layer in report.layers)
    assert f"measured error {report.error:.2%}" in str(report)


def test_no_error_is_reported_for_a_choice_that_was_not_measured():
    stored = quantized_deep().calibration
    assert explain(to_int8(deep, calibration=stored), DATA).error == stored["model_error"]
    assert explain(to_int8(deep, calibration=stored | {"is_int8": np.arange(4) < 2}), DATA).error is None


def test_results_without_a_finite_number_cannot_be_measured():
    with pytest.raises(ValueError, match="cannot be measured, as fn's results hold no finite number"):
        to_int8(lambda x: jnp.log(-1 - fit(x) ** 2), [DATA])
