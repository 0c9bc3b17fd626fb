import functools
import tracemalloc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from fusion_rules import DEFAULT_RULES, explain, optimize, to_int8
from fusion_rules.int8.calibrating import progress
from tests.fusion_rules.int8 import networks
from tests.fusion_rules.int8.networks import batches, conv, images, kernels, noise, precisions, relative_error

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="int8 kernels run on a CPU")

MATRIX = noise(32, 16)


def dense(x):
    return x @ MATRIX


@functools.cache
def quantized(name):
    return to_int8(getattr(networks, name), batches())


@pytest.mark.parametrize("name", ["residual", "inverted", "excited", "u_net"])
def test_every_layer_runs_in_int8_and_stays_close(name):
    fast, x = quantized(name), images(3)
    assert 1e-4 < relative_error(fast(x), getattr(networks, name)(x)) < 0.05
    assert all(layer.is_integer for layer in kernels(fast, x) if layer.weights or layer.reduction != "sum")
    assert not {"conv_general_dilated", "dot_general"} & {
        e.primitive.name for e in networks.all_equations(fast, x)
    }
    assert set(precisions(fast, x)) == {"int8"}


@pytest.mark.parametrize("name", ["residual", "inverted", "u_net"])
def test_tensors_stay_8_bit_until_the_last_convolution(name):
    (call,) = jax.make_jaxpr(quantized(name))(images(1)).eqns
    program = call.params["jaxpr"].eqns[0].params["call_jaxpr"]
    passes = [eqn.outvars[0].aval for eqn in program.eqns if eqn.primitive.name != "reshape"]
    assert sum(aval.dtype != np.uint8 and aval.size >= 8 * 8 * 16 for aval in passes) == 1


def test_any_batch_size_vmap_and_jit_give_the_same_results():
    fast, x = quantized("residual"), images(3)
    for other in (
        jnp.concatenate([fast(x[:1]), fast(x[1:])]),
        jax.jit(fast)(x),
        jax.vmap(fast)(x[:, None])[:, 0],
    ):
        assert relative_error(other, fast(x)) < 2e-3


def test_derivatives_are_the_float_functions():
    x = images(1)
    ours, theirs = (
        jax.grad(lambda x, f=f: f(x).sum())(x) for f in (quantized("inverted"), networks.inverted)
    )
    chex.assert_trees_all_close(ours, theirs, atol=1e-3)


def test_channels_first():
    fn, x = functools.partial(networks.residual, order="NCHW"), images(order="NCHW")
    fast = to_int8(optimize(fn), batches("NCHW"))
    assert relative_error(fast(x), fn(x)) < 0.05
    assert all(layer.is_integer for layer in kernels(fast, x) if layer.weights or layer.reduction != "sum")


def test_bfloat16_keeps_its_dtype():
    fast, x = (
        to_int8(networks.u_net, (x.astype(jnp.bfloat16) for x in batches())),
        images().astype(jnp.bfloat16),
    )
    assert fast(x).dtype == jnp.bfloat16
    assert relative_error(fast(x), networks.u_net(images())) < 0.05
    assert all(layer.is_integer for layer in kernels(fast, x))


def test_tuples_are_unpacked_and_other_leaves_pass_through():
    def fn(inputs, mode):
        return {"y": dense(inputs["a"] + inputs["b"]), "mode": mode}

    arguments = {"a": noise(8, 32), "b": noise(8, 32, seed=1)}, "eval"
    result = to_int8(fn, [arguments])(*arguments)
    assert result["mode"] == "eval"
    assert 1e-4 < relative_error(result["y"], fn(*arguments)["y"]) < 0.03


def test_layers_inside_a_checkpoint():
    fast, x = to_int8(jax.checkpoint(networks.u_net), batches()), images()
    assert precisions(fast, x) == ["int8"] * 3
    assert relative_error(fast(x), quantized("u_net")(x)) < 2e-3


def test_an_equinox_model():
    eqx = pytest.importorskip("equinox")
    model, x = jax.vmap(eqx.nn.MLP(32, 16, 64, 2, key=jax.random.key(0))), noise(16, 32)
    fast = to_int8(model, [noise(64, 32)])
    assert precisions(fast, x) == ["int8"] * 3
    assert relative_error(fast(x), model(x)) < 0.05


def test_a_flax_model():
    nn = pytest.importorskip("flax.linen")
    layers = [nn.Conv(16, (3, 3)), nn.BatchNorm(True), nn.relu, lambda x: nn.avg_pool(x, (2, 2), (2, 2))]
    model = nn.Sequential([*layers, nn.Conv(16, (3,)), lambda x: x.reshape(len(x), -1), nn.Dense(10)])
    fn = functools.partial(model.apply, model.init(jax.random.key(0), images()))
    fast = to_int8(fn, batches())
    assert precisions(fast, images(1)) == ["int8"] * 3
    assert relative_error(fast(images(1)), fn(images(1))) < 0.05


def unevenly_scaled(x, last=lambda y: y):
    """One channel is so large that 8 bits would leave nothing of the others."""
    scales = np.float32([3000] + [1] * 15)
    y = jax.nn.silu(conv(x, 16)) * scales
    return last(conv(jax.nn.silu(y @ (noise(16, 16) / scales[:, None] / 4)), 16))


@pytest.mark.parametrize("last", [lambda y: y, lambda y: y.argmax(-1)], ids=["floats", "labels"])
def test_a_layer_that_8_bits_would_ruin_stays_in_float(last):
    fn, x = functools.partial(unevenly_scaled, last=last), images()
    fast = to_int8(fn, batches())
    report = explain(fast, x)
    assert [layer.precision for layer in report.layers] == ["int8", "float32", "int8"]
    assert report.layers[1].error > 0.3 > 0.05 > report.layers[0].error
    assert "float32, as 8 bits would" in str(report)
    assert relative_error(fast(x), fn(x)) < 0.05 or np.mean(fast(x) == fn(x)) > 0.95


def test_max_error():
    x = noise(8, 32)
    assert precisions(to_int8(dense, [x], max_error=0.001), x) == ["float32"]
    assert precisions(to_int8(dense, [x], max_error=0.1), x) == ["int8"]


def test_bias_correction_removes_the_mean_error_of_rounded_weights():
    matrix = np.full((32, 16), 0.003, np.float32)  # which rounds to 0
    matrix[0] = 1
    x = 1 + noise(256, 32) / 8
    assert abs(np.mean(to_int8(lambda x: x @ matrix, [x], max_error=1)(x) - x @ matrix)) < 0.003


@pytest.mark.parametrize("value", [0, 3, -1e-3, 1e-30])
def test_a_constant_tensor_gets_a_usable_scale(value):
    x = np.full((4, 32), value, np.float32)
    fast = to_int8(dense, [x])
    assert precisions(fast, x) == ["int8"]
    np.testing.assert_allclose(fast(x), dense(x), rtol=0.02, atol=1e-20)


def test_layers_without_a_kernel_stay_in_float_and_say_why():
    def fn(x):
        y = jax.lax.conv_transpose(conv(x, 16), noise(2, 2, 16, 16), (2, 2), "SAME")
        return jax.lax.fori_loop(0, 2, lambda _, y: conv(y, 16), y)

    fast = to_int8(fn, batches())
    report = explain(fast, images())
    assert [layer.reason for layer in report.layers] == ["", "it is a transposed convolution"]
    assert "inside a loop" in str(report)
    assert relative_error(fast(images()), fn(images())) < 0.05


def test_it_calibrates_with_the_rules_that_optimize_was_given():
    def fn(x):
        return conv(x, 16)

    fast = to_int8(optimize(fn, rules=DEFAULT_RULES.without("fold-batch-norm")), batches())
    assert precisions(fast, images()) == ["int8"]
    assert relative_error(fast(images()), fn(images())) < 0.05


def test_without_the_rule_that_makes_int8_layers_it_stays_in_float():
    x = noise(4, 32)
    fast = to_int8(optimize(dense, rules=DEFAULT_RULES.without("move-dequantize")), [x])
    assert "needs the rule move-dequantize" in explain(fast, x).layers[0].reason
    assert relative_error(fast(x), dense(x)) < 1e-5


def test_without_cpu_kernels_it_stays_in_float():
    fast, x = quantized("u_net"), images()
    with jaxops.backend("xla"):
        assert relative_error(fast(x), networks.u_net(x)) < 1e-5
        assert "int8 needs the CPU kernels" in explain(fast, x).layers[0].reason


def test_weights_that_are_arguments_get_a_warning():
    with pytest.warns(UserWarning, match="bind the weights"):
        fast = to_int8(jnp.matmul, [(noise(4, 32), MATRIX)])
    chex.assert_trees_all_close(fast(noise(4, 32), MATRIX), dense(noise(4, 32)), atol=1e-5)


def test_memory_does_not_grow_with_the_batches():
    def peak(count):
        tracemalloc.start()
        to_int8(dense, (noise(2048, 32, seed=seed) for seed in range(count)))
        result = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return result

    assert peak(3) + 2e6 > peak(60)


def test_a_long_run_shows_progress(capsys, monkeypatch):
    to_int8(dense, [noise(4, 32)])
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    to_int8(dense, [noise(4, 32)])
    assert "to_int8: ranges, batch 1" in capsys.readouterr().err


GOOD = noise(4, 32)


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ([], ValueError, "no batch 0"),
        ([GOOD, GOOD[:3], GOOD * np.nan], ValueError, "batch 2 holds a NaN or an infinity"),
        ([GOOD * np.inf], ValueError, "batch 0 holds a NaN or an infinity"),
        ([GOOD, GOOD[:, :8]], ValueError, r"batch 1 is float32 of shape \(4, 8\)"),
        ([GOOD, GOOD[:0]], ValueError, "batch 1 is empty"),
        ([GOOD, (GOOD, GOOD)], ValueError, "batch 1 has the structure"),
        ([GOOD, GOOD * 1e30], ValueError, "on batch 1, the input of the matmul"),
        (GOOD, TypeError, r"pass \[x\] for one batch"),
        (None, TypeError, "either batches"),
        (lambda: [GOOD], TypeError, "call it"),
        ({"version": 1}, TypeError, "by keyword, as calibration="),
        ([(GOOD, np.arange(4))], TypeError, r"(?s)fn\(float32\[4,32\], int32\[4\]\).*leave labels out"),
    ],
)
def test_bad_batches(data, error, message):
    with pytest.raises(error, match=message):
        to_int8(lambda x: dense(x * x), data)


@pytest.mark.parametrize("max_error", [-1, np.nan, "low"])
def test_bad_max_error(max_error):
    with pytest.raises(ValueError, match="max_error="):
        to_int8(dense, [GOOD], max_error=max_error)
