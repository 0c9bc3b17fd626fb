"""What only a real GPU can show."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from fusion_rules import explain, optimize
from jaxops import conventions
from jaxops.resizing.kernels.cuda.kernel import write_kernel
from jaxops.resizing.kernels.cuda.launches import launches
from jaxops.runtime.cuda import calls, driver
from tests.jaxops.resizing import oracle
from tests.jaxops.resizing.kernels.problems import resize_problem

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


def on_both(function, x):
    results = [
        np.asarray(jax.jit(function)(jax.device_put(x, jax.devices(name)[0]))) for name in ("gpu", "cpu")
    ]
    assert "jaxops_" in jax.jit(function).lower(x).as_text()
    return results


@pytest.mark.parametrize("size", [(613, 1091), (97, 131)])
@pytest.mark.parametrize("mode", oracle.MODES)
def test_float32_equals_the_cpu(rng, mode, size):
    x = oracle.noise(rng, (2, 360, 641, 3), "float32")
    gpu, cpu = on_both(lambda x: jaxops.resize(x, size, mode=mode), x)
    np.testing.assert_allclose(gpu, cpu, atol=0 if mode == "nearest" else 1e-5, rtol=0)


@pytest.mark.parametrize("size", [(1091, 613), (224, 224)])
@pytest.mark.parametrize("resample", ["nearest", "bilinear", "bicubic", "lanczos"])
def test_pillows_bytes(rng, resample, size):
    image = pytest.importorskip("PIL.Image")
    x = oracle.noise(rng, (720, 1281, 3), "uint8")
    expected = image.fromarray(x).resize(size, image.Resampling[resample.upper()])
    for result in on_both(lambda x: conventions.pillow_resize(x, size, resample), x):
        np.testing.assert_array_equal(result, expected)


def test_gradients_have_the_same_bits_every_time(rng):
    x, weights = (oracle.noise(rng, (8, 64, side, side), "float32") for side in (33, 129))
    gradient = jax.jit(jax.grad(lambda x, w: (jaxops.resize(x, (129, 129), axes=(2, 3)) * w).sum()))
    assert len({np.asarray(gradient(x, weights)).tobytes() for _ in range(20)}) == 1


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_two_to_the_31_elements(mode):
    if jax.devices()[0].memory_stats()["bytes_limit"] < 12e9:
        pytest.skip("needs 12 GB")
    resize = jax.jit(lambda x: jaxops.resize(x, scale=2, axes=(-2, -1), mode=mode))
    x = jnp.stack([jax.random.normal(jax.random.key(n), (256, 512, 512), jnp.float16) for n in range(9)])
    for batch in (8, 9):
        result = resize(x[:batch])
        assert result.size >= 2**31
        for sample in (0, 3, batch - 1):
            assert abs(result[sample] - resize(x[sample])).max() <= (0 if mode == "nearest" else 4e-3)
        del result


def test_enormous_sums_with_a_fused_operand(rng):
    x, scale = rng.random((3000, 4000, 3), np.float32), np.float32([1, 2, 3])
    function = jax.jit(optimize(lambda x: jaxops.resize(x, (3, 2), mode="area") * scale))
    assert function.lower(x).as_text().count("@jaxops_") > 1
    oracle.assert_rounded(function(x), x.reshape(3, 1000, 2, 2000, 3).mean((1, 3), float) * scale)


def test_a_small_resize_is_one_launch():
    x = np.zeros((1, 40, 40, 3), np.float32)
    entry = jax.jit(lambda x: jaxops.resize(x, (50, 60))).lower(x).compile().as_text().split("ENTRY")[1]
    assert entry.count(" custom-call(") == 1 and " fusion(" not in entry and " copy(" not in entry


def test_command_buffers_replay_it_on_new_buffers(rng, tmp_path):
    def chain(x):
        for size in ((60, 61), (45, 30), (37, 50)):
            x = jnp.sin(jaxops.resize(x, size))
        return x

    options = {"xla_gpu_graph_min_graph_size": 1, "xla_dump_to": str(tmp_path)}
    recorded = jax.jit(chain, compiler_options=options)
    images = [jnp.asarray(oracle.noise(rng, (2, 37, 50, 3), "float32")) for _ in range(6)]
    for x, result in zip(images, [recorded(x) for x in images], strict=True):
        with jaxops.backend("xla"):
            np.testing.assert_allclose(result, chain(x), atol=1e-5)
    dumps = [path.read_text() for path in tmp_path.glob("*chain*thunk_sequence*.txt")]
    steps = [[line for line in text.splitlines() if line[:1].strip()] for text in dumps]
    assert any(len(each) == 1 and "CommandBuffer" in each[0] for each in steps), "\n".join(dumps)


def test_a_failed_launch_is_an_error_that_leaves_the_gpu_usable():
    x, gpu = np.float32([0, 2]), driver.gpu_or_reason()
    kernel = write_kernel(launches(resize_problem(x, (3,), (0,)), gpu)[0], gpu)
    too_wide = replace(kernel, launch=kernel.launch._replace(threads=2048))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"jaxops could not launch.*CUDA_ERROR"):
        jax.jit(lambda x: calls.call([].append, too_wide, jax.ShapeDtypeStruct((3,), x.dtype), x))(
            x
        ).block_until_ready()
    assert jaxops.resize(x, 3).tolist() == [0, 1, 2]


def test_every_device_runs_it_alone_and_in_shard_map(rng):
    devices = jax.devices()
    x = oracle.noise(rng, (len(devices), 20, 30, 3), "float32")
    expected = oracle.resize(x, (33, 41), (1, 2))
    for device in devices:
        result = jaxops.resize(jax.device_put(x, device), (33, 41))
        assert result.devices() == {device}
        oracle.assert_rounded(result, expected)
    mesh, spec = jax.make_mesh((len(devices),), ("batch",)), jax.P("batch")
    mapped = jax.jit(
        jax.shard_map(lambda x: jaxops.resize(x, (33, 41)), mesh=mesh, in_specs=spec, out_specs=spec)
    )
    x = jax.device_put(x, jax.NamedSharding(mesh, spec))
    assert "jaxops_" in mapped.lower(x).as_text()
    oracle.assert_rounded(mapped(x), expected)


def test_explain_tells_a_kernel_from_the_definition():
    def preprocess(x):
        return jax.nn.relu(jaxops.resize(x, (9, 9)))

    x = jnp.zeros((1, 5, 5, 3))
    assert "plain JAX" not in str(explain(preprocess, x))
    assert "no code for dtype" in str(explain(preprocess, x.astype(jnp.float8_e4m3fn)))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("normalises", [False, True])
def test_optimize_leaves_convolution_bias_and_relu_as_one_cudnn_call(rng, dtype, normalises):
    w, bias, scale = (oracle.noise(rng, shape, dtype) for shape in ((3, 3, 32, 32), (32,), (32,)))

    def block(x):
        y = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return jax.nn.relu((y - bias) * scale + bias if normalises else y + bias)

    text = jax.jit(optimize(block)).lower(jnp.zeros((8, 28, 28, 32), dtype)).compile().as_text()
    assert text.count("__cudnn$convBiasActivationForward") == 1 and "kRelu" in text


def test_a_grouped_convolution_of_quantized_data_stays_in_float_and_is_right(rng):
    x, weights = oracle.noise(rng, (1, 4, 1, 1), "int8"), oracle.noise(rng, (4, 2, 1, 1), "int8")

    def layer(x):
        data, kernel = (jaxops.dequantize(jaxops.QTensor(each, jaxops.QParams(0.5))) for each in (x, weights))
        return jax.lax.conv_general_dilated(data, kernel, (1, 1), "VALID", feature_group_count=2)

    expected = np.einsum("gc,goc->go", x.reshape(2, 2).astype(int), weights.reshape(2, 2, 2)) / 4
    np.testing.assert_array_equal(jax.jit(optimize(layer))(x).reshape(2, 2), expected)


@pytest.mark.parametrize(
    ("shape", "filters", "groups"), [((1, 4, 1, 1), (4, 2, 1, 1), 2), ((1, 128, 8, 8), (8, 128, 3, 3), 1)]
)
def test_optimize_gives_grouped_and_wide_int8_sums_exactly(rng, shape, filters, groups):
    x, weights = (rng.integers(120, 128, each, np.int8) for each in (shape, filters))

    def layer(x, weights):
        options = {"feature_group_count": groups, "preferred_element_type": np.int32}
        return jax.lax.conv_general_dilated(x, weights, (1, 1), "VALID", **options)

    windows = np.lib.stride_tricks.sliding_window_view(x[0].astype(int), filters[2:], (1, 2))
    pairs = zip(np.split(windows, groups), np.split(weights, groups), strict=True)
    expected = np.concatenate([np.einsum("cyxij,ocij->oyx", *pair) for pair in pairs])
    np.testing.assert_array_equal(jax.jit(optimize(layer))(x, weights)[0], expected)
    as_floats = jax.jit(optimize(lambda x, weights: layer(x, weights).astype(np.float32)))
    np.testing.assert_allclose(as_floats(x, weights)[0], expected, rtol=1e-6)
    assert ("f64" in as_floats.lower(x, weights).as_text()) == (groups > 1)
