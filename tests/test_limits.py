"""What docs/limits.md promises: quick refusals past the limits, and proportionate work within them."""

import functools
import json
import subprocess
import sys
import tracemalloc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from fusion_rules import explain, optimize
from jaxops import conventions
from tests.fusion_rules.checks import assert_close, equations, floats
from tests.jaxops.resizing import oracle

AXIS, RESULT, INPUT = "67,108,864 for a resized axis", "68,719,476,736 elements", "1,099,511,627,776 elements"
MEMORY = "RESOURCE_EXHAUSTED"
CROP = "roi=(-1, -1, 2, 2), coordinate_transformation_mode='tf_crop_and_resize'"
REFUSALS = {
    "resize(ones(4), 2**26 + 1)": AXIS,
    "resize(ones(4), 10**400)": AXIS,
    "resize(ones(4), scale=1e9)": AXIS,
    "resize(ones(4), scale=np.inf)": "finite",
    "resize(ones(4, 4), (2**26, 2**26))": RESULT,
    "resize(ones(2**11, 1), 2**26, axes=1)": RESULT,
    "resize(ones(2**26 + 1), 3, mode='lanczos5')": AXIS,
    "resize(ones(10**12, dtype='float64'), 3)": AXIS,
    "resize(ones(10**7, 10**7, 3), (5, 5))": INPUT,
    "resize(blocked, (10**12, 4))": AXIS,
    "resize(blocked, 10**12, axes=1)": AXIS,
    "resize(quantized, (10**12, 4))": AXIS,
    "resize(quantized, (2**26, 2**26))": RESULT,
    "interpolate(quantized, mode='linear', scales=(1e9, 1))": AXIS,
    "interpolate(ones(4), mode='linear', sizes=[2], antialias=True, pads_begin=[10**400])": AXIS,
    "interpolate(ones(4, 4), mode='nearest', scales=[1, 1], pads_end=[2**25, 2**25])": RESULT,
    "interpolate_v1(ones(4), [10**12], axes=[0], mode='cubic')": AXIS,
    "jax_resize(ones(4), (10**12,), 'lanczos5')": AXIS,
    "onnx_resize(ones(4), scales=[1e30])": AXIS,
    "onnx_resize(ones(4, 400), sizes=(2**26, 4), keep_aspect_ratio_policy='not_smaller')": AXIS,
    f"onnx_resize(ones(4, 4), sizes=(2**26, 2**26), {CROP})": RESULT,
    "opencv_resize(ones(4, 4), (10**12, 4))": AXIS,
    "opencv_resize(ones(4, 4), None, None, 1e300, 1e300)": AXIS,
    "pillow_resize(ones(4, 4, 4, dtype='uint8'), (10**12, 4))": AXIS,
    "pillow_resize(ones(4, 4), (4, 4), box=(0, 0, 1e30, 1))": "not a region",
    "pillow_resize(ones(2**20, 1, dtype='uint8'), (2**20, 1), width_first=True)": RESULT,
    "tf_resize(ones(4, 400, 1), (2**26, 2**26), preserve_aspect_ratio=True)": RESULT,
    "tf_v1_resize(ones(4, 4, 1), (10**12, 4))": AXIS,
    "torch_interpolate(ones(1, 1, 4), scale_factor=1e308)": AXIS,
    "jax.grad(lambda x: resize(x, 10**12).sum())(ones(4))": AXIS,
    "jax.vmap(lambda x: resize(x, 2**26))(ones(2**11, 1))": RESULT,
    "optimize(lambda x: resize(x, 10**12) + 1)(ones(4))": AXIS,
    "jax.jit(jax.vmap(optimize(lambda x: resize(x, 2**26) + 1)))(ones(2**11, 1))": RESULT,
    "jaxops.add(ones(10**6, 1), ones(10**6))": MEMORY,
    "jaxops.quantize(ones(10**12), quantized.params)": MEMORY,
    "layouts.pack(ones(1000, 1000, 1000, 1000), 'nChw16c', 'NCHW')": MEMORY,
}
UNDER_A_CAP = """
import json, re, resource, sys
import jax, numpy as np
import jaxops, layouts
from fusion_rules import optimize
from jaxops import resize
from jaxops.conventions import *

def ones(*shape, dtype="float32"):
    return np.broadcast_to(np.ones((), dtype), shape)

blocked = layouts.pack(ones(1, 3, 4, 4), "nChw16c", "NCHW")
quantized = jaxops.quantize(ones(4, 4), jaxops.QParams(0.1, 3, "uint8"))
resize(blocked, (5, 5)).data.block_until_ready()  # starts XLA's threads
in_use = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (in_use + (400 << 20),) * 2)  # less than one array for a full axis
errors = {}
for call in sys.argv[1:]:
    try:
        errors[call] = f"accepted: {jax.block_until_ready(eval(call)).shape}"
    except Exception as error:
        errors[call] = f"{type(error).__name__}: {error}"
print(json.dumps(errors))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the cap")
def test_requests_past_the_limits_are_refused_under_a_memory_cap(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    command = [sys.executable, "-c", UNDER_A_CAP, *REFUSALS]
    errors = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=300).stdout)
    assert not {call: errors[call] for call, expected in REFUSALS.items() if expected not in errors[call]}


def test_the_limits_themselves_are_allowed():
    def there_and_back(x):
        return jaxops.resize(jaxops.resize(x, 2**26, axes=1), 1, axes=1, mode="lanczos5").sum()

    x = jax.ShapeDtypeStruct((2**10, 1), np.float32)
    chex.assert_shape(jax.eval_shape(jax.grad(there_and_back), x), x.shape)


@pytest.mark.parametrize("rank", [12, 64, 70])
def test_any_rank(backend, rng, rank):
    def resize(x, scale):
        return jaxops.resize(x, (3,) * 4, axes=axes) * scale

    def spread(x):
        """With axes of length 1 after the first."""
        return jnp.asarray(x).reshape(x.shape[0], *[1] * (rank - x.ndim), *x.shape[1:])

    x, scale = oracle.noise(rng, (2,) * 8, "float32"), oracle.noise(rng, (1, 2) * 4, "float32")
    axes = (0, -6, -4, -2)
    result, pull_back = jax.vjp(jax.jit(optimize(resize)), spread(x), spread(scale))
    expected = oracle.resize(x, (3,) * 4, axes) * scale
    oracle.assert_rounded(result.reshape(expected.shape), expected)
    gradient = oracle.resize_transposed(expected * scale, x.shape, axes)
    oracle.assert_rounded(pull_back(result)[0].reshape(x.shape), gradient)


@pytest.mark.parametrize(
    ("step", "count", "reason"),
    [
        (lambda y, _: -abs(y), 150, "256"),
        (lambda y, number: jnp.maximum(-y, floats(9, seed=number)), 70, "63 arrays"),
    ],
    ids=["steps", "arrays"],
)
def test_what_a_kernel_has_no_room_for_is_left_to_xla(step, count, reason):
    def chain(x):
        return functools.reduce(step, range(count), jaxops.resize(x, 9))

    x = floats(5)
    assert any(each.guard == "kernel-size" and reason in str(each) for each in explain(chain, x).decisions)
    assert len(equations(chain, x, name="fused_resize")) == 1
    assert_close(jax.jit(optimize(chain))(x), jax.jit(chain)(x))


def transposed(function, shape):
    x = jax.ShapeDtypeStruct(shape, np.float32)
    return lambda y: jax.linear_transpose(function, x)(y)[0], jax.eval_shape(function, x).shape


def zoom(length):
    return functools.partial(conventions.pillow_resize, size=(length, length), box=(3, 5, 7, 8))


def mostly_outside(length):
    crop = {"roi": (-1, 2), "coordinate_transformation_mode": "tf_crop_and_resize"}
    return lambda x: jax.vjp(lambda x: conventions.onnx_resize(x, sizes=[length], **crop), x)[1](x)[0]


@pytest.mark.parametrize(
    ("job", "length", "bytes_per_sample"),
    [
        (lambda n: (lambda x: jaxops.resize(x, n), (n // 2,)), 10**6, 70),
        (lambda n: (lambda x: jaxops.resize(x, 3, mode="lanczos5"), (n,)), 200_000, 200),
        (lambda n: transposed(lambda x: jaxops.resize(x, n), (1,)), 200_000, 150),
        (lambda n: transposed(zoom(n), (n, n)), 3000, 2000),
        (lambda n: (mostly_outside(n), (n,)), 3000, 2000),
    ],
    ids=["signal", "wide filter", "from one sample", "close crop", "crop of the outside"],
)
def test_tables_take_memory_in_proportion(backend, job, length, bytes_per_sample):
    function, shape = job(length)
    traced = jax.jit(function).trace(jax.ShapeDtypeStruct(shape, np.float32))
    tracemalloc.start()
    traced.lower()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < bytes_per_sample * length


def test_the_gradient_of_a_close_crop(backend, rng):
    x, y = (oracle.noise(rng, (60, 60), "float32") for _ in range(2))
    result, pull_back = jax.vjp(zoom(60), x)
    (gradient,) = pull_back(y)
    assert not gradient[11:].any() and not gradient[:, 10:].any()
    np.testing.assert_allclose(np.vdot(gradient, x), np.vdot(result, y), rtol=1e-4)
