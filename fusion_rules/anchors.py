"""The anchors that have a generated kernel. Every other group stays plain JAX, for XLA to fuse."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax.extend.core import jaxpr_as_fun

from fusion_rules import views
from fusion_rules.graph import Group, Node, Value, run_nodes
from fusion_rules.sources import label_of
from jaxops.fusion.fused_resize import fused_resize
from jaxops.resizing.lowering import why_no_kernel, why_not_post_op
from jaxops.resizing.primitive import resized_type

# How many ops may lie between a broadcast and a post-op, and still be redone in the kernel.
_BROADCAST_DEPTH = 4
# XLA fuses an elementwise producer into these.
_MOVERS = frozenset({"concatenate", "dynamic_slice", "gather", "rev", "slice", "split", "stack", "transpose"})


class Kernel(Protocol):
    def why_not_post_op(self, node: Node) -> str | None:
        """Why the kernel cannot apply this elementwise node, if so."""

    def why_not_run(self, anchor: Node, platform: str) -> str | None:
        """Why the anchor's plain JAX definition will run instead, if so."""


def later_pass(group: Group) -> Node | None:
    """An op that must pass over the group's result anyway, if the post-ops cost less there than in a kernel.

    A kernel would apply them to elements that a crop drops, or store floats where it could store bytes.
    """
    value, anchor = group.last.output, group.anchor.output
    while (node := value.only_user) and views.is_reshape(node):
        value = node.output
    if group.anchor.layer or value.is_output or not value.users or not isinstance(value.size, int):
        return None
    growth = value.dtype.itemsize - anchor.dtype.itemsize
    for user in value.users:
        if user.name in _MOVERS:
            is_cheaper = growth >= 0 or 2 * sum(each.size for each in user.outputs) < value.size
        else:
            is_cheaper = (
                growth > 0 and bool(user.post_ops) and not (user.group and kernel_for(user.group.anchor))
            )
        if not is_cheaper:
            return None
    return next(iter(value.users))


class PostOpProgram:
    """A group's post-ops as a function of the anchor's result and of operands that are not yet broadcast."""

    def __init__(self, group: Group) -> None:
        self._result, self._anchor = group.last.output, group.anchor.output
        self._nodes: dict[Node, None] = {}
        self._broadcasts: dict[Node, None] = {}
        self._operands: dict[Value, None] = {}
        for node in group.post_ops:
            self._add(node)

    def _add(self, node: Node) -> None:
        for value in node.inputs:
            source = value.producer
            if value is self._anchor or source in self._nodes or value.is_literal:
                continue
            if source and _is_broadcast(value, 0):
                self._broadcasts[source] = None
            elif source and _is_broadcast(value, _BROADCAST_DEPTH):
                self._add(source)
            else:
                self._operands[value] = None
        self._nodes[node] = None

    @property
    def inputs(self) -> list[Value]:
        return [*self._operands, *(each.source for each in self._unbroadcast())]

    def _unbroadcast(self) -> list[views.Operand]:
        return [views.unbroadcast(node.output, node.output.ndim) for node in self._broadcasts]

    def operands(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """From the arrays of `inputs`."""
        plain, sources = arrays[: len(self._operands)], arrays[len(self._operands) :]
        return [
            *plain,
            *(x.reshape(each.shape) for x, each in zip(sources, self._unbroadcast(), strict=True)),
        ]

    def __call__(self, result: jax.Array, *operands: jax.Array) -> jax.Array:
        arrays = {self._anchor: result, **dict(zip(self._operands, operands, strict=False))}
        for node, operand in zip(self._broadcasts, operands[len(self._operands) :], strict=True):
            arrays[node.output] = node.rebind(operand, broadcast_dimensions=tuple(range(operand.ndim)))
        return run_nodes(list(self._nodes), arrays, [self._result])[0]


def _is_broadcast(value: Value, depth: int) -> bool:
    """Whether `value` is a broadcast, or at most `depth` elementwise ops on one."""
    node = value.producer
    if node and node.name == "broadcast_in_dim":
        return node.inputs[0].size != value.size
    if not (node and depth and node.post_ops and value.ndim) or why_not_post_op(node.post_ops):
        return False
    arrays = [each for each in node.inputs if not each.is_literal]
    return len(arrays) == 1 and _is_broadcast(arrays[0], depth - 1)


class ResizeKernel:
    def why_not_post_op(self, node: Node) -> str | None:
        if node.post_ops is None:
            return f"{label_of(node)} lies between the resize and this op"
        return why_not_post_op(node.post_ops)

    def why_not_run(self, anchor: Node, platform: str) -> str | None:
        params = {key: value for key, value in anchor.params.items() if key != "original"}
        return why_no_kernel(anchor.inputs[0].aval, platform=platform, **params)

    def emit(self, group: Group) -> tuple[Callable[..., Any], list[Value]]:
        """A function that computes the group as one equation, and the values to call it on."""
        anchor, program = group.anchor, PostOpProgram(group)
        resampling, earlier = anchor.params["resampling"], anchor.params.get("original")
        count = len(anchor.inputs) - 1  # the operands of post-ops that the anchor came with

        def post_ops(resized: jax.Array, *operands: jax.Array) -> jax.Array:
            if earlier:
                (resized,) = jaxpr_as_fun(earlier)(resized, *operands[:count])
            return program(resized, *operands[count:])

        def fused(x: jax.Array, *arrays: jax.Array) -> jax.Array:
            operands = [*arrays[:count], *program.operands(arrays[count:])]
            original = jax.make_jaxpr(post_ops)(resized_type(jax.typeof(x), resampling=resampling), *operands)
            backend = anchor.params["backend"]
            return fused_resize(x, *operands, resampling=resampling, backend=backend, original=original)

        return fused, [*anchor.inputs, *program.inputs]


class LayerKernel:
    """Its groups are emitted region by region, since their layouts depend on each other."""

    def why_not_post_op(self, node: Node) -> str | None:
        if node.post_ops is not None:
            return why_not_post_op(node.post_ops)
        return (
            f"{label_of(node)} lies between the layer and this op" if views.moved_axes(node) is None else None
        )

    def why_not_run(self, anchor: Node, platform: str) -> str | None:
        return None


_KERNELS: dict[str, Kernel] = {"resize": ResizeKernel(), "fused_resize": ResizeKernel()}


def kernel_for(anchor: Node) -> Kernel | None:
    return LayerKernel() if anchor.layer else _KERNELS.get(anchor.name)
