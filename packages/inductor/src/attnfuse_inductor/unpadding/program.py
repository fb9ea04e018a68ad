"""Rewrites a trace to run on packed tokens, and runs it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.utils.checkpoint import checkpoint

from attnfuse_inductor.axes import expression
from attnfuse_inductor.builder import aten
from attnfuse_inductor.calls import value_of
from attnfuse_inductor.tokens import rules
from attnfuse_inductor.tokens.flow import sizes_of
from attnfuse_inductor.tokens.tracing import Trace
from attnfuse_inductor.torch_private import arguments_of
from attnfuse_inductor.unpadding.packing import Layout, Packing, Terms
from attnfuse_inductor.unpadding.roles import Roles

Values = dict[Node, Any]


class Program:
    """Takes over the trace's graph. `mask` is the input that has the shape [rows, tokens]."""

    def __init__(self, trace: Trace, mask: Node) -> None:
        self._graph, self._inputs = trace.graph, trace.inputs
        _read_sizes_from_inputs(trace)
        roles, nodes, outputs = Roles(trace, mask), [*trace.graph.nodes][:-1], trace.outputs
        self._packing = self._graph.placeholder("packing")
        # `_call` appends to the graph, so the order of the steps is kept apart from it.
        self._steps: list[Node] = []
        self._moved: Values = {}

        sites = {node: _terms_of(node) for node in roles.attention}
        terms = [*dict.fromkeys(sites.values())]
        reads = {node: x for node, x in roles.reads.items() if x.source in roles.packed}
        choices = [self._keep(node, roles) for node in reads]
        choices.append(self._call(Packing.close, terms))
        self._steps.clear()
        early = _ancestors(choices)
        self._steps += [x for x in nodes if x in early and x.op != "placeholder"] + choices

        self._cuts = [len(self._steps)]
        for node in nodes:
            if node.op != "placeholder" and node not in early:
                self._rewrite(node, roles, terms.index(sites[node]) if node in sites else None)
                if node in sites:
                    self._cuts.append(len(self._steps))
        results = {x: self._result(x, roles) for x in dict.fromkeys(outputs)}
        self._outputs = [results[x] for x in outputs]

        for node in self._steps:
            if node.target == aten.view.default:  # Strides may differ from the trace's.
                node.target = aten.reshape.default
        last_uses = {x: node for node in self._steps for x in node.all_input_nodes}
        self._dead_after: dict[Node, list[Node]] = {node: [] for node in self._steps}
        for x in last_uses.keys() - self._outputs:
            self._dead_after[last_uses[x]].append(x)

    def __call__(
        self, weights: Values, inputs: Sequence[Tensor], real: Tensor, checkpoints: bool
    ) -> list[Tensor]:
        """With `checkpoints`, backward recomputes all from one attention up to the next."""
        values = {**weights, **dict(zip(self._inputs, inputs, strict=True))}
        values = self._run(self._steps[: self._cuts[0]], values | {self._packing: Packing(real)})
        for start, end in zip(self._cuts, [*self._cuts[1:], None], strict=True):
            run = functools.partial(self._run, self._steps[start:end])
            values = checkpoint(run, values, use_reentrant=False) if checkpoints else run(values)
        return [values[x] for x in self._outputs]

    def _run(self, steps: list[Node], values: Values) -> Values:
        values = dict(values)
        for node in steps:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
            for dead in self._dead_after[node]:
                del values[dead]
        return values

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        """Adds a step, whose first argument is the packing."""
        self._steps.append(self._graph.call_function(method, (self._packing, *args), kwargs))
        return self._steps[-1]

    def _keep(self, node: Node, roles: Roles) -> Node:
        source, gate, passes_if = roles.reads[node]
        if gate is None:
            pick = Packing.keep_picked
            return self._call(pick, roles.layouts[source], node.target, *node.args[1:])
        return self._call(Packing.keep_gated, roles.layouts[source], gate, passes_if)

    def _in_other_form(self, x: Node, roles: Roles) -> Node:
        if x not in self._moved:
            move = Packing.unpack if x in roles.packed else Packing.pack
            self._moved[x] = self._call(move, x, roles.layouts[x])
        moved: Node = self._moved[x]
        return moved

    def _rewrite(self, node: Node, roles: Roles, site: int | None) -> None:
        is_packed = node in roles.packed
        operands = roles.packed_inputs(node) if is_packed else node.all_input_nodes
        for x in operands:
            if (x in roles.packed) != is_packed:
                node.replace_input_with(x, self._in_other_form(x, roles))
        if site is not None:
            layouts: list[Layout] = [roles.layouts[x] for x in (*operands, node)]
            call = arguments_of(node, with_defaults=False)
            node.target, node.args = Packing.attend, (self._packing, site, layouts)
            node.kwargs = call
        elif is_packed and node.target in rules.RESHAPES | rules.BROADCASTS:
            node.target = Tensor.reshape if node.target in rules.RESHAPES else Tensor.expand
            node.args, node.kwargs = (node.args[0], roles.layouts[node].packed), {}
        self._steps.append(node)

    def _result(self, node: Node, roles: Roles) -> Node:
        if not roles.is_activation(node):
            return node
        whole = self._in_other_form(node, roles) if node in roles.packed else node
        return self._call(Packing.zero_padding, whole, roles.layouts[node])


def _terms_of(attention: Node) -> Terms:
    a = arguments_of(attention)
    bands = (a[name] is not None for name in ("window_left", "window_right", "alibi"))
    return Terms(a["mask"], tuple(a["biases"]), a["reset_after"], a["causal"] or any(bands))


def _ancestors(nodes: list[Node]) -> set[Node]:
    found, pending = set(nodes), [*nodes]
    while pending:
        new = set(pending.pop().all_input_nodes) - found
        found |= new
        pending += new
    return found


def _read_sizes_from_inputs(trace: Trace) -> None:
    """A packed tensor no longer has the sizes that it was traced with."""
    places = {size: (x, dim) for x in trace.inputs for dim, size in enumerate(sizes_of(x))}
    for node in trace.graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int):
        node.args = places.get(expression(value_of(node)), node.args)
