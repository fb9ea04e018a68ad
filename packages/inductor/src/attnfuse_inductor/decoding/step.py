"""Writes a model's step: each node, for only the tokens that something needs of it.

A pass from the outputs backward notes which tokens those are, and a pass forward writes the code.
"""

import operator
from collections import defaultdict
from typing import Any, NamedTuple

import sympy
from torch.fx import Node

from attnfuse_inductor.builder import aten
from attnfuse_inductor.calls import is_tensor, value_of
from attnfuse_inductor.decoding.layers import attend
from attnfuse_inductor.decoding.masks import Visibility
from attnfuse_inductor.decoding.programs import Program, Writer
from attnfuse_inductor.decoding.roles import Role, Roles
from attnfuse_inductor.sites import Refusal
from attnfuse_inductor.tokens import rules
from attnfuse_inductor.tokens.flow import sizes_of
from attnfuse_inductor.torch_private import arguments_of

# Every span of tokens runs up to END. These are where they begin.
START, TAIL, SHOWN, END = sympy.symbols("start tail shown end", integer=True)
ALL = sympy.Integer(0)
NEW = START  # not in the cache yet
LAST = TAIL  # needed for the result


class Part(NamedTuple):
    """Of a node: for each of its dims that holds tokens, the first of those that are wanted."""

    node: Node
    firsts: tuple[tuple[int, sympy.Expr], ...] = ()


class StepWriter(Writer):
    def __init__(self, roles: Roles, sites: dict[Node, Visibility]) -> None:
        super().__init__()
        self.roles, self.flow, self.sites = roles, roles.flow, sites
        self.parts: dict[Part, Any] = {}

    def write(self, outputs: list[Node]) -> Program:
        """The program returns the outputs, and the parts of each site's mask that need a check."""
        results = [self._result(node) for node in outputs]
        checks = [self._parts_to_check(seen) for seen in self.sites.values()]
        wanted: dict[Node, dict[Part, None]] = defaultdict(dict)
        for part in filter(None, [*results, *(part for pair in checks for part in pair)]):
            wanted[part.node][part] = None
        order = []
        for node in reversed(self.roles.trace.graph.nodes):
            # A part that lies inside another is cut from that one, so it must be written later.
            for part in sorted(wanted[node], key=lambda x: self._wider(x, wanted[node]) is None):
                wider = self._wider(part, wanted[node])
                needs = {} if wider else self._needs(part)
                order.append((part, wider, needs))
                for need in needs.values():
                    wanted[need.node][need] = None
        for part, wider, needs in reversed(order):
            inputs = {key: self.parts[need] for key, need in needs.items()}
            self.parts[part] = (
                self._cut(self.parts[wider], wider, part) if wider else self._write(part, inputs)
            )
        shown = [self._shown(part) for part in results]
        return self.finish((shown, [[self.parts.get(x) for x in pair] for pair in checks]))  # type: ignore[arg-type]

    def _part(self, node: Node, firsts: dict[int, sympy.Expr]) -> Part:
        """Dims that are broadcast are left out."""
        places = self.flow.places.get(node)
        if places is None or not places.keys() <= firsts.keys():
            raise Refusal("it makes a tensor that does not have one element for each token", node)
        return Part(node, tuple((dim, firsts[dim]) for dim in sorted(places)))

    def _result(self, node: Node) -> Part:
        dims = [*self.flow.places.get(node, ())]
        return (
            Part(node)
            if self.roles.of[node] is Role.FINAL
            else self._part(node, dict.fromkeys(dims[:1], LAST))
        )

    def _parts_to_check(self, seen: Visibility) -> tuple[Part | None, Part | None]:
        if seen.mask is None:
            return None, None
        return (
            self._part(seen.mask, {2: NEW, 3: ALL}) if seen.has_floats else None,
            None if seen.is_causal else self._part(seen.mask, {2: ALL, 3: NEW}),
        )

    def _wider(self, part: Part, wanted: dict[Part, None]) -> Part | None:
        """The last tokens are always among the new ones."""
        wider = Part(part.node, tuple((dim, NEW if x == LAST else x) for dim, x in part.firsts))
        return wider if wider != part and wider in wanted and is_tensor(part.node) else None

    def _needs(self, part: Part) -> dict[Any, Part]:
        """The parts of other nodes that it is computed from."""
        node, firsts, role = part.node, dict(part.firsts), self.roles.of[part.node]
        if role in (Role.FIXED, Role.WHOLE):
            return {}
        if node in self.roles.tails:
            source, *others = rules.tensor_inputs(node)
            return {source: self._result(source)} | {x: Part(x) for x in others}
        if role is Role.FINAL:
            return {x: Part(x) for x in rules.tensor_inputs(node)}
        if node in self.roles.activations and [*firsts.values()] == [ALL]:
            raise Refusal("a mask or a bias needs the features of earlier tokens", node)
        if node in self.sites:
            return self._needs_of_attention(node, *firsts.items())
        return {
            x: self._part(x, {dim: firsts[to] for dim, to in links.items()})
            for x, links in self.flow.links[node].items()
        }

    def _needs_of_attention(self, node: Node, queries: tuple[int, sympy.Expr]) -> dict[Any, Part]:
        a, (dim, first) = arguments_of(node), queries
        needs = {x: self._part(a[x], {dim: first if x == "q" else NEW}) for x in "qkv"}
        if (bias := self.sites[node].bias) is not None:
            rank = len(sizes_of(bias))
            needs["bias"] = self._part(bias, {rank - 2: first, rank - 1: ALL})
        return needs | {x: self._part(a[x], {}) for x in ("sinks", "alibi") if a[x] is not None}

    def _write(self, part: Part, inputs: dict[Any, Any]) -> Any:
        node, role, firsts = part.node, self.roles.of[part.node], dict(part.firsts)
        if role in (Role.FIXED, Role.WHOLE):
            x: Any = self.read(node)
            for dim, first in part.firsts:
                if sizes_of(node)[dim] != self.flow.length:
                    raise Refusal("it merges the tokens with another axis", node)
                x = self._slice(x, dim, first, END)
            return x
        if node in self.roles.tails:
            return self._write_tail(node, inputs)
        if role is Role.FINAL:
            return self.copy(node, inputs.__getitem__)
        if node in self.sites:
            names = "q", "k", "v", "bias", "sinks", "alibi"
            return self.call(attend, [*self.sites].index(node), *map(inputs.get, names))

        op, a = node.target, arguments_of(node)
        x = next(iter(inputs.values()), None)
        if op in rules.COPIES or (op is operator.getitem and node.args[0] in self.sites):
            return x
        if op in rules.RESHAPES:
            return self.reshape(x, self._sizes(part))
        if op in rules.BROADCASTS:
            size, tensor = [*map(self.size, self._sizes(part))], [x] if "self" in a else []
            value = [self.number(a["fill_value"])] if "fill_value" in a else []
            return self.call(op, *tensor, size, *value, **node.kwargs)
        if node in self.flow.positional:
            return self._write_positional(node, a, x, firsts)
        return self.copy(node, inputs.__getitem__)

    def _write_positional(
        self, node: Node, a: dict[str, Any], x: Any, firsts: dict[int, sympy.Expr]
    ) -> Node:
        value, offset = value_of(node), int(a.get("start") or 0)
        if node.target in rules.TRIANGLES:
            row, column = (firsts.get(value.dim() - n, ALL) for n in (2, 1))
            diagonal = sympy.sympify(value_of(a["diagonal"])) + row - column
            return self.call(node.target, x, self.size(diagonal))
        if node.target in rules.ARANGES:
            bounds = self.size(offset + firsts[0]), self.size(offset + END)
            return self.call(aten.arange.start, *bounds, dtype=value.dtype, device=value.device)
        dim = a["dim"] % value.dim()
        return self._slice(x, dim, offset + firsts[dim], offset + END)

    def _write_tail(self, node: Node, inputs: dict[Any, Any]) -> Any:
        a, from_end = arguments_of(node), self.roles.from_end
        if "indices" in a:
            return self.copy(node, inputs.__getitem__)
        if "index" in a:
            return self.call(node.target, inputs[a["self"]], a["dim"], from_end(a["index"]))
        bounds = from_end(a["start"]), from_end(a["end"]) or None
        return self.call(node.target, inputs[a["self"]], a["dim"], *bounds, a["step"])

    def _shown(self, part: Part) -> Any:
        shown = Part(part.node, tuple((dim, SHOWN) for dim, _ in part.firsts))
        return self._cut(self.parts[part], part, shown) if self.roles.tails else self.parts[part]

    def _sizes(self, part: Part) -> list[sympy.Expr]:
        sizes = sizes_of(part.node)
        for dim, first in part.firsts:
            sizes[dim] = sizes[dim] / self.flow.length * (END - first)
        return sizes

    def _slice(self, x: Node, dim: int, start: sympy.Expr, end: sympy.Expr) -> Node:
        return self.call(aten.slice.Tensor, x, dim, self.size(start), self.size(end))

    def _cut(self, x: Node, wider: Part, part: Part) -> Node:
        """The part, out of x, which is a wider one."""
        sizes = self._sizes(wider)
        for (dim, had), (_, first) in zip(wider.firsts, part.firsts, strict=True):
            if had == first:
                continue
            size, stride = sizes_of(part.node)[dim], self.flow.places[part.node][dim]
            outer, sizes[dim] = size / (stride * self.flow.length), self._sizes(part)[dim]
            if outer == 1:
                x = self._slice(x, dim, (first - had) * stride, (END - had) * stride)
            else:
                x = self.reshape(x, [*sizes[:dim], outer, END - had, stride, *sizes[dim + 1 :]])
                x = self.reshape(self._slice(x, dim + 1, first - had, END - had), sizes)
        return x
