"""Makes one `fused_resize` equation of a resize and the ops that were fused into it."""

from collections.abc import Callable, Sequence

import jax

from fusion_rules.graph import views
from fusion_rules.graph.graph import Group, Node, Value, run_nodes
from jaxops.resizing.fused_resize import fused_resize
from jaxops.resizing.lowering import why_not_post_op
from jaxops.resizing.primitive import resized_type
from jaxops.resizing.resampling import Resampling
from layouts.jax_compat import jaxpr_as_fun


def resize_then(
    post_ops: Callable[..., jax.Array],
    x: jax.Array,
    *operands: jax.Array,
    resampling: Resampling,
    backend: str,
) -> jax.Array:
    """`post_ops(resize(x), *operands)` as one equation."""
    original = jax.make_jaxpr(post_ops)(resized_type(jax.typeof(x), resampling=resampling), *operands)
    return fused_resize(x, *operands, resampling=resampling, backend=backend, original=original)


def as_one_equation(group: Group) -> tuple[Callable[..., jax.Array], list[Value]]:
    """A function that computes the group, and the values to call it on."""
    anchor, program = group.anchor, _PostOpProgram(group)
    params, count = anchor.params, len(anchor.inputs) - 1  # the operands of post-ops that it came with

    def post_ops(resized: jax.Array, *operands: jax.Array) -> jax.Array:
        if "original" in params:
            (resized,) = jaxpr_as_fun(params["original"])(resized, *operands[:count])
        return program(resized, *operands[count:])

    def fused(x: jax.Array, *arrays: jax.Array) -> jax.Array:
        operands = [*arrays[:count], *program.operands(arrays[count:])]
        return resize_then(post_ops, x, *operands, resampling=params["resampling"], backend=params["backend"])

    return fused, [*anchor.inputs, *program.inputs]


class _PostOpProgram:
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
            if source and views.is_broadcast(value):
                self._broadcasts[source] = None
            elif source and _follows_broadcast(value):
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


def _follows_broadcast(value: Value) -> bool:
    """Whether `value` is a few ops on a broadcast, which the kernel can redo on the smaller array."""
    for node in views.elementwise_sources(value):
        if not node.output.only_user:
            return False  # Another reader would get XLA's rounding, and this one the kernel's.
        if node.post_ops is None or why_not_post_op(node.post_ops):
            return False
        if any(map(views.is_broadcast, node.inputs)):
            return True
    return False
