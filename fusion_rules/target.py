"""Works out whether a kernel or its definition will run, which JAX settles only when it lowers."""

from collections.abc import Sequence
from typing import Any

import jax

from fusion_rules.anchors import kernel_for, later_pass
from fusion_rules.equations import mesh_of
from fusion_rules.graph import Graph, Node
from fusion_rules.picture import KERNEL, PLAIN
from fusion_rules.sources import label_of
from layouts import jax_compat

_PLACING_PARAMS = ("sharding", "in_shardings", "out_shardings", "devices", "mesh")


class Target:
    """Where a program will run, as far as its arguments and equations tell."""

    def __init__(self, graph: Graph, arrays: Sequence[Any]) -> None:
        places: list[Any] = [
            getattr(x, "sharding", None) for x in arrays if not isinstance(x, jax_compat.Tracer)
        ]
        for node in graph.all_nodes():
            places += jax.tree.leaves([node.params[key] for key in _PLACING_PARAMS if key in node.params])
        self._is_spread = any(getattr(each, "num_devices", getattr(each, "size", 1)) > 1 for each in places)
        single = [
            each for each in places if getattr(each, "num_devices", 0) == 1 and not hasattr(each, "mesh")
        ]
        devices: list[Any] = [device for each in single for device in each.device_set]
        self.platform = devices[0].platform if devices else jax.default_backend()

    def runs_as(self, anchor: Node) -> str:
        kernel = kernel_for(anchor)
        if kernel is None:
            return PLAIN
        reason = kernel.why_not_run(anchor, self.platform) or self.why_split(anchor)
        if reason:
            return f"{PLAIN}, since {reason}"
        reader = anchor.group and later_pass(anchor.group)
        return f"{KERNEL}; XLA applies its post-ops in the {label_of(reader)} after it" if reader else KERNEL

    def why_split(self, node: Node) -> str | None:
        mesh = mesh_of(node.eqn)
        is_split = any(size > 1 and axis not in mesh.manual_axes for axis, size in mesh.shape.items())
        if is_split or (self._is_spread and not mesh.manual_axes):
            return "the program runs on several devices, and this op is outside shard_map"
        return None
