"""Trains a small segmentation model through two resizes, with Flax nnx and Optax, in bfloat16.

pip install absl-py flax optax
python examples/train_flax.py [--steps 100]
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging
from flax import nnx

import jaxops
from fusion_rules import optimize

STEPS = flags.DEFINE_integer("steps", 100, "How many batches to train on.", lower_bound=1)

SIZE = 96


class Segmenter(nnx.Module):
    def __init__(self, rngs):
        self.features = nnx.Conv(3, 16, (3, 3), strides=2, use_bias=False, dtype=jnp.bfloat16, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.8, dtype=jnp.bfloat16, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.classify = nnx.Conv(16, 2, (1, 1), dtype=jnp.bfloat16, rngs=rngs)

    def __call__(self, photos):
        x = jaxops.resize(photos, (48, 48), dtype="bfloat16") / 255
        x = self.classify(self.dropout(nnx.relu(self.norm(self.features(x)))))
        # Channels may be any number, so name the axes. Gradients flow back through this resize.
        return jaxops.resize(x, photos.shape[1:3], axes=(1, 2), dtype="float32")


def discs(rng, count=8):
    """Noisy uint8 pictures of a brighter disc, and each pixel's label."""
    y, x = np.ogrid[:SIZE, :SIZE]
    centre_y, centre_x, radius = rng.uniform(24, (72, 72, 40), (count, 3)).T[..., None, None]
    labels = (np.hypot(y - centre_y, x - centre_x) < radius).astype(np.int32)
    return (rng.integers(0, 200, (count, SIZE, SIZE, 3)) + 40 * labels[..., None]).astype(np.uint8), labels


def loss_of(model, photos, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(photos), labels).mean()


def main(_):
    rng, model = np.random.default_rng(0), Segmenter(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.03), wrt=nnx.Param)
    structure, state = nnx.split((model, optimizer))

    # optimize needs a pure function, so the weights, statistics and dropout keys go in and out as `state`.
    @functools.partial(jax.jit, donate_argnums=0)
    @optimize
    def train_step(state, photos, labels):
        model, optimizer = nnx.merge(structure, state, copy=True)  # The copy leaves `state` as it is.
        loss, gradients = nnx.value_and_grad(loss_of)(model, photos, labels)
        optimizer.update(model, gradients)
        return nnx.state((model, optimizer)), loss

    for step in range(STEPS.value):
        state, loss = train_step(state, *discs(rng))
        if step % 20 == 0:
            print(f"step {step:4}  loss {loss:.3f}")

    nnx.update((model, optimizer), state)
    model.eval()
    predict = jax.jit(optimize(lambda photos: model(photos).argmax(axis=-1)))
    photos, labels = discs(rng)
    print(f"Share of pixels labelled right in new pictures: {np.mean(predict(photos) == labels):.3f}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
