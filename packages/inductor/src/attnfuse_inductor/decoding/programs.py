"""Generates Python functions from parts of a trace."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from attnfuse_inductor.builder import ARITHMETIC, aten
from attnfuse_inductor.calls import value_of
from attnfuse_inductor.decoding import linear
from attnfuse_inductor.sites import Refusal
from attnfuse_inductor.tokens import rules
from attnfuse_inductor.tokens.flow import sizes_of

# The same ops with the same arguments, by a shorter way from Python.
_BINDINGS: dict[Any, Any] = {
    op: getattr(torch, op.overloadpacket.__name__)
    for op in rules.ops(
        """reshape permute select.int cat embedding layer_norm rms_norm addmm mm matmul add.Tensor
        sub.Tensor mul.Tensor div.Tensor neg pow.Tensor_Scalar rsqrt relu tanh sigmoid mean.dim"""
    )
} | {
    aten.linear.default: linear.linear if linear.SPLITS_PAY else torch.nn.functional.linear,
    aten.gelu.default: torch.nn.functional.gelu,
}


class Program(NamedTuple):
    """A function of values, each of which is named after a node of the trace or after a size."""

    function: Callable[..., Any]
    inputs: tuple[str, ...]

    def arguments(self, values: Mapping[str, Any]) -> list[Any]:
        return [*map(values.__getitem__, self.inputs)]

    def __call__(self, values: Mapping[str, Any]) -> Any:
        return self.function(*self.arguments(values))


class Writer:
    """Writes one program. Equal calls are written once."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.inputs: dict[Node | sympy.Symbol, Node] = {}
        self._known: dict[tuple[Any, str, str], Node] = {}

    def read(self, source: Node | sympy.Symbol) -> Node:
        if source not in self.inputs:
            with self.graph.inserting_before(None):
                self.inputs[source] = self.graph.placeholder(f"input_{len(self.inputs)}")
        return self.inputs[source]

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        key = target, repr(args), repr(kwargs)  # A node's repr is its unique name.
        if key not in self._known:
            self._known[key] = self.graph.call_function(target, args, kwargs)
        return self._known[key]

    def size(self, size: sympy.Expr) -> int | Node:
        if size.is_Integer:
            return int(size)
        if size.is_Symbol:
            return self.read(size)
        if type(size) not in ARITHMETIC:
            raise Refusal(f"the size {size} can't be computed from those of the inputs")
        combine = functools.partial(self.call, ARITHMETIC[type(size)])
        return functools.reduce(combine, map(self.size, size.args))

    def reshape(self, x: Node, sizes: Iterable[sympy.Expr]) -> Node:
        """Never a `view`, which would hold only for the strides in the trace."""
        x = x.all_input_nodes[0] if x.target == aten.reshape.default else x
        return self.call(aten.reshape.default, x, [*map(self.size, sizes)])

    def copy(self, node: Node, tensor_for: Callable[[Node], Any]) -> Any:
        """The same call, on other tensors."""

        def argument(x: Node) -> Any:
            return tensor_for(x) if isinstance(rules.first_tensor(x), Tensor) else self.number(x)

        if node.target in rules.RESHAPES:
            return self.reshape(tensor_for(node.all_input_nodes[0]), sizes_of(node))
        args, kwargs = map_arg((node.args, node.kwargs), argument)
        if node.target == aten.view_as_complex.default:
            args = (self.call(aten.clone.default, *args, memory_format=torch.contiguous_format),)
        return self.call(node.target, *args, **kwargs)

    def number(self, node: Any) -> Any:
        if not isinstance(value := value_of(node), torch.SymInt | torch.SymFloat | torch.SymBool):
            return value
        if not value.node.expr.free_symbols:
            return value.node.pytype(value.node.expr)
        return (
            self.size(value.node.expr) if rules.tensor_inputs(node) else self.copy(node, self.read)
        )

    def finish(self, result: Any) -> Program:
        self.graph.output(result)
        for node in reversed(self.graph.nodes):
            if not node.users and node.op != "output":
                self.graph.erase_node(node)
            node.target = _BINDINGS.get(node.target, node.target)
        sources = {node: source for source, node in self.inputs.items()}
        self.inputs = {sources[node]: node for node in self.graph.nodes if node in sources}
        function = GraphModule(torch.nn.Module(), self.graph).forward
        return Program(function, tuple(source.name for source in self.inputs))


def ancestors(nodes: Iterable[Node], is_given: Callable[[Node], bool]) -> list[Node]:
    """The nodes and the tensors that they need, as far as those that are given, in graph order."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [] if is_given(node) else rules.tensor_inputs(node)
    return sorted(found)


def computing(writer: Writer, nodes: list[Node], is_given: Callable[[Node], bool]) -> Program:
    """A program that computes the nodes as the model does, and returns them by name."""
    copies: dict[Node, Any] = {}
    for node in ancestors(nodes, is_given):
        copies[node] = (
            writer.read(node) if is_given(node) else writer.copy(node, copies.__getitem__)
        )
    return writer.finish({node.name: copies[node] for node in nodes})
