"""Finds what looks like attention: a softmax with a matrix product above it and one below.

It over-matches, so that sites which can't be fused are reported too. The matcher does the proving.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch.fx import Node

from attnfuse_inductor.calls import TorchCall, example, is_tensor, shape_of, value_of
from attnfuse_inductor.products import is_product

_LONGEST_PATH = 24
_BARRIERS = {"linear", "embedding", "softmax", "scaled_dot_product_attention"}
# Ops that add or remove a sink's column, or unpack native_dropout's tuple.
RESIZING = {"cat", "getitem", "slice", "native_dropout"}
_READS_SHAPE_OF_FIRST = {
    "size",
    "sym_size",
    "shape",
    "numel",
    "sym_numel",
    "dim",
    "dtype",
    "device",
}
_READS_SHAPE_OF_SECOND = {"expand_as", "view_as", "reshape_as", "type_as", "to"}


@dataclass(frozen=True)
class Softmax:
    logits: Node
    dim: object
    nodes: tuple[Node, ...]  # The last gives the probabilities.

    @classmethod
    def at(cls, node: Node) -> "Softmax | None":
        """The softmax that ends at the node: a call of one, or `e / e.sum(dim, keepdim=True)`."""
        call = TorchCall.of(node)
        if call.name == "softmax" and is_tensor(node):
            implicit = 0 if len(shape_of(node)) in (0, 1, 3) else 1
            dim = call.arg(1, "dim", "axis")
            return cls(call.input, implicit if dim is None else dim, (node,))
        if call.name != "div" or not is_tensor(call.input) or not is_tensor(call.other):
            return None
        exp, total = TorchCall.of(call.input), TorchCall.of(call.other)
        if (exp.name, total.name, total.input) != ("exp", "sum", exp.node):
            return None
        if total.arg(2, "keepdim", "keepdims") is not True or node.kwargs.get("rounding_mode"):
            return None
        dim = total.arg(1, "dim", "axis")
        dim = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
        return cls(exp.input, dim, (exp.node, total.node, node))

    def paths_from_products(self) -> list[list[Node]]:
        """Each way from a product down to the logits, shortest first."""
        return [path[::-1] for path in _paths(self.logits, _sources)]

    def paths_to_products(self) -> list[list[Node]]:
        """Each way from the probabilities down to a product, shortest first."""
        return _paths(self.nodes[-1], _consumers)

    def starts_at_input(self) -> bool:
        return bool(_paths(self.logits, _sources, lambda x: x.op == "placeholder"))

    def reaches_output(self) -> bool:
        return bool(_paths(self.nodes[-1], _consumers, _is_output))


def reads_only_metadata(user: Node, node: Node) -> bool:
    """Whether the user would give the same result for any tensor of the node's shape and dtype."""
    call = TorchCall.of(user)
    if call.input is not node:
        return call.spelling in _READS_SHAPE_OF_SECOND
    like = call.name.endswith("_like") or (
        call.name.startswith("new_") and call.name != "new_tensor"
    )
    return (like or call.name in _READS_SHAPE_OF_FIRST) and node not in user.args[1:]


def _is_output(node: Node) -> bool:
    return any(user.op == "output" for user in node.users)


def _paths(
    start: Node,
    neighbours: Callable[[Node], Iterable[Node]],
    is_end: Callable[[Node], bool] = is_product,
) -> list[list[Node]]:
    found, seen, queue = [], {start}, deque([[start]])
    while queue:
        path = queue.popleft()
        if is_end(path[-1]):
            found.append(path)
        elif len(path) < _LONGEST_PATH:
            for node in neighbours(path[-1]):
                if node not in seen and value_of(node) is not None:
                    seen.add(node)
                    queue.append([*path, node])
    return found


def _sources(node: Node) -> Iterable[Node]:
    return [source for source in node.all_input_nodes if _carries_scores(source, node)]


def _consumers(node: Node) -> Iterable[Node]:
    return [user for user in node.users if is_product(user) or _carries_scores(node, user)]


def _carries_scores(source: Node, user: Node) -> bool:
    name = TorchCall.of(user).name
    if name in _BARRIERS or reads_only_metadata(user, source):
        return False
    sizes = [example(value_of(x).numel()) for x in (source, user) if is_tensor(x)]
    return name in RESIZING or (len(sizes) == 2 and sizes[0] == sizes[1])
