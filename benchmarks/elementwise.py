"""Elementwise and quantization ops under jit, beside the memory floor and the nearest plain JAX op."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.timing import Table, geometric_mean, jitted, race
from jaxops import QParams, QTensor

SHAPES = [(8, 64, 56, 56), (16, 128, 80, 80)]
U8, S8, S16 = QParams(0.02, 128, "uint8"), QParams(0.03, -3, "int8"), QParams(1e-4, 0, "int16")


def cases(channels):
    """Each is a name, the op, the nearest plain JAX, and the dtypes of the operands."""
    scales = np.linspace(0.01, 0.04, channels, dtype=np.float32)
    per_channel, column = QParams(scales, 0, "int8", axis=1), scales[:, None, None]

    def wide(function, dtype):
        return lambda a, b: function(a.astype("int32"), b.astype("int32")).clip(*limits(dtype)).astype(dtype)

    def real(q, params):
        return (q.astype("float32") - params.zero_point) * params.scale

    def stored(x, params):
        return jnp.round(x / params.scale + params.zero_point).astype(params.dtype)

    def quantized(function, params):
        return lambda *qs: function(*(QTensor(q, params) for q in qs)).values

    def kind(name, *parameters):
        return lambda x: jaxops.activation(x, name, *parameters)

    f32, pair = ["float32"], lambda dtype: [dtype] * 2
    yield "add", jaxops.add, jnp.add, pair("float32")
    yield "add", jaxops.add, jnp.add, pair("float16")
    yield "add", jaxops.add, jnp.add, pair("bfloat16")
    yield "add", jaxops.add, wide(jnp.add, "uint8"), pair("uint8")
    yield "subtract", jaxops.subtract, wide(jnp.subtract, "int16"), pair("int16")
    yield "add", jaxops.add, jnp.add, pair("int32")
    yield "multiply", jaxops.multiply, jnp.multiply, pair("int32")
    by_255 = functools.partial(jaxops.multiply, scale=1 / 255)
    yield "multiply, scale 1/255", by_255, wide(lambda a, b: (a * b + 127) // 255, "uint8"), pair("uint8")
    q15 = functools.partial(jaxops.multiply, scale=2**-15)
    yield "multiply, scale 2^-15", q15, wide(lambda a, b: a * b + 2**14 >> 15, "int16"), pair("int16")
    yield "multiply, scale 2^-15", q15, lambda a, b: a * b + 2**14 >> 15, pair("int32")
    yield "divide", jaxops.divide, jnp.divide, pair("float32")
    yield "divide", jaxops.divide, lambda a, b: jnp.where(b == 0, 0, a // b), pair("int32")
    yield "squared_difference", jaxops.squared_difference, lambda a, b: (a - b) ** 2, pair("float32")
    yield "power", lambda a, b: jaxops.power(abs(a), b), lambda a, b: abs(a) ** b, pair("float32")
    yield "prelu", lambda x: jaxops.prelu(x, column), lambda x: jnp.where(x > 0, x, x * column), f32
    yield "less", jaxops.less, jnp.less, pair("float32")
    yield "quantize", lambda x: jaxops.quantize(x, U8).values, lambda x: stored(x, U8), f32
    yield "quantize to int16", lambda x: jaxops.quantize(x, S16).values, lambda x: stored(x, S16), f32
    yield (
        "quantize per channel",
        lambda x: jaxops.quantize(x, per_channel).values,
        lambda x: jnp.round(x / column).astype("int8"),
        f32,
    )
    yield "dequantize", lambda q: jaxops.dequantize(QTensor(q, U8)), lambda q: real(q, U8), ["uint8"]
    yield (
        "fake_quantize",
        lambda x: jaxops.fake_quantize(x, -2.0, 2.0, -2.0, 2.0),
        lambda x: jnp.round((x.clip(-2, 2) + 2) * (255 / 4)) * (4 / 255) - 2,
        f32,
    )
    yield (
        "quantized add",
        quantized(jaxops.add, U8),
        lambda a, b: stored(real(a, U8) + real(b, U8), U8),
        pair("uint8"),
    )
    yield (
        "quantized multiply",
        quantized(jaxops.multiply, S8),
        lambda a, b: stored(real(a, S8) * real(b, S8), S8),
        pair("int8"),
    )
    yield "quantized relu", quantized(kind("relu"), U8), lambda q: jnp.maximum(q, 128), ["uint8"]
    yield (
        "quantized logistic",
        quantized(kind("logistic"), S8),
        lambda q: stored(jax.nn.sigmoid(real(q, S8)), S8),
        ["int8"],
    )
    yield "relu6", kind("bounded_relu", 6), jax.nn.relu6, f32
    yield "negative", kind("negative"), jnp.negative, f32
    yield "tanh", kind("tanh"), jnp.tanh, f32
    yield "logistic", kind("logistic"), jax.nn.sigmoid, f32
    yield "hard_swish", kind("hard_swish"), jax.nn.hard_swish, f32
    yield "gelu", kind("gelu"), functools.partial(jax.nn.gelu, approximate=False), f32
    yield "mish", kind("mish"), jax.nn.mish, f32


def limits(dtype):
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


@functools.cache
def sample(shape, dtype, seed):
    rng = np.random.default_rng(seed)
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.asarray(rng.standard_normal(shape, np.float32), dtype)
    # int32 stays small, so that the plain op, which wraps, gives the same values.
    low, high = (-(2**15), 2**15) if dtype == "int32" else limits(dtype)
    return jnp.asarray(rng.integers(low, high, shape, dtype, endpoint=True))


def floor(dtype):
    """Reads each operand and writes the result, with next to no work between."""

    def touch(*operands):
        bits = functools.reduce(jnp.bitwise_xor, (x.view(f"u{x.itemsize}") for x in operands))
        return (~bits).astype(f"u{dtype.itemsize}")

    return touch


def main():
    ratios = []
    for shape in SHAPES:
        columns = ["Op", "Operands", "jaxops", "Floor", "Plain JAX", "jaxops / floor", "jaxops / plain"]
        table = Table(f"Elementwise ops on {shape}, ms", columns)
        for name, op, plain, dtypes in cases(shape[1]):
            operands = [sample(shape, dtype, seed) for seed, dtype in enumerate(dtypes)]
            ours, theirs = jitted(op, *operands), jitted(plain, *operands)
            result = ours()
            # The plain forms break ties in other ways.
            step = 1 if jnp.issubdtype(result.dtype, jnp.integer) else 0.016 if "fake" in name else 1e-5
            np.testing.assert_allclose(np.float32(result[0]), np.float32(theirs()[0]), rtol=1e-5, atol=step)
            times = race({"ours": ours, "floor": jitted(floor(result.dtype), *operands), "plain": theirs})
            to_floor, to_plain = times["ours"] / times["floor"], times["ours"] / times["plain"]
            ratios.append(min(to_floor, to_plain))
            table.row(name, dtypes[0], *times.values(), to_floor, to_plain)
    print(
        f"\nAgainst the slower of floor and plain: {geometric_mean(ratios):.2f}x, at worst {max(ratios):.2f}x"
    )


if __name__ == "__main__":
    main()
