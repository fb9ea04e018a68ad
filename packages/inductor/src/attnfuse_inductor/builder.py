"""Adds aten nodes to a graph, each with the traced value that later passes and export expect."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from attnfuse_inductor import axes as ax
from attnfuse_inductor.attention import Factor
from attnfuse_inductor.axes import Axes, Operand
from attnfuse_inductor.calls import FLOATS, is_tensor, shape_of, value_of
from attnfuse_inductor.sites import Refusal
from attnfuse_inductor.torch_private import SIZE_FUNCTIONS, enable_python_dispatcher, to_copy

aten = torch.ops.aten

_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom")
ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Pow: operator.pow,
    **SIZE_FUNCTIONS,
}


@contextlib.contextmanager
def all_or_nothing() -> Iterator[list[Node]]:
    """Yields a list for builders to add new nodes to. An exception erases those nodes."""
    created: list[Node] = []
    try:
        yield created
    except Exception:
        for node in reversed(created):
            node.graph.erase_node(node)
        raise


class Builder:
    """Inserts nodes before `anchor`. `known` dedupes equal calls, also between sites.

    New nodes are traced as the anchor was, or as `like` was if the anchor has no value.
    """

    def __init__(
        self, anchor: Node, created: list[Node], known: dict[Any, Node], like: Node | None = None
    ) -> None:
        self.anchor, self.created, self.known, self.like = anchor, created, known, like or anchor

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        key = (target, repr(args), repr(kwargs))  # A node's repr is its unique name.
        if key not in self.known:
            self.known[key] = self.fresh(target, *args, **kwargs)
        return self.known[key]

    def fresh(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        """A node of its own, for a call that is random or whose result may be written to."""
        with self.tracing():
            value = target(*map_arg(args, value_of), **map_arg(kwargs, value_of))
        with self.anchor.graph.inserting_before(self.anchor):
            node = self.anchor.graph.call_function(target, args, kwargs)
        meta = self.like.meta
        node.meta.update({key: meta[key] for key in _PROVENANCE if key in meta})
        node.meta["example_value" if "example_value" in meta else "val"] = value
        self.created.append(node)
        return node

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        value = value_of(self.like)
        mode = (value[0] if isinstance(value, tuple | list) else value).fake_mode
        quiet = mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext()
        with mode, quiet, enable_python_dispatcher(), torch.no_grad():
            yield

    def size(self, size: sympy.Expr) -> int | Node:
        """A size, computed from the graph's inputs if it is symbolic."""
        if size.is_Integer:
            return int(size)
        for node in self.anchor.graph.nodes:
            if node is self.anchor or (node.op != "placeholder" and type(size) in ARITHMETIC):
                break
            value = value_of(node)
            if isinstance(value, torch.SymInt) and value.node.expr == size:
                return node
            if is_tensor(node) and size in (sizes := [*map(ax.expression, value.shape)]):
                return self.call(aten.sym_size.int, node, sizes.index(size))
        if type(size) not in ARITHMETIC:
            raise Refusal(f"the size {size} can't be computed from the graph's inputs")
        combine = functools.partial(self.call, ARITHMETIC[type(size)])
        return functools.reduce(combine, map(self.size, size.args))

    def reshape(self, node: Node, shape: Sequence[sympy.Expr]) -> Node:
        if [*map(ax.expression, shape_of(node))] == list(shape):
            return node
        return self.call(aten.reshape.default, node, [*map(self.size, shape)])

    def permute(self, node: Node, order: list[int]) -> Node:
        return node if order == sorted(order) else self.call(aten.permute.default, node, order)

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        device = value_of(self.anchor).device  # A scalar tensor may be on the CPU.
        if value_of(node).device != device:
            return self.call(to_copy, node, dtype=dtype, device=device)
        if value_of(node).dtype != dtype:
            return self.call(to_copy, node, dtype=dtype)
        return node

    def floating(self, node: Node, dtype: torch.dtype = torch.float32) -> Node:
        """The node, cast to `dtype` unless it is floating-point already."""
        own = value_of(node).dtype
        return self.cast(node, own if own in FLOATS else dtype)

    def arrange(self, operand: Operand, axes: Axes, broadcast: bool = False) -> Node:
        """The operand with other axes, repeated over the atoms that it lacks.

        With `broadcast`, an axis none of whose atoms it has gets size 1 instead.
        """
        node, present = operand.node, ax.flat(operand.axes)
        if broadcast:
            axes = [axis if set(ax.leaves(axis)) & set(present) else [] for axis in axes]
        wanted = ax.flat(axes)
        if present != wanted:
            node = self.reshape(node, [atom.size for atom in present])
            node = self.permute(node, [present.index(atom) for atom in wanted if atom in present])
        if len(present) < len(wanted):
            node = self.reshape(node, [ax.extent([x] if x in present else []) for x in wanted])
            node = self.call(aten.expand.default, node, [self.size(atom.size) for atom in wanted])
        return self.reshape(node, [ax.extent(axis) for axis in axes])

    def times(self, node: Node, factors: Sequence[Factor], axes: Axes) -> Node:
        """A tensor with these axes, multiplied by the factors."""
        for operand, divides in factors:
            factor = operand.node
            if is_tensor(factor) and value_of(factor).dim():
                factor = self.arrange(operand, axes, broadcast=True)
            node = self.call(aten.div.Tensor if divides else aten.mul.Tensor, node, factor)
        return node

    def stand_in(self, node: Node) -> Node:
        """A tensor with the node's shape, dtype and device, and one element behind it."""
        value = value_of(node)
        one = self.fresh(aten.zeros.default, [], dtype=value.dtype, device=value.device)
        sizes = [self.size(ax.expression(size)) for size in value.shape]
        return self.fresh(aten.expand.default, one, sizes)
