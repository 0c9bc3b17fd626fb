"""Blocked data: reorders beside a copy, ops beside plain JAX, and resizes beside channels last."""

import functools

import chex
import jax.numpy as jnp
import numpy as np

import jaxops
import layouts
from benchmarks.timing import Table, jitted, race
from fusion_rules import optimize

FSV16, FSV32 = "b_fs_yx_fsv16", "b_fs_yx_fsv32"
REORDERS = [
    ((8, 64, 56, 56), "float32", "bfyx", FSV16),
    ((8, 64, 56, 56), "float32", FSV16, "bfyx"),
    ((8, 64, 56, 56), "float32", "byxf", FSV16),
    ((8, 64, 56, 56), "float32", FSV16, "byxf"),
    ((8, 64, 56, 56), "float32", "bfyx", "byxf"),
    ((8, 64, 56, 56), "float32", "nChw8c", FSV16),
    ((8, 61, 55, 57), "float32", "bfyx", FSV16),
    ((8, 61, 55, 57), "float32", FSV16, "byxf"),
    ((8, 3, 224, 224), "float32", "byxf", "bfyx"),
    ((32, 512, 7, 7), "float32", "bfyx", FSV16),
    ((32, 64, 28, 28), "float32", "bfyx", "bs_fs_yx_bsv16_fsv16"),
    ((32, 64, 28, 28), "float32", "bfyx", "yxfb"),
    ((2, 32, 24, 32, 32), "float32", "bfzyx", "b_fs_zyx_fsv16"),
    ((16, 128, 80, 80), "float32", "bfyx", FSV16),
    ((8, 128, 56, 56), "float16", "bfyx", "fs_b_yx_fsv32"),
    ((8, 128, 56, 56), "float16", "fs_b_yx_fsv32", FSV16),
    ((8, 256, 56, 56), "int8", "bfyx", FSV32),
    ((8, 256, 56, 56), "int8", FSV32, "bfyx"),
    ((8, 256, 56, 56), "int8", "bfyx", "b_fs_yx_fsv4"),
    ((8, 256, 56, 56), "int8", "b_fs_yx_fsv4", FSV32),
    ((8, 3, 512, 512), "uint8", "byxf", "b_fs_yx_fsv4"),
    ((8, 3, 512, 512), "uint8", "byxf", "bfyx"),
]
RESIZES = [
    ((4, 64, 96, 96), "float32", FSV16, (192, 192), "linear"),
    ((4, 256, 50, 68), "float32", FSV16, (100, 136), "nearest"),
    ((2, 60, 128, 128), "float32", FSV16, (75, 75), "cubic"),
    ((2, 64, 64, 64), "float32", "nChw8c", (96, 96), "linear"),
    ((4, 64, 64, 64), "float16", "fs_b_yx_fsv32", (128, 128), "linear"),
    ((4, 128, 64, 64), "uint8", FSV32, (128, 128), "linear"),
    ((1, 32, 24, 32, 32), "float32", "b_fs_zyx_fsv16", (48, 64, 64), "linear"),
]


def sample(shape, dtype, layout):
    x = np.random.default_rng(0).integers(0, 100, shape, np.uint8).astype(dtype)
    return x, layouts.pack(x, layout, "bfyx" if len(shape) == 4 else "bfzyx")


def on_backend(name, function):
    def run(*args):
        with jaxops.backend(name):
            return function(*args)

    return run


def reorders():
    columns = ["Data", "From", "To", "jaxops", "Copy", "Plain JAX", "jaxops / copy"]
    table = Table("Reorders, ms", columns)
    for shape, dtype, source, target in REORDERS:
        x, blocked = sample(shape, dtype, source)

        def reorder(blocked, target=target):
            return layouts.reorder(blocked, target).data

        ours, plain = (jitted(on_backend(name, reorder), blocked) for name in ("auto", "xla"))
        np.testing.assert_array_equal(
            np.asarray(ours())[layouts.Layout(target).position(np.indices(shape, sparse=True))], x
        )
        times = race({"ours": ours, "copy": jitted(jnp.copy, blocked.data), "plain": plain})
        table.row(f"{dtype} {shape}", source, target, *times.values(), times["ours"] / times["copy"])


def resizes():
    columns = ["Data", "Layout", "Size", "Mode", "Blocked", "Channels last", "Blocked / last"]
    table = Table("Resizes of blocked data, ms", columns)
    for shape, dtype, layout, size, mode in RESIZES:
        x, blocked = sample(shape, dtype, layout)
        resize = functools.partial(jaxops.resize, size=size, mode=mode)
        ours = jitted(resize, blocked)
        last = jitted(functools.partial(resize, axes=range(1, x.ndim - 1)), np.moveaxis(x, 1, -1))
        step = {"float32": 1e-3, "float16": 0.07, "uint8": 1}[dtype]
        np.testing.assert_allclose(np.float32(layouts.unpack(ours())), np.moveaxis(last(), -1, 1), atol=step)
        times = race({"ours": ours, "last": last})
        table.row(f"{dtype} {shape}", layout, size, mode, *times.values(), times["ours"] / times["last"])


def chains():
    columns = ["Program", "Blocked", "Under optimize", "Plain JAX", "Unblocked", "Blocked / plain JAX"]
    table = Table(f"Ops and chains on float32 (8, 61, 56, 56) in {FSV16}, ms", columns)
    x, blocked = sample((8, 61, 56, 56), "float32", FSV16)
    scales = np.linspace(0.5, 1, 61, dtype=np.float32)

    def relu(x):
        return jaxops.activation(x, "relu")

    def quantize(x):
        return jaxops.quantize(x, jaxops.QParams(scales, axis=1))

    def through(function):
        return lambda x: layouts.unpack(function(layouts.pack(x, FSV16, "bfyx")))

    def chain(x):
        return quantize(relu(jaxops.add(jaxops.multiply(x, scales[:, None, None]), x)))

    programs = {
        "relu": (relu, blocked, relu),
        "quantize per channel": (quantize, blocked, quantize),
        "multiply, add, relu, quantize": (chain, blocked, chain),
        "relu, unpack": (lambda blocked: layouts.unpack(relu(blocked)), blocked, relu),
        "pack, relu, unpack": (through(relu), x, relu),
    }
    for name, (function, data, unblocked) in programs.items():
        ours, plain = (jitted(on_backend(each, function), data) for each in ("auto", "xla"))
        chex.assert_trees_all_close(ours(), plain(), atol=1)
        optimized = jitted(optimize(function), data)
        times = race(
            {"ours": ours, "optimized": optimized, "plain": plain, "unblocked": jitted(unblocked, x)}
        )
        table.row(name, *times.values(), times["ours"] / times["plain"])


def main():
    reorders()
    chains()
    resizes()


if __name__ == "__main__":
    main()
