"""Works out whether a kernel or its definition will run, which JAX settles only when it lowers."""

from collections.abc import Sequence
from typing import Any

import jax

from fusion_rules.fusing.kernels import LayerKernel, kernel_for, later_pass
from fusion_rules.fusing.layers import Anchor, as_anchor
from fusion_rules.fusing.planning import Regions
from fusion_rules.graph.equations import mesh_of
from fusion_rules.graph.graph import Graph, Node
from fusion_rules.graph.sources import label_of
from fusion_rules.report.picture import KERNEL, PLAIN
from jaxops.layers.sharding import logical_spec
from jaxops.resizing.lowering import result_spec
from jaxops.runtime.sharding import Spread
from layouts import jax_compat

_PLACING_PARAMS = ("sharding", "in_shardings", "out_shardings", "devices", "mesh")


class Target:
    """Where a program will run, as far as its arguments and equations tell."""

    def __init__(self, graph: Graph, arrays: Sequence[Any]) -> None:
        placed = [x for x in arrays if not isinstance(x, jax_compat.Tracer) and hasattr(x, "sharding")]
        self._arguments = [(x.shape, x.sharding) for x in placed if isinstance(x.sharding, jax.NamedSharding)]
        places: list[Any] = [x.sharding for x in placed]
        for node in graph.all_nodes():
            places += jax.tree.leaves([node.params[key] for key in _PLACING_PARAMS if key in node.params])
        self._is_spread = any(getattr(each, "num_devices", getattr(each, "size", 1)) > 1 for each in places)
        single = [
            each for each in places if getattr(each, "num_devices", 0) == 1 and not hasattr(each, "mesh")
        ]
        devices: list[Any] = [device for each in single for device in each.device_set]
        self.platform = devices[0].platform if devices else jax.default_backend()

    def runs_as(self, anchor: Node) -> str:
        kernel = LayerKernel() if _pool_of(anchor) else kernel_for(anchor)
        if kernel is None:
            return PLAIN
        reason = kernel.why_not_run(anchor, self.platform) or self.why_split(anchor)
        if reason:
            return f"{PLAIN}, since {reason}"
        reader = anchor.group and later_pass(anchor.group)
        return f"{KERNEL}; XLA applies its post-ops in the {label_of(reader)} after it" if reader else KERNEL

    def why_split(self, node: Node) -> str | None:
        """Why kernels cannot share this resize or layer between the program's devices, if they cannot."""
        result = node.output.aval
        meshes = [each for each in (mesh_of(node.eqn), result.sharding.mesh) if not each.empty]
        is_split = any(
            n > 1 and axis not in mesh.manual_axes for mesh in meshes for axis, n in mesh.shape.items()
        )
        if not (is_split or (self._is_spread and not any(mesh.manual_axes for mesh in meshes))):
            return None
        spread = Spread.of(mesh_of(node.eqn), result, self._arguments)
        if "resampling" in node.params:
            last = node.group.last if node.group else node  # Its operands may split the result further.
            spec = result_spec(last.output.aval, node.params["resampling"], spread)
        elif isinstance(anchor := node.layer or _pool_of(node) or as_anchor(node), Anchor):
            spec = logical_spec(anchor.layer, result.sharding.spec, anchor.result.axes, spread)
        else:
            return None
        return spec if isinstance(spec, str) else None


def _pool_of(node: Node) -> Anchor | None:
    return node.graph.remembered.get(Regions, {}).get(node)
