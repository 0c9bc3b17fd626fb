"""The anchors that have a generated kernel. Every other group stays plain JAX, for XLA to fuse."""

from typing import Protocol

from fusion_rules.graph import views
from fusion_rules.graph.graph import Group, Node
from fusion_rules.graph.primitives import RESIZES
from fusion_rules.graph.sources import label_of
from jaxops.resizing.lowering import why_no_kernel, why_not_post_op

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

    def is_cheaper_in(user: Node) -> bool:
        if user.name in _MOVERS:
            return growth >= 0 or 2 * sum(each.size for each in user.outputs) < value.size
        is_in_a_kernel = user.group and kernel_for(user.group.anchor)
        return growth > 0 and bool(user.post_ops) and not is_in_a_kernel

    return next(iter(value.users)) if all(map(is_cheaper_in, value.users)) else None


class ResizeKernel:
    def why_not_post_op(self, node: Node) -> str | None:
        if node.post_ops is None:
            return f"{label_of(node)} lies between the resize and this op"
        return why_not_post_op(node.post_ops)

    def why_not_run(self, anchor: Node, platform: str) -> str | None:
        params = {key: value for key, value in anchor.params.items() if key != "original"}
        return why_no_kernel(anchor.inputs[0].aval, platform=platform, **params)


class LayerKernel:
    """Its groups are emitted region by region, since their layouts depend on each other."""

    def why_not_post_op(self, node: Node) -> str | None:
        if node.post_ops is not None:
            return why_not_post_op(node.post_ops)
        if views.moved_axes(node) is None:
            return f"{label_of(node)} lies between the layer and this op"
        return None

    def why_not_run(self, anchor: Node, platform: str) -> str | None:
        return None


def kernel_for(anchor: Node) -> Kernel | None:
    if anchor.layer:
        return LayerKernel()
    return ResizeKernel() if anchor.name in RESIZES else None
