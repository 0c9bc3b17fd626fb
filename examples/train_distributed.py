"""Trains a small segmentation head through a resize, on several processes that share each batch.

    pip install absl-py
    python examples/train_distributed.py                  # starts two processes on this machine
    python examples/train_distributed.py --processes=1    # the same losses, from one

On a cluster, start one on each host with --processes, --rank and --coordinator=HOST:PORT.
"""

import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from fusion_rules import optimize

PROCESSES = flags.DEFINE_integer("processes", 2, "How many processes share each batch.", lower_bound=1)
RANK = flags.DEFINE_integer("rank", None, "This process's number. Without it, all are started here.")
COORDINATOR = flags.DEFINE_string("coordinator", None, "The address of process 0.")
STEPS = flags.DEFINE_integer("steps", 20, "How many batches to train on.")

BATCH, SIDE, CLASSES, RATE = 8, 96, 3, 2.0


def example(number):
    """A blurred pattern of colours. Each pixel's label is its strongest channel."""
    corners = np.random.default_rng(number).integers(0, 256, (4, 4, 3), np.uint8)
    photo = np.asarray(jaxops.resize(corners, (SIDE, SIDE), mode="cubic"))
    return photo, photo.argmax(-1).astype(np.int32)


@optimize
def preprocess(photos):
    return jaxops.resize(photos, (24, 24), dtype="float32") / 128 - 1


def loss(params, photos, labels):
    hidden = jax.nn.relu(preprocess(photos) @ params["hidden"])
    logits = jaxops.resize(hidden @ params["classes"], (SIDE, SIDE), axes=(1, 2))
    return -jnp.mean(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, CLASSES)) * CLASSES


@jax.jit
def step(params, photos, labels):
    value, gradients = jax.value_and_grad(loss)(params, photos, labels)
    return jax.tree.map(lambda param, gradient: param - RATE * gradient, params, gradients), value


def train():
    mesh = jax.make_mesh((jax.device_count(),), ("batch",))
    rng = np.random.default_rng(0)
    params = {"hidden": rng.normal(0, 0.5, (3, 16)), "classes": rng.normal(0, 0.2, (16, CLASSES))}
    for number in range(STEPS.value):
        # Each process loads only its own part of the batch.
        mine = np.split(number * BATCH + np.arange(BATCH), jax.process_count())[jax.process_index()]
        local = tuple(map(np.stack, zip(*map(example, mine), strict=True)))
        batch = jax.make_array_from_process_local_data(NamedSharding(mesh, P("batch")), local)
        with jax.set_mesh(mesh):
            params, value = step(params, *batch)
        if jax.process_index() == 0:
            print(f"step {number} loss {value:.6f}", flush=True)


def start_all():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, *sys.argv, f"--coordinator={address}"]
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu"}  # They could not share one GPU.
    processes = [
        subprocess.Popen([*command, f"--rank={rank}"], env=on_cpu) for rank in range(PROCESSES.value)
    ]
    return max(abs(process.wait()) for process in processes)


def main(_):
    if BATCH % PROCESSES.value:
        raise app.UsageError(
            f"--processes={PROCESSES.value} does not divide the batch of {BATCH}; use 1, 2, 4 or 8"
        )
    if RANK.value is None:
        return start_all()
    if (address := COORDINATOR.value) is None:
        raise app.UsageError(f"--rank={RANK.value} needs --coordinator=HOST:PORT, the address of process 0")
    jax.distributed.initialize(address, PROCESSES.value, RANK.value, coordinator_bind_address=address)
    return train()


if __name__ == "__main__":
    app.run(main)
