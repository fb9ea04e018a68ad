"""Which nodes of a trace can run on packed tokens. The others run whole, on the padded batch."""

import operator
from typing import Any, NamedTuple

import sympy
from torch import Tensor
from torch.fx import Node

from attnfuse_inductor.builder import aten
from attnfuse_inductor.calls import TorchCall, value_of
from attnfuse_inductor.sites import Refusal
from attnfuse_inductor.tokens import rules
from attnfuse_inductor.tokens.flow import Flow, sizes_of
from attnfuse_inductor.tokens.rules import ATTENTION, first_tensor, tensor_inputs
from attnfuse_inductor.tokens.tracing import Trace
from attnfuse_inductor.torch_private import arguments_of
from attnfuse_inductor.unpadding.packing import BATCH, TOKENS, Layout

# Each copies elements of its first argument, and its others say which.
_PICKS = rules.ops("select.int slice.Tensor index.Tensor index_select gather")
# For each op, the arguments that it may read, each with its gate and the gate's value if it does.
_GATES: dict[Any, list[tuple[int, int, bool]]] = {
    aten.mul.Tensor: [(0, 1, True), (1, 0, True)],
    aten.where.self: [(1, 0, True), (2, 0, False)],
    aten.masked_fill.Scalar: [(0, 1, False)],
    aten.masked_fill.Tensor: [(0, 1, False)],
}


class Read(NamedTuple):
    """A whole node reads only some tokens of `source`, and which is known before any attention."""

    source: Node
    gate: Node | None = None  # None if the node picks
    passes_if: bool = True


class Roles:
    """A node is packed if it treats each token alone, and no whole node needs all of its tokens.

    Attributes:
        layouts: Of the tensors that have the tokens along exactly one axis.
        deep: The attentions, and all that follows from them.
        reads: For each whole node that is content with some tokens of an input.
    """

    def __init__(self, trace: Trace, mask: Node) -> None:
        batch, length = sizes_of(mask)
        if not length.is_Symbol or batch == length or not (batch.is_Symbol or batch == 1):
            raise Refusal("its code fixes the size of the batch or its length")
        axes = {BATCH: batch, TOKENS: length}
        self.flows = {name: Flow(trace.graph, x) for name, x in axes.items() if x.is_Symbol}
        self.attention = self.flows[TOKENS].attention
        if not self.attention:
            raise _no_attention(trace)
        nodes = [*trace.graph.nodes]
        self.layouts = {node: x for node in nodes if (x := self._layout(node))}
        self.deep = set(self.attention)
        for node in nodes:
            if not self.deep.isdisjoint(node.all_input_nodes):
                self.deep.add(node)
        self.packed: set[Node] = set()
        self.reads: dict[Node, Read] = {}

        # For each node that is needed whole, the step that is the cause. Masks and ids that the
        # model returns are no activations, and stay as they are.
        needed = {x: x for x in trace.outputs if not self.is_activation(x)}
        for node in reversed(nodes[:-1]):
            inputs = node.all_input_nodes
            if node not in needed and self._can_pack(node):
                self.packed.add(node)
                inputs = [x for x in inputs if x not in self.packed_inputs(node)]
            elif node in self.attention:
                raise self._refusal(needed.get(node, node))
            elif read := self._read_by(node):
                self.reads[node] = read
                inputs = [x for x in inputs if x is not read.source]
            is_cause = node not in needed or not self._can_pack(node)
            needed |= dict.fromkeys(inputs, node if is_cause else needed[node])
        for node in nodes:
            if node.target is operator.getitem and node.args[0] not in self.packed:
                self.packed.discard(node)

    def is_activation(self, node: Node) -> bool:
        """Whether it has features for each token of each row."""
        is_computed = node.op != "placeholder" and self._has_every_axis(node)
        return is_computed and (node in self.deep or first_tensor(node).is_floating_point())

    def packed_inputs(self, node: Node) -> list[Node]:
        if node.target == ATTENTION:
            return [arguments_of(node)[name] for name in "qkv"]
        return [x for x in tensor_inputs(node) if x in self.layouts]

    def _has_every_axis(self, node: Node) -> bool:
        return node in self.layouts and len(self.layouts[node].axes) == len(self.flows)

    def _can_pack(self, node: Node) -> bool:
        flows, inputs = self.flows.values(), self.packed_inputs(node)
        if not inputs or not self._has_every_axis(node):
            return False
        if any(node in flow.obstacles or node in flow.positional for flow in flows):
            return False
        others = [x for x in tensor_inputs(node) if x not in inputs]
        if node.target == ATTENTION:
            a = arguments_of(node)
            rows = self.flows[BATCH].length if BATCH in self.flows else 1
            return self.deep.isdisjoint(others) and all(
                self._has_every_axis(x) and sizes_of(x)[a["layout"].index("b")] == rows
                for x in inputs
            )
        if node.target in rules.BROADCASTS:  # Its -1 keeps a size, so it must not add to that dim.
            dim = self.layouts[node].packed.index(-1) - len(sizes_of(node))
            if sizes_of(node)[dim] != sizes_of(inputs[0])[dim]:
                return False
        return not any(flow.places[x] for flow in flows for x in others)

    def _read_by(self, node: Node) -> Read | None:
        deep = [x for x in node.all_input_nodes if x in self.deep]
        if len(deep) != 1 or not self._has_every_axis(source := deep[0]):
            return None
        if node.target in _PICKS and node.args[0] is source and not self._can_pack(node):
            # Integers might be their own index.
            return Read(source) if first_tensor(source).is_floating_point() else None
        for read, gate, passes_if in _GATES.get(node.target, ()):
            x = node.args[gate]
            is_gate = isinstance(x, Node) and x is not source and x in self.layouts
            if is_gate and node.args[read] is source and sizes_of(source) == sizes_of(node):
                assert isinstance(x, Node)
                return Read(source, x, passes_if)
        return None

    def _layout(self, node: Node) -> Layout | None:
        if not isinstance(first_tensor(node), Tensor):
            return None
        places = {name: flow.places.get(node) for name, flow in self.flows.items()}
        if not places[TOKENS] or any(x is None or len(x) > 1 for x in places.values()):
            return None
        padded: list[list[sympy.Expr | str]] = []
        for dim, rest in enumerate(sizes_of(node)):
            here = [(name, x[dim]) for name, x in places.items() if x and dim in x]
            padded.append([])
            # Of two axes in one dim, the outer one's stride has the other's size.
            for name, stride in sorted(here, key=lambda x: -len(x[1].free_symbols)):
                padded[-1] += [rest / (stride * self.flows[name].length), name]
                rest = stride
            padded[-1].append(rest)
        if not all(isinstance(x, str) or (x.is_Integer and x > 0) for xs in padded for x in xs):
            return None
        factors = [tuple(x if isinstance(x, str) else int(x) for x in xs) for xs in padded]
        packed = [
            -1 if TOKENS in xs else int(sympy.prod(x for x in xs if x != BATCH)) for xs in factors
        ]
        split = tuple(x for xs in factors for x in xs if x != 1)
        return Layout(split, tuple(packed), tuple(factors))

    def _refusal(self, cause: Node) -> Refusal:
        name = TorchCall.of(cause).spelling or cause.target
        if cause.target == ATTENTION and cause in self.attention:
            return Refusal("its attention's bias or batch depends on the tokens", cause)
        if isinstance(value_of(cause), Tensor) and cause in self.flows[TOKENS].links:
            return Refusal(f"{name} can't be shown to treat each token of each row alone", cause)
        return Refusal(f"{name} may read padded tokens", cause)


def _no_attention(trace: Trace) -> Refusal:
    if trace.unfused:
        return Refusal(f"its attention can't be fused, because {trace.unfused[0].reason}")
    return Refusal("it has no self-attention over the mask's tokens")
