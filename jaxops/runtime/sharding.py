"""Runs a kernel on each device's shard, where XLA would otherwise gather the data for it.

On an explicit mesh, an array's type says how it is split. On an automatic one, XLA decides only after kernels
are generated, so they serve the case that the program's arguments show: a batch split over the whole mesh.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from layouts import jax_compat

Spec = tuple[Any, ...]  # for each axis of an array: None, or the names of the mesh axes that split it
Argument = tuple[Sequence[int], NamedSharding]  # the shape and sharding of one of the program's arguments

UNKNOWN_SPLIT = (
    "the program runs on several devices, and its arguments do not show how XLA will split this op "
    "(an explicit mesh or shard_map would)"
)


class Spread(NamedTuple):
    """The devices that XLA may split an op over."""

    mesh: AbstractMesh
    arguments: list[Argument]

    @classmethod
    def of(cls, context: AbstractMesh, result: Any, arguments: Iterable[Argument]) -> "Spread":
        """From the mesh that is set around the op, the type of its result, and the program's arguments."""
        mesh = result.sharding.mesh if context.empty else context  # shard_map takes only the mesh that is set
        if not mesh.empty and not automatic_axes(mesh):
            return cls(mesh, [])  # The types tell all, and a model may have thousands of arguments to read.
        arguments = list(arguments)
        if mesh.empty:  # With `in_shardings`, no type has a mesh.
            mesh = next((each.mesh.abstract_mesh for _, each in arguments if not each.mesh.empty), mesh)
        return cls(mesh, [each for each in arguments if each[1].mesh.shape_tuple == mesh.shape_tuple])

    @classmethod
    def at_lowering(cls, ctx: jax_compat.LoweringContext) -> "Spread | None":
        if not jax_compat.is_partitioned(ctx):
            return None
        return cls.of(jax.sharding.get_abstract_mesh(), ctx.avals_out[0], jax_compat.argument_shardings(ctx))

    def spec_for(self, shape: Sequence[int], typed: PartitionSpec, free: Collection[int]) -> Spec | str:
        """How to split an op's result, or why kernels cannot. `typed` is the spec in the result's type.

        Along the `free` axes, a part of the result needs only the same part of the data.
        """
        if typed.unreduced or typed.reduced:
            return "the program runs on several devices, and this op's data is marked unreduced or reduced"
        if any(names and axis not in free for axis, names in enumerate(typed)):
            return "the program runs on several devices, and this op is sharded along an axis that it mixes"
        automatic = automatic_axes(self.mesh)
        if not automatic:
            return UNKNOWN_SPLIT if self.mesh.empty else tuple(typed)
        batch = next((axis for axis, length in enumerate(shape) if length != 1), 0)
        if batch in free and not any(typed):
            names = self._batch_split(shape[batch], [shape[axis] for axis in free if axis != batch])
            if automatic <= set(names) <= set(self.mesh.auto_axes):
                return tuple(names if axis == batch else None for axis in range(len(shape)))
        return UNKNOWN_SPLIT

    def _batch_split(self, length: int, other_lengths: list[int]) -> tuple[str, ...]:
        """The mesh axes over which the arguments split an axis of this length, if they agree."""
        splits = set()
        for shape, sharding in self.arguments:
            for each, names in zip(shape, sharding.spec.partitions, strict=False):
                if each == length and names:
                    splits.add(_names(names))
                    if length in other_lengths and list(shape).count(length) > 1:
                        return ()  # The program may have swapped the two axes.
        return splits.pop() if len(splits) == 1 else ()

    def shard_shape(self, shape: Sequence[int], spec: Spec) -> tuple[int, ...]:
        counts = (math.prod(self.mesh.shape[name] for name in _names(each)) for each in spec)
        return tuple(length // count for length, count in zip(shape, counts, strict=True))

    def on_each_shard(
        self, function: Callable[..., jax.Array], specs: Sequence[Spec], result_spec: Spec
    ) -> Callable[..., jax.Array]:
        mesh, in_specs = self.mesh, tuple(PartitionSpec(*spec) for spec in specs)
        mapped = jax.shard_map(
            function,
            mesh=mesh,
            in_specs=in_specs,
            out_specs=PartitionSpec(*result_spec),
            axis_names={*mesh.auto_axes, *mesh.explicit_axes},
            check_vma=False,
        )

        def placed(x: jax.Array, spec: PartitionSpec) -> jax.Array:
            is_typed = {name for each in spec for name in _names(each)} <= set(mesh.explicit_axes)
            if mesh.explicit_axes and is_typed:  # at most a slice of an operand that every device has whole
                return jax.sharding.reshard(x, NamedSharding(mesh, spec))
            return x

        return lambda *arrays: mapped(*map(placed, arrays, in_specs))


def automatic_axes(mesh: AbstractMesh) -> set[str]:
    """Those over which XLA may split any array."""
    return {name for name in mesh.auto_axes if mesh.shape[name] > 1}


def broadcast_spec(shape: Sequence[int], spec: Spec) -> Spec:
    """For an operand that is broadcast against an array with `spec`."""
    trailing = spec[len(spec) - len(shape) :]
    return tuple(None if length == 1 else each for length, each in zip(shape, trailing, strict=True))


def _names(entry: Any) -> tuple[str, ...]:
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)
