"""The contestants of the GPU benchmark, compiled and checked. Each is a pair `(run, wait for its result)`."""

import functools
import gc
import re
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch._functorch.config
import torch._inductor.config

import jaxops
from fusion_rules import optimize

torch._functorch.config.donated_buffer = False  # lets a backward pass run more than once
torch._inductor.config.compile_threads = 1

MEAN, STD = np.float32([123.7, 116.3, 103.5]), np.float32([58.4, 57.1, 57.4])

_MAX_MATRIX = 2**28  # jax.image builds an input-by-output matrix for each filtered axis


class Contest(NamedTuple):
    contestants: dict
    facts: dict


def release_memory():
    torch._dynamo.reset()
    gc.collect()
    torch.cuda.empty_cache()


def copy():
    source = torch.rand(2**28, device="cuda")
    target = source.clone()
    return Contest({"torch": _torch_contestant(lambda: target.copy_(source))}, {"bytes": 2 * source.nbytes})


def forward(workload):
    x = jnp.asarray(workload.data())
    return _contest(
        workload,
        x,
        workload.resize,
        lambda x: _like(_jax_image(workload, x), x.dtype),
        lambda function, tensor: functools.partial(function, tensor),
        functools.partial(_torch_resize, workload),
    )


def backward(workload):
    shape, dtype = workload.shape(workload.spatial), jnp.dtype(workload.dtype)
    cotangent = jax.random.uniform(jax.random.key(0), workload.shape(workload.size), dtype, 0.5, 1)

    def transposed(function):
        return lambda y: jax.vjp(function, jnp.zeros((len(y), *shape[1:]), dtype))[1](y)[0]

    def pull_back(function, tensor):
        last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.ndim)
        memory_format = torch.contiguous_format if tensor.is_contiguous() or not last else last
        x = torch.empty(
            (*tensor.shape[:2], *workload.spatial),
            dtype=tensor.dtype,
            device="cuda",
            memory_format=memory_format,
        )
        y = function(x.zero_().requires_grad_())
        return lambda: torch.autograd.grad(y, x, tensor, retain_graph=True)[0]

    jax_image, torch_resize = (functools.partial(each, workload) for each in (_jax_image, _torch_resize))
    return _contest(
        workload, cotangent, transposed(workload.resize), transposed(jax_image), pull_back, torch_resize
    )


def normalised(workload):
    mean, std = (torch.from_numpy(each).cuda().reshape(3, 1, 1) for each in (MEAN, STD))

    def normalise(resize):
        return lambda x: ((resize(x.astype(jnp.float32)) - MEAN) / STD).astype(jnp.bfloat16)

    return _contest(
        workload,
        jnp.asarray(workload.data()),
        optimize(normalise(workload.resize)),
        normalise(functools.partial(_jax_image, workload)),
        lambda function, tensor: functools.partial(function, tensor),
        lambda x: ((_torch_resize(workload, x.float()) - mean) / std).bfloat16(),
    )


def small(workload):
    x = jnp.asarray(workload.data())
    functions = {"jaxops": workload.resize, "jax.image": functools.partial(_jax_image, workload)}
    contestants = {name: _jax_contestant(function, x) for name, function in functions.items()}
    np.testing.assert_allclose(*(run() for run, _ in contestants.values()), atol=2)
    entry = jax.jit(workload.resize).lower(x).compile().as_text().split("ENTRY")[1]
    return Contest(contestants, {"launches": len(re.findall(r" (?:custom-call|fusion|copy)\(", entry))})


def program(name):
    function, *shapes = PROGRAMS[name]
    keys = jax.random.split(jax.random.key(0), len(shapes))
    arrays = [
        (jax.random.uniform(key, shape) * (255 if dtype == "uint8" else 1)).astype(dtype)
        for key, (dtype, *shape) in zip(keys, shapes, strict=True)
    ]
    contestants = {
        "optimize": _jax_contestant(optimize(function), *arrays),
        "jit": _jax_contestant(function, *arrays),
    }
    actual, expected = (run()[0].astype(jnp.float32) for run, _ in contestants.values())
    assert abs(actual - expected).max() <= 0.03 * abs(expected).max(), name
    return Contest(contestants, {})


def _contest(workload, x, ours, jax_image, bind, torch_function):
    """`bind(function, tensor)` gives the call to time. torch runs in both of its memory formats."""
    x.block_until_ready()
    start = time.perf_counter()
    contestants = {"jaxops": _jax_contestant(ours, x)}
    facts = {"first call": time.perf_counter() - start}
    result = contestants["jaxops"][0]()
    facts["bytes"] = x.nbytes + result.nbytes
    with jaxops.backend("xla"):
        expected = np.asarray(jax.jit(ours)(x[-1:])[0], np.float32)
    tolerance = {1: 1, 2: 0.01 * abs(expected).max(), 4: 1e-5 * abs(expected).max()}[result.dtype.itemsize]
    np.testing.assert_allclose(np.asarray(result[-1], np.float32), expected, atol=tolerance)
    del result

    if workload.mode == "nearest" or max(np.multiply(workload.spatial, workload.size)) <= _MAX_MATRIX:
        contestants["jax.image"] = _jax_contestant(jax_image, x)
    tensor = torch.from_dlpack(x)
    tensor = tensor.movedim(-1, 1) if workload.channels_last else tensor
    formats = {"planar": tensor.contiguous()}
    if workload.channels > 1 and tensor.ndim > 3:
        formats["interleaved"] = tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    for name, each in formats.items():
        for peer, function in (
            ("torch", torch_function),
            ("torch.compile", torch.compile(torch_function, dynamic=False)),
        ):
            try:
                run = bind(function, each)
                mean = run()[-1].float().mean().item()
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                print(f"{peer} refuses {workload}, {name}: {str(error)[:150]}", flush=True)
                continue
            # The filters differ a little, and 16-bit atomic sums lose much.
            if abs(mean - expected.mean()) > 0.05 * abs(expected).mean():
                print(
                    f"{peer} gives a mean of {mean:.3g} for {expected.mean():.3g} on {workload}", flush=True
                )
            contestants[f"{peer} {name}"] = _torch_contestant(run)
            torch.cuda.empty_cache()
    return Contest(contestants, facts)


def _jax_contestant(function, *arrays):
    run = functools.partial(jax.jit(function), *arrays)
    run().block_until_ready()
    return run, jax.block_until_ready


def _torch_contestant(run):
    return run, lambda _: torch.cuda.synchronize()


def _jax_image(workload, x):
    return jax.image.resize(x, workload.shape(workload.size), workload.mode, workload.antialias)


def _like(y, dtype):
    return y if y.dtype == dtype else y.round().clip(0, 255).astype(dtype)


def _torch_resize(workload, x):
    linear = ["linear", "bilinear", "trilinear"][len(workload.size) - 1]
    mode = {"nearest": "nearest-exact", "linear": linear, "cubic": "bicubic"}[workload.mode]
    widens = not x.is_floating_point() and workload.mode != "nearest"  # it has no 8-bit filters on a GPU
    y = torch.nn.functional.interpolate(
        x.float() if widens else x, workload.size, mode=mode, antialias=workload.filters_wide
    )
    return y.round().clamp(0, 255).to(x.dtype) if widens else y


def _convolve(x, w, padding="SAME"):
    return jax.lax.conv_general_dilated(x, w, (1, 1), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _batch_norm_block(x):
    rng = np.random.default_rng(0)
    w = rng.normal(0, 0.05, (3, 3, 128, 128)).astype(x.dtype)
    mean, variance, scale, bias = rng.uniform(0.5, 1.5, (4, 128)).astype(x.dtype)
    y = _convolve(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), w, "VALID")
    return jax.nn.relu((y - mean) * (jax.lax.rsqrt(variance + 1e-5) * scale) + bias)


def _doubled(x, method):
    return jax.image.resize(x, (x.shape[0], 2 * x.shape[1], 2 * x.shape[2], x.shape[3]), method)


def _pyramid(method):
    return lambda coarse, fine: jax.nn.relu(_doubled(coarse, method) + fine)


def _decoder(method):
    return lambda coarse, fine: jnp.concatenate([_doubled(coarse, method), fine], axis=-1)


def _bias_block(x, w, bias):
    return jax.nn.relu(_convolve(x, w) + bias)


_LEVELS = ("bfloat16", 32, 64, 64, 128), ("bfloat16", 32, 128, 128, 128)
PROGRAMS = {
    **{
        f"convolution, bias, relu, {dtype}": (
            _bias_block,
            (dtype, 128, 56, 56, 128),
            (dtype, 3, 3, 128, 128),
            (dtype, 128),
        )
        for dtype in ("float32", "bfloat16")
    },
    **{
        f"pad, convolution, batch norm, relu, {dtype}": (_batch_norm_block, (dtype, 128, 56, 56, 128))
        for dtype in ("float32", "bfloat16")
    },
    **{f"{method} x2, add, relu": (_pyramid(method), *_LEVELS) for method in ("nearest", "linear")},
    **{f"{method} x2, concatenate": (_decoder(method), *_LEVELS) for method in ("nearest", "linear")},
    "gelu, nearest x2": (lambda x: _doubled(jax.nn.gelu(x), "nearest"), _LEVELS[1]),
    "nearest x2, argmax": (lambda x: _doubled(x, "nearest").argmax(-1), ("float32", 16, 256, 256, 21)),
    "uint8, scale, linear to 224x224": (
        lambda x: jax.image.resize(x / 255, (32, 224, 224, 3), "linear"),
        ("uint8", 32, 720, 1280, 3),
    ),
}
