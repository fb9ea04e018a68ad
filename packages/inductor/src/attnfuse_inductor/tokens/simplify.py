"""Shortens a functional graph. In a step on one token, a view costs as much as most other ops."""

from typing import Any

from torch.fx import Graph, Node

from attnfuse_inductor import axes as ax
from attnfuse_inductor.builder import Builder, aten
from attnfuse_inductor.calls import shape_of, value_of
from attnfuse_inductor.sites import Refusal
from attnfuse_inductor.tokens import rules
from attnfuse_inductor.tokens.flow import sizes_of
from attnfuse_inductor.torch_private import to_copy

_VIEWS = rules.RESHAPES | rules.PERMUTES | rules.COPIES


def simplify(graph: Graph) -> None:
    """Removes assertions, steps that change nothing, repeated work and dead code."""
    known: dict[tuple[Any, str, str], Node] = {}
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        key = node.target, repr(node.args), repr(node.kwargs)  # A node's repr is its unique name.
        twin = _unchanged_input(node) or known.setdefault(key, node)
        if twin is not node and not rules.is_random(node):
            node.replace_all_uses_with(twin)
    for node in reversed(graph.nodes):
        if not node.users and node.op not in ("placeholder", "output"):
            graph.erase_node(node)


def _unchanged_input(node: Node) -> Node | None:
    if node.target not in (
        aten.slice.Tensor,
        aten.slice_scatter.default,
        aten.expand.default,
        to_copy,
    ):
        return None
    source: Any = node.args[node.target == aten.slice_scatter.default]
    before, after = ((sizes_of(x), value_of(x).dtype, value_of(x).device) for x in (source, node))
    return source if before == after else None


def fold_views(graph: Graph) -> None:
    """Each chain of views and copies becomes at most a reshape, a permute and a reshape."""
    origins: dict[Node, tuple[ax.Operand, ax.Axes]] = {}
    for node in [node for node in graph.nodes if node.target in _VIEWS]:
        source = node.all_input_nodes[0]
        own_axes = [*map(ax.new_axis, shape_of(source))]
        origin, axes = origins.get(source, (ax.Operand(source, own_axes), own_axes))
        try:
            if node.target in rules.PERMUTES:
                axes = [axes[dim] for dim in rules.permutation(node)]
            else:
                axes = ax.regroup(axes, shape_of(node))
            origins[node] = origin, axes
        except Refusal:  # The chain ends here, and another starts.
            continue
    ends = [node for node in origins if any(user not in origins for user in node.users)]
    for node in reversed(ends):
        origin, axes = origins[node]
        if origin.node is not node.all_input_nodes[0] or node.target in rules.COPIES:
            node.replace_all_uses_with(Builder(node, [], {}).arrange(origin, axes))
