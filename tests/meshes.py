"""Two devices, and the three ways to share a batch between them."""

import re

import jax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

KINDS = ["auto", "explicit", "manual"]


def mesh_of(kind):
    axis_type = AxisType.Auto if kind == "auto" else AxisType.Explicit
    return jax.make_mesh((2,), ("batch",), (axis_type,), devices=jax.devices("cpu")[:2])


def split(kind, arrays, axis=0):
    """An `axis` of None puts a copy on each device."""
    spec = P() if axis is None else P(*[None] * axis, "batch")
    return jax.device_put(arrays, NamedSharding(mesh_of(kind), spec))


def shared(kind, fn):
    if kind != "manual":
        return fn
    return jax.shard_map(
        lambda *arrays: fn(*arrays), mesh=mesh_of(kind), in_specs=P("batch"), out_specs=P("batch")
    )


def collectives(compiled):
    return set(
        re.findall(r"all-(?:gather|reduce|to-all)|collective-permute|reduce-scatter", compiled.as_text())
    )


def kernel_count(compiled):
    return compiled.as_text().count('custom_call_target="jaxops_')
