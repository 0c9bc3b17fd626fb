"""`optimize` over several devices."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxops
from fusion_rules import explain, optimize, to_int8
from tests.fusion_rules.checks import (
    applied,
    assert_close,
    check,
    conv,
    floats,
    gradient,
    integers,
    max_pool,
    resized,
)
from tests.fusion_rules.int8 import networks
from tests.fusion_rules.programs import SCALE, W, X, block
from tests.meshes import KINDS, collectives, kernel_count, mesh_of, shared, split

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the meshes are of CPU devices")


def pipeline(photos, x, w=W):
    y = jax.image.resize(max_pool(photos * 0.5) / 127, x.shape, "linear")
    return block(x, w) + jnp.where(y > 1, y, jnp.zeros_like(y) + SCALE)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("sets_mesh", [False, True])
def test_a_sharded_batch_stays_sharded(kind, sets_mesh):
    mesh = mesh_of(kind)
    args = split(kind, (integers(2, 8, 8, 3, dtype="uint8"), X))
    with jax.set_mesh(mesh) if sets_mesh else contextlib.nullcontext():
        report = check(pipeline, *args)
        compiled = jax.jit(optimize(pipeline)).lower(*args).compile()
        assert_close(optimize(pipeline)(*args), compiled(*args))
    assert {"replace-image-resize", "fold-batch-norm", "move-dequantize"} <= set(applied(report))
    assert compiled(*args).sharding.is_equivalent_to(args[1].sharding, 4)
    assert not collectives(compiled) and kernel_count(compiled)
    assert "generated kernel" in str(report) and "several devices" not in str(report)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(kind, check_vma):
    mesh = mesh_of(kind)
    args = split(kind, (integers(2, 8, 8, 3, dtype="uint8"), X))

    def mapped(body):
        return jax.shard_map(
            body, mesh=mesh, in_specs=(P("batch"), P("batch"), P()), out_specs=P("batch"), check_vma=check_vma
        )

    def body(photos, x, w):
        return pipeline(photos, x, w) * jax.lax.pmean(x.mean(), "batch") + block(x)

    with jax.set_mesh(mesh):
        report = check(mapped(body), *args, W)
        assert_close(gradient(mapped(optimize(body)), *args, W), gradient(mapped(body), *args, W))
    assert {"replace-image-resize", "fold-batch-norm", "move-dequantize"} <= set(applied(report))
    assert "several devices" not in str(report)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("axis", [0, 3, None])
def test_explain_says_what_runs(kind, axis):
    def normalise(photos, gain):
        return jaxops.resize(photos, (9, 7), axes=(1, 2), dtype="float32") * gain - np.float32([1, 2, 3, 4])

    args = split(kind, integers(2, 8, 8, 4, dtype="uint8"), axis), split(kind, X[:, :1, :1, :1], None)
    compiled, report = jax.jit(optimize(normalise)).lower(*args).compile(), str(explain(normalise, *args))
    assert kernel_count(compiled) == ("generated kernel" in report) == (kind == "explicit" or axis == 0)
    assert ("do not show how XLA will split" in report) != ("generated kernel" in report)
    assert not collectives(compiled)
    assert_close(compiled(*args), normalise(*args))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("network", [networks.excited, networks.u_net])
def test_int8_layers_run_on_each_device(kind, network):
    quantized, x = to_int8(network, networks.batches()), networks.images()
    compiled = jax.jit(shared(kind, quantized)).lower(split(kind, x)).compile()
    alone = jax.jit(quantized).lower(x).compile()
    assert not collectives(compiled) and kernel_count(compiled) >= len(networks.kernels(quantized, x)) > 0
    assert_close(compiled(split(kind, x)), alone(x))


@pytest.mark.parametrize(
    "function, shape, axis",
    [
        (lambda x, scale: conv(x * scale, networks.noise(3, 3, 16, 16)), (2, 1, 1, 16), 0),
        (lambda x, shift: resized(x, (10, 10)) + shift, (2, 10, 10, 16), 0),
        (lambda x, shift: resized(x, (10, 10)) + shift, (2, 10, 10, 16), 1),
    ],
)
def test_only_an_operand_is_sharded(backend, function, shape, axis):
    args = split("explicit", floats(2, 8, 8, 16), None), split("explicit", floats(*shape), axis)
    compiled, expected = jax.jit(optimize(function)).lower(*args).compile(), jax.jit(function)(*args)
    assert not collectives(compiled) and compiled(*args).sharding == expected.sharding
    assert bool(kernel_count(compiled)) == ("generated kernel" in str(explain(function, *args)))
    assert_close(compiled(*args), expected)


def test_in_shardings_under_a_mesh_that_is_set():
    """The type of a NumPy argument has no mesh."""
    x, mesh = np.asarray(X), mesh_of("auto")
    with jax.set_mesh(mesh):
        compiled = jax.jit(lambda x: resized(x), in_shardings=P("batch")).lower(x).compile()
    assert kernel_count(compiled) and not collectives(compiled)
    assert_close(compiled(x), resized(x))


def test_an_argument_on_another_mesh_says_nothing_of_the_batch():
    devices = np.array(jax.devices("cpu")[:2])
    tall, wide = (jax.sharding.Mesh(devices.reshape(shape), ("a", "b")) for shape in ((2, 1), (1, 2)))
    x = jax.device_put(floats(3, 8, 8, 3), jax.NamedSharding(tall, P()))
    other = jax.device_put(floats(3), jax.NamedSharding(wide, P("a")))
    assert_close(jax.jit(lambda x, other: (resized(x), other + 1))(x, other)[0], resized(np.asarray(x)))


def test_vmap_does_not_gather_a_batch_inside_its_axis():
    x = split("auto", floats(3, 2, 32, 32, 16), 1)
    compiled = jax.jit(jax.vmap(optimize(max_pool, layout="byxf"))).lower(x).compile()
    assert not collectives(compiled)
    assert_close(compiled(x), jax.vmap(max_pool)(x))


def test_int8_stays_int8_where_the_split_is_unknown():
    quantized, x = to_int8(networks.excited, networks.batches()), networks.images()
    copies = split("auto", x, None)
    report = explain(quantized, copies)
    assert report.layers == explain(quantized, x).layers and "generated kernel" not in str(report)
    assert_close(quantized(copies), quantized(x))


def test_a_program_with_partial_sums():
    def function(x, w):
        partial = jnp.dot(jax.nn.relu(x * 2), w, out_sharding=P(None, None, unreduced={"batch"}))
        return jnp.tanh(
            jnp.dot(jax.sharding.reshard(partial + partial, P()), np.ones((48, 64), "float32")) * 0.01
        )

    with jax.set_mesh(mesh_of("explicit")):
        args = split("explicit", floats(16, 64), 1), split("explicit", floats(64, 48))
        assert_close(jax.jit(optimize(function))(*args), jax.jit(function)(*args))
