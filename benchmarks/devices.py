"""A batch on two CPU devices, shared in each of JAX's ways, beside the same batch on one device."""

import functools

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from benchmarks import models
from benchmarks.timing import Table, jitted, race
from fusion_rules import optimize


def jobs():
    rng = np.random.default_rng(0)

    def preprocess(x):
        return jaxops.resize(x, (224, 224), dtype="float32") / 255

    def loss(x):
        return (jaxops.resize(x, (256, 256), axes=(2, 3)) ** 2).sum()

    yield "Photos to 224x224", optimize(preprocess), rng.integers(0, 256, (8, 900, 1200, 3), np.uint8)
    yield "Gradient through an enlargement", jax.grad(loss), rng.random((4, 21, 64, 64), np.float32)
    network = functools.partial(models.in_jax, "resnet18", models.load_weights("resnet18"))
    yield "ResNet-18", optimize(network), rng.random((8, 224, 224, 3), np.float32)


def without_kernels(function):
    def plain(x):
        with jaxops.backend("xla"):
            return function(x)

    return plain


def main():
    jax.config.update("jax_num_cpu_devices", 2)
    explicit, auto = (jax.make_mesh((2,), ("batch",), (each,)) for each in (AxisType.Explicit, AxisType.Auto))
    names = ["One device", "shard_map", "Explicit mesh", "Automatic mesh", "The same, plain JAX"]
    table = Table("A sharded batch, ms", ["Job", *names])
    for title, function, x in jobs():
        on_explicit, on_auto = (
            jax.device_put(x, NamedSharding(mesh, P("batch"))) for mesh in (explicit, auto)
        )
        mapped = jax.shard_map(function, mesh=explicit, in_specs=P("batch"), out_specs=P("batch"))
        runs = [
            jitted(function, x),
            jitted(mapped, on_explicit),
            jitted(function, on_explicit),
            jitted(function, on_auto),
            jitted(without_kernels(function), on_auto),
        ]
        for run in runs[1:]:
            np.testing.assert_allclose(run(), runs[0](), rtol=1e-3, atol=1e-3)
        table.row(title, *race(dict(zip(names, runs, strict=True))).values())
