"""Where a program will run, as far as its arguments and equations tell before JAX lowers it."""

from collections.abc import Sequence
from typing import Any

import jax

from fusion_rules.graph.equations import mesh_of
from fusion_rules.graph.graph import Graph
from jaxops.runtime.op import Call, op_of, why_definition
from jaxops.runtime.platforms import backend_of
from jaxops.runtime.sharding import Spread
from layouts.jax_compat import JaxprEqn, Tracer

_PLACING_PARAMS = ("sharding", "in_shardings", "out_shardings", "devices", "mesh")


class Placing:
    def __init__(self, graph: Graph, arrays: Sequence[Any]) -> None:
        placed = [x for x in arrays if not isinstance(x, Tracer) and hasattr(x, "sharding")]
        self._arguments = [(x.shape, x.sharding) for x in placed if isinstance(x.sharding, jax.NamedSharding)]
        places: list[Any] = [x.sharding for x in placed]
        for node in graph.all_nodes():
            places += jax.tree.leaves([node.params[key] for key in _PLACING_PARAMS if key in node.params])
        self._is_spread = any(getattr(each, "num_devices", getattr(each, "size", 1)) > 1 for each in places)
        single = [x for x in places if getattr(x, "num_devices", 0) == 1 and not hasattr(x, "mesh")]
        devices: list[Any] = [device for each in single for device in each.device_set]
        self.platform = devices[0].platform if devices else jax.default_backend()

    def spread_of(self, eqn: JaxprEqn) -> Spread | None:
        """The devices that XLA may split this equation over, if there are several."""
        result: Any = eqn.outvars[0].aval
        meshes = [each for each in (mesh_of(eqn), result.sharding.mesh) if not each.empty]
        is_split = any(
            n > 1 and axis not in mesh.manual_axes for mesh in meshes for axis, n in mesh.shape.items()
        )
        if is_split or (self._is_spread and not any(mesh.manual_axes for mesh in meshes)):
            return Spread.of(mesh_of(eqn), result, self._arguments)
        return None

    def why_definition(self, eqn: JaxprEqn) -> str | None:
        """For an equation of ours, the answer that lowering will get from the same op."""
        op = op_of(eqn)
        assert op is not None
        types: Any = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
        return why_definition(op, Call(types[:-1], types[-1], backend_of(self.platform), self.spread_of(eqn)))
