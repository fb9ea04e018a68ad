"""When each node is computed. A node that fits no role is why a model is refused."""

import enum
import operator
from typing import Any

import sympy
import torch
from torch.fx import Node

from attnfuse_inductor.axes import expression
from attnfuse_inductor.calls import value_of
from attnfuse_inductor.sites import Refusal, source_of
from attnfuse_inductor.tokens import rules
from attnfuse_inductor.tokens.flow import Flow, UsesLength, sizes_of, symbols_in
from attnfuse_inductor.tokens.rules import first_tensor, tensor_inputs
from attnfuse_inductor.tokens.tracing import Trace
from attnfuse_inductor.torch_private import arguments_of

_SOFTMAXES = rules.ops("softmax.int scaled_dot_product_attention")


class Role(enum.Enum):
    # It depends on neither the tokens nor the length, so it is computed once.
    FIXED = enum.auto()
    # It treats each token alone, so it is computed for the tokens that are needed.
    SLICED = enum.auto()
    # It is small and has no rule, as a `cumsum` for positions. Each call computes all of it, and
    # compares that with the last call's, as it does the inputs.
    WHOLE = enum.auto()
    # It comes after the model has picked its last tokens, as with `x[:, -1]`.
    FINAL = enum.auto()


class Roles:
    """The role of each tensor of a trace.

    Attributes:
        activations: The features of the tokens, and all that follows from them.
        tails: For each node that picks the last tokens, how far back it reaches.
        relied_on: The constants whose values say so.
    """

    def __init__(self, trace: Trace, flow: Flow) -> None:
        self.trace, self.flow = trace, flow
        self.of: dict[Node, Role] = {}
        self.activations: set[Node] = set()
        self.tails: dict[Node, int] = {}
        self.relied_on: set[Node] = set()
        self._from_tokens = {x for x in trace.inputs if flow.length in symbols_in(x)}
        self._costly: set[Node] = set()  # to compute whole
        for node in trace.graph.nodes:
            if isinstance(first_tensor(node), torch.Tensor):
                self._trace_origins(node)
                self.of[node] = self._role(node)

    def _trace_origins(self, node: Node) -> None:
        inputs, value, length = tensor_inputs(node), first_tensor(node), self.flow.length
        for marked in (self._from_tokens, self.activations, self._costly):
            if not marked.isdisjoint(inputs):
                marked.add(node)
        long_dims = sum(size.has(length) for size in sizes_of(node))
        has_features = long_dims == 1 and (last := sizes_of(node)[-1]).is_Integer and last > 1
        is_features = has_features and value.is_floating_point() and node in self._from_tokens
        if is_features or node in self.flow.attention:
            self.activations.add(node)
        if (long_dims > 1 and node.op != "placeholder") or node in self.activations:
            self._costly.add(node)

    def _role(self, node: Node) -> Role:
        flow, inputs = self.flow, tensor_inputs(node)
        roles = {self.of[x] for x in inputs}
        has_length = flow.length in symbols_in(node)
        numbers = [x for x in node.all_input_nodes if x not in inputs]
        if roles <= {Role.FIXED} and not any(
            flow.length in symbols_in(x) for x in (node, *numbers)
        ):
            return Role.FIXED
        if node.op == "placeholder" or (node.target is operator.getitem and Role.WHOLE in roles):
            return Role.WHOLE
        if Role.FINAL in roles:
            if has_length or any(flow.length in symbols_in(x) for x in inputs):
                raise Refusal("the last token's result is mixed into the others", node)
            return Role.FINAL

        obstacle, is_cheap = flow.obstacles.get(node), node not in self._costly
        if obstacle is None and has_length:
            return Role.SLICED
        scales_by_length = (
            isinstance(obstacle, UsesLength) and first_tensor(node).is_floating_point()
        )
        if is_cheap and not scales_by_length:
            return Role.WHOLE
        if reach := self._reach_of_tail(node):
            self.tails[node] = reach
            return Role.FINAL
        for site in self.trace.unfused:
            if node.target in _SOFTMAXES and site.source == source_of(node):
                raise Refusal(f"its attention can't be fused, because {site.reason}", node)
        raise obstacle or Refusal("it mixes tokens", node)

    def _reach_of_tail(self, node: Node) -> int | None:
        """For `x[:, -1]`, `x[:, -2:]` and `x[:, [-1]]`."""
        if node.target not in rules.ops("select.int slice.Tensor index.Tensor"):
            return None
        a = arguments_of(node)
        if "indices" in a:
            dim, index = len(a["indices"]) - 1, a["indices"][-1]
            while index.target in rules.COPIES:
                index = index.args[0]
            if any(a["indices"][:-1]) or index not in self.trace.weights:
                return None
            self.relied_on.add(index)
            bounds = self.trace.weights[index].flatten().tolist()
        else:
            dim = a["dim"] % len(sizes_of(a["self"]))
            bounds = [*map(self.from_end, [a["index"]] if "index" in a else [a["start"], a["end"]])]
            if len(bounds) == 2 and bounds[1] == 0:
                bounds.pop()
        is_plain = self.flow.places.get(a["self"]) == {dim: 1}
        is_plain = is_plain and sizes_of(a["self"])[dim] == self.flow.length
        is_from_end = all(isinstance(x, int) and x < 0 for x in bounds)
        return -min(bounds, default=0) if is_plain and is_from_end else None

    def from_end(self, index: Any) -> int | None:
        """An index as a number up to 0, if it keeps its distance from the sequence's end."""
        if isinstance(index, Node):
            distance = sympy.expand(expression(value_of(index)) - self.flow.length)
            return int(distance) if distance.is_Integer and distance <= 0 else None
        return 0 if index is None or index >= 2**62 else index if index < 0 else None
