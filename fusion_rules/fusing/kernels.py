"""Which groups become a kernel. Every other group stays plain JAX, for XLA to fuse."""

from fusion_rules.graph import views
from fusion_rules.graph.graph import Group, Node
from fusion_rules.graph.primitives import MOVERS, RESIZES
from fusion_rules.graph.sources import label_of
from jaxops.runtime.fused import why_not_post_op


def has_kernel(anchor: Node) -> bool:
    return bool(anchor.layer) or anchor.name in RESIZES


def why_not_step(anchor: Node, node: Node) -> str | None:
    """Why the anchor's kernel cannot apply this node to its result, if so."""
    if node.post_ops is not None:
        return why_not_post_op(node.post_ops)
    if anchor.layer and views.moved_axes(node) is not None:
        return None  # In a region, it moves nothing.
    return f"{label_of(node)} lies between the {'layer' if anchor.layer else 'resize'} and this op"


def later_pass(group: Group) -> Node | None:
    """An op that must pass over a resize's result anyway, if the post-ops cost less there than in its kernel.

    A kernel would apply them to elements that a crop drops, or store floats where it could store bytes.
    """
    value, anchor = group.last.output, group.anchor.output
    while (node := value.only_user) and views.is_reshape(node):
        value = node.output
    is_read_inside = value.users and not value.is_output
    if group.anchor.name not in RESIZES or not is_read_inside or not isinstance(value.size, int):
        return None
    growth = value.dtype.itemsize - anchor.dtype.itemsize

    def is_cheaper_in(user: Node) -> bool:
        if user.name in MOVERS:
            return growth >= 0 or 2 * sum(each.size for each in user.outputs) < value.size
        is_in_a_kernel = user.group and has_kernel(user.group.anchor)
        return growth > 0 and bool(user.post_ops) and not is_in_a_kernel

    return next(iter(value.users)) if all(map(is_cheaper_in, value.users)) else None
