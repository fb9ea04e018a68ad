"""Follows one axis, such as the tokens or the batch, through a traced model."""

import operator

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node

from attnfuse_inductor.axes import expression
from attnfuse_inductor.calls import TorchCall, value_of
from attnfuse_inductor.sites import Refusal
from attnfuse_inductor.tokens import rules
from attnfuse_inductor.tokens.rules import ATTENTION, first_tensor, tensor_inputs
from attnfuse_inductor.torch_private import arguments_of

# The dims of a tensor that hold the axis, and the axis's stride within each. After
# `[tokens, 4, 8] -> [tokens * 4, 8]` that is {0: 4}. A mask has two such dims.
Places = dict[int, sympy.Expr]


class UsesLength(Refusal):
    """A step computes with the axis's size, so adding an element changes all the others."""


def sizes_of(node: Node) -> list[sympy.Expr]:
    return [*map(expression, first_tensor(node).shape)]


def symbols_in(node: Node) -> set[sympy.Symbol]:
    """Those of a tensor's sizes, or of a number."""
    value = first_tensor(node)
    if isinstance(value, Tensor):
        return {symbol for size in sizes_of(node) for symbol in size.free_symbols}
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return set(value.node.expr.free_symbols) if is_symbolic else set()


def self_attention_length(node: Node) -> sympy.Expr | None:
    """The length of an attention's queries and keys, if they are equally long."""
    if node.target != ATTENTION or (a := arguments_of(node))["layout"] == "thd":
        return None
    queries, keys = (sizes_of(a[x])[a["layout"].index("s")] for x in "qk")
    return queries if queries == keys else None


class Flow:
    """What each node does to the axis whose size is the symbol `length`.

    Attributes:
        places: Where each tensor has the axis. One with a size such as `length + 1` is left out.
        links: For each node that treats every element of the axis alone, and each of its inputs:
            the node's dim that each of that input's places becomes.
        positional: Those of these nodes that also use an element's index: `arange`, `tril`, and
            the first rows of a table.
        attention: The nodes that mix the axis as self-attention does, causal or not.
        obstacles: Every other node, and why it is neither.
    """

    def __init__(self, graph: Graph, length: sympy.Symbol) -> None:
        self.length = length
        self.places: dict[Node, Places] = {}
        self.links: dict[Node, dict[Node, dict[int, int]]] = {}
        self.positional: set[Node] = set()
        self.attention: list[Node] = []
        self.obstacles: dict[Node, Refusal] = {}
        for node in graph.nodes:
            if not isinstance(first_tensor(node), Tensor):
                continue
            try:
                if node.op == "placeholder":
                    self._place_by_shape(node)
                elif self_attention_length(node) == length:
                    self._follow_attention(node)
                else:
                    self._follow(node)
            except Refusal as refusal:
                refusal.step = node
                self.obstacles[node] = refusal
                self._place_by_shape(node)

    def _dims_with_axis(self, node: Node) -> list[int]:
        return [dim for dim, size in enumerate(sizes_of(node)) if size.has(self.length)]

    def _place_by_shape(self, node: Node) -> None:
        dims, sizes = self._dims_with_axis(node), sizes_of(node)
        if all(sizes[dim] == self.length for dim in dims):
            self.places[node] = dict.fromkeys(dims, sympy.Integer(1))

    def _follow_attention(self, node: Node) -> None:
        a = arguments_of(node)
        if rules.uses_more_than_terms(node):
            raise Refusal("its attention has lengths, pages or a score function")
        for x in (a["q"], a["k"], a["v"]):
            if self.places.get(x) != {a["layout"].index("s"): 1}:
                raise Refusal("its attention has tokens along more than one axis")
        self._place_by_shape(node)
        self.attention.append(node)

    def _follow(self, node: Node) -> None:
        name, inputs = TorchCall.of(node).spelling or node.target, tensor_inputs(node)
        if any(x not in self.places for x in inputs):
            raise Refusal(f"{name} reads a tensor that is not as long as the sequence")
        moved, new_dims = [x for x in inputs if self.places[x]], self._dims_with_axis(node)
        if (moved or new_dims) and not rules.has_rule(node.target):
            raise Refusal(f"attnfuse has no rule to show that {name} treats each token alone")
        places: Places = {}
        links: dict[Node, dict[int, int]] = {x: {} for x in inputs}
        if node.target in rules.RESHAPES:
            for dim, stride in self.places[x := inputs[0]].items():
                links[x][dim], stride = self._after_reshape(node, x, dim, stride)
                places[links[x][dim]] = stride
        elif moved and not self._link(node, places, links):
            raise Refusal(f"{name} mixes tokens")

        new_dims = [dim for dim in new_dims if dim not in places]
        sized_by = self._source_of_axis(node, new_dims)
        if sized_by is None:
            raise Refusal(f"{name} can't be shown to give a token the same value at any length")
        self._check_numbers(node, sized_by)
        self.places[node] = places | dict.fromkeys(new_dims, sympy.Integer(1))
        self.links[node] = links
        if node.target in rules.TRIANGLES and max(places, default=-1) >= len(sizes_of(node)) - 2:
            if any(sizes_of(node)[dim] != self.length for dim in places):
                raise Refusal(f"{name} runs over tokens and another axis at once")
            self.positional.add(node)

    def _link(self, node: Node, places: Places, links: dict[Node, dict[int, int]]) -> bool:
        """Fills both in. Returns whether every place of every input passes through."""
        sizes, by_rule = sizes_of(node), rules.links_of(node)
        is_later_result = node.target is operator.getitem and node.args[1] != 0
        if is_later_result and node.all_input_nodes[0].target == ATTENTION:
            return False  # `lse` has a layout of its own.
        for x, dims in by_rule:
            for dim, stride in self.places[x].items():
                if (to := dims[dim]) is None or sizes[to] != sizes_of(x)[dim]:
                    return False
                if links[x].setdefault(dim, to) != to or places.setdefault(to, stride) != stride:
                    return False
        # An input that lies beside the axis without having it must be broadcast along it.
        return all(len(links[x]) == len(self.places[x]) for x in links) and all(
            dim in self.places[x] or to not in places or sizes_of(x)[dim] == 1
            for x, dims in by_rule
            for dim, to in enumerate(dims)
        )

    def _after_reshape(
        self, node: Node, source: Node, dim: int, stride: sympy.Expr
    ) -> tuple[int, sympy.Expr]:
        """A reshape keeps the axis's stride in the flattened tensor."""
        stride *= sympy.prod(sizes_of(source)[dim + 1 :])
        for to, size in reversed([*enumerate(sizes_of(node))]):
            outer = size / (stride * self.length)
            if stride.is_integer and outer.is_integer and not (stride * outer).has(self.length):
                return to, stride
            stride /= size
        raise Refusal("a reshape mixes tokens")

    def _source_of_axis(self, node: Node, new_dims: list[int]) -> str | None:
        """The argument that may depend on the length, or "". None if the new dims have no cause."""
        sizes = sizes_of(node)
        if node.target in rules.RESHAPES:
            return None if new_dims else "shape" if "shape" in arguments_of(node) else "size"
        if node.target in rules.BROADCASTS:
            ratios = [sizes[dim] / self.length for dim in new_dims]
            return "size" if all(x.is_integer and not x.has(self.length) for x in ratios) else None
        if not new_dims:
            return ""
        if node.target in rules.ARANGES or node.target == torch.ops.aten.slice.Tensor:
            a = arguments_of(node)
            start = a.get("start") or 0
            is_from_a_fixed_start = isinstance(start, int) and ("self" not in a or start >= 0)
            if (
                is_from_a_fixed_start
                and a.get("step", 1) == 1
                and sizes[new_dims[0]] == self.length
            ):
                self.positional.add(node)
                return "end"
        return None

    def _check_numbers(self, node: Node, sized_by: str) -> None:
        def check(x: Node) -> None:
            if not isinstance(first_tensor(x), Tensor) and self.length in symbols_in(x):
                raise UsesLength("a value depends on the length, so it changes with each new token")

        if any(not isinstance(value_of(x), Tensor) for x in node.all_input_nodes):
            torch.fx.map_arg([x for n, x in arguments_of(node).items() if n != sized_by], check)
