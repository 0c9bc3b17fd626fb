"""`choose-kernel` looks at the neighbours of a reorder or an elementwise op that would get its own kernel.

XLA is slow at those, but it runs a whole chain in one pass, and cannot fuse across a kernel.
"""

from collections.abc import Iterator

from fusion_rules.fusing.kernels import has_kernel
from fusion_rules.fusing.planning import regions_of
from fusion_rules.fusing.units import Fusion
from fusion_rules.graph import views
from fusion_rules.graph.graph import Group, Node, Value
from fusion_rules.graph.primitives import READS_MEMORY
from fusion_rules.graph.sources import mention
from fusion_rules.rewriting.patterns import Match, pattern
from fusion_rules.rewriting.rules import Stage, annotation
from jaxops.elementwise.anchor import MAX_FAST_LANES
from jaxops.elementwise.kernel import inner_length
from jaxops.runtime.fused import why_not_post_op
from jaxops.runtime.op import op_of


def _gets_own_kernel(node: Node) -> bool:
    if node.left_to_xla or not op_of(node.eqn) or has_kernel(node.group.anchor if node.group else node):
        return False
    is_taken = node in regions_of(node.graph).nodes or (node.group and node.group.is_kernel)
    return not is_taken and not node.graph.root.placing.why_definition(node.eqn)


def _is_in_memory(value: Value) -> bool:
    """Whether XLA would read `value` from memory too, as opposed to computing it on the way."""
    while (node := value.producer) and views.is_reshape(node):
        value = node.inputs[0]
    if (
        node is None
        or value.is_constant
        or node.bodies
        or node.name in READS_MEMORY
        or _gets_own_kernel(node)
    ):
        return True
    return node.layer or bool(node.group and (node.group.is_kernel or has_kernel(node.group.anchor)))


def _computed_operand(nodes: list[Node]) -> Node | None:
    """The op that XLA would fuse into these, if one computes a full-size operand of theirs."""
    operands = (
        x for node in nodes for x in node.inputs if x.size >= node.output.size or node.name == "reorder"
    )
    return next((x.producer for x in operands if x.producer not in nodes and not _is_in_memory(x)), None)


def _reorder_after(node: Node) -> Node | None:
    """A reorder that only elementwise ops separate from this one. XLA can then often do without both."""
    following = node.output.only_user if node.name == "reorder" else None
    while following and following.post_ops:
        users = list(following.output.users)
        following = users[0] if len(users) == 1 else None
    return following if following and following.name == "reorder" else None


def _reader_to_join(node: Node) -> Node | None:
    """The next op of a chain that no kernel can take whole, or one that reads two reorders in one pass."""
    if node.post_ops:
        return node.group.post_ops[0] if node.group and node is node.group.anchor else None
    reader = node.output.only_user
    if reader and reader.post_ops:
        reorders = {x.producer for x in reader.inputs if x.producer and x.producer.name == "reorder"}
        return reader if len(reorders) > 1 else None
    return None


@pattern()
def _slow_chains(node: Node) -> Iterator[Match]:
    group = node.group
    if not group or node is not group.anchor or not all(each.post_ops for each in group.nodes):
        return
    has_whole_operand = any(x.shape == node.output.shape for x in node.inputs)
    if not has_whole_operand or not any(map(_gets_own_kernel, group.nodes)) or _computed_operand(group.nodes):
        return
    fusion = Fusion(group)
    has_long_rows = inner_length([read.frame.lengths for read in fusion.reads]) > MAX_FAST_LANES
    if has_long_rows and not why_not_post_op(fusion.post_ops.post_ops()):
        yield Match([node], {"group": group})


@annotation(
    "choose-kernel",
    _slow_chains,
    describe=lambda group: f"the {len(group.nodes)} ops from here to {mention(group.last)} share one kernel",
    stage=Stage.PASSES,
    keeps_derivatives=True,
)
def share_kernel(group: Group) -> None:
    """A group of elementwise ops becomes one kernel, if one of them would get a kernel of its own."""
    group.is_kernel = True


@pattern()
def _better_in_xla(node: Node) -> Iterator[Match]:
    if not _gets_own_kernel(node):
        return
    if neighbour := _computed_operand([node]) or _reorder_after(node) or _reader_to_join(node):
        yield Match([node], {"node": node, "reason": f"XLA can fuse it with {mention(neighbour)}"})


@annotation(
    "choose-kernel",
    _better_in_xla,
    describe=lambda node, reason: f"{mention(node)} gets no kernel, since {reason}",
    stage=Stage.PASSES,
    keeps_derivatives=True,
)
def leave_to_xla(node: Node, reason: str) -> None:
    """A reorder or an elementwise op does without its kernel, if that would add a pass over memory."""
    node.left_to_xla = reason


RULES = (share_kernel, leave_to_xla)
