"""`optimize` over several devices."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from fusion_rules import optimize
from tests.fusion_rules.checks import (
    applied,
    assert_close,
    check,
    gradient,
    integers,
    max_pool,
)
from tests.fusion_rules.programs import SCALE, W, X, block

several_devices = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")


def mesh_of(axis_type):
    return jax.make_mesh((2,), ("batch",), axis_types=(axis_type,), devices=jax.devices()[:2])


def pipeline(photos, x, w=W):
    y = jax.image.resize(max_pool(photos * 0.5) / 127, x.shape, "linear")
    return block(x, w) + jnp.where(y > 1, y, jnp.zeros_like(y) + SCALE)


@several_devices
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("sets_mesh", [False, True])
def test_a_sharded_batch_stays_sharded(axis_type, sets_mesh):
    mesh = mesh_of(axis_type)
    args = jax.device_put((integers(2, 8, 8, 3, dtype="uint8"), X), NamedSharding(mesh, P("batch")))
    with jax.set_mesh(mesh) if sets_mesh else contextlib.nullcontext():
        report = check(pipeline, *args)
        compiled = jax.jit(optimize(pipeline)).lower(*args).compile()
        assert_close(optimize(pipeline)(*args), compiled(*args))
    assert {"replace-image-resize", "fold-batch-norm", "move-dequantize"} <= set(applied(report))
    assert compiled(*args).sharding.is_equivalent_to(args[1].sharding, 4)
    assert "all-gather" not in compiled.as_text()
    assert "several devices" in str(report) and "generated kernel" not in str(report)


@several_devices
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(axis_type, check_vma):
    mesh = mesh_of(axis_type)
    args = jax.device_put((integers(2, 8, 8, 3, dtype="uint8"), X), NamedSharding(mesh, P("batch")))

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
