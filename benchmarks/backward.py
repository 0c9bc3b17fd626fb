"""The backward pass beside torch and jax.image, and the plain JAX definition beside jax.image."""

from dataclasses import replace

import jax
import numpy as np
import torch

import jaxops
from benchmarks import peers, workloads
from benchmarks.timing import Table, jitted, race, summary

_MAX_DENSE_WEIGHTS = 2e7  # jax.image builds an input-by-output matrix for each axis


def jax_image(workload):
    shape = workload.shape(workload.size)
    return lambda x: jax.image.resize(x, shape, workload.mode, workload.antialias)


def suits_jax_image(workload):
    return max(np.multiply(workload.spatial, workload.size)) < _MAX_DENSE_WEIGHTS


def torch_backward(workload, x, cotangent):
    x, cotangent = (np.moveaxis(each, -1, 1) if workload.channels_last else each for each in (x, cotangent))
    formats = (peers.torch_formats(np.ascontiguousarray(each)) for each in (x, cotangent))
    for tensor, gradient in zip(*formats, strict=True):
        result = peers.torch_resize(workload, tensor.requires_grad_())
        yield lambda args=(result, tensor, gradient): torch.autograd.grad(*args, retain_graph=True)


def compare_backward(chosen):
    table = Table("Backward", ["Forward workload", "jaxops, ms", "torch, ms", "jax.image, ms", "Speed-up"])
    ratios = []
    for workload in chosen:
        x = workload.data()
        cotangent = np.array(workload.resize(x))
        contestants = {
            "jaxops": jitted(lambda y, w=workload, x=x: jax.linear_transpose(w.resize, x)(y)[0], cotangent)
        }
        # <resize(x), y> = <x, backward(y)>
        inner = (x * contestants["jaxops"]().__array__()).sum(dtype=float)
        np.testing.assert_allclose(inner, (cotangent * cotangent).sum(dtype=float), rtol=1e-5)
        if suits_jax_image(workload):
            contestants["jax"] = jitted(
                lambda x, y, w=workload: jax.vjp(jax_image(w), x)[1](y)[0], x, cotangent
            )
        by_torch = dict(enumerate(torch_backward(workload, x, cotangent)))
        times = race(contestants | by_torch)
        torch_time = min(times[number] for number in by_torch)
        ratios.append(min(torch_time, times.get("jax", np.inf)) / times["jaxops"])
        table.row(workload, times["jaxops"], torch_time, times.get("jax", "too large"), ratios[-1])
    print(summary(ratios))


def compare_definition(chosen):
    table = Table("The definition alone", ["Workload", "Definition, ms", "jax.image, ms", "Speed-up"])
    ratios = []
    for workload in filter(suits_jax_image, chosen):
        x = workload.data()
        with jaxops.backend("xla"):
            times = race({"ours": jitted(workload.resize, x), "jax": jitted(jax_image(workload), x)})
        ratios.append(times["jax"] / times["ours"])
        table.row(workload, times["ours"], times["jax"], ratios[-1])
    print(summary(ratios))


def main():
    chosen = workloads.EVERYDAY + workloads.chosen()[:10]
    compare_backward([each for each in (replace(w, dtype="float32") for w in chosen) if each.bytes < 150e6])
    compare_definition(chosen)
