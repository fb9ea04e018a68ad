"""Turns a trace into the programs that decode with it, or refuses it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
from torch import Tensor
from torch.fx import Node

from attnfuse_inductor.decoding.layers import LayerOptions
from attnfuse_inductor.decoding.masks import Visibility, visibilities
from attnfuse_inductor.decoding.programs import Writer, ancestors, computing
from attnfuse_inductor.decoding.roles import Role, Roles
from attnfuse_inductor.decoding.step import StepWriter
from attnfuse_inductor.sites import Refusal, source_of
from attnfuse_inductor.tokens.flow import Flow, self_attention_length, sizes_of, symbols_in
from attnfuse_inductor.tokens.rules import is_random, tensor_inputs
from attnfuse_inductor.tokens.tracing import Trace
from attnfuse_inductor.torch_private import arguments_of


class FixedLength(Refusal):
    def __init__(self, length: int, step: Node, source: str | None) -> None:
        super().__init__(f"its code holds for a length of {length} only", step, source)
        self.length = length


class Dims(NamedTuple):
    """Where a value has tokens, and where it has the batch."""

    tokens: tuple[int, ...] = ()
    batch: int | None = None


class DecodingPlan:
    """Values go by the names of their nodes in the trace, and sizes by those of their symbols.

    Attributes:
        fixed, whole, step: The programs for each role, in the order in which they run.
        relied_on: The weights whose values are part of the proof.
        compared: All that the caches depend on but weights: inputs, sizes and whole values.
        batch_strides: The batch's stride in each cache's batch. None if rows can't change places.
        lengths_left_out: Lengths that the trace says nothing about, though others near it.
        outputs: For each, the dim that holds its tokens, and the sizes around them in that dim.
    """

    def __init__(self, trace: Trace) -> None:
        for node in filter(is_random, trace.graph.nodes):
            raise Refusal("it draws random numbers, as dropout does until model.eval()", node)
        length = _length_of(trace)
        flow = Flow(trace.graph, length)
        sites, relied_on = visibilities(trace, flow.attention, Roles(trace, flow).activations)
        flow = Flow(trace.graph, length)  # The graph now has the sums of the masks.
        roles = Roles(trace, flow)
        self._write_programs(trace, roles, sites)
        self._find_what_caches_depend_on(trace, roles, sites)

        self.inputs = [node.name for node in trace.inputs]
        self.token_dims = [(*flow.places.get(node, ()),) for node in trace.inputs]
        self.weights = {node.name: x for node, x in trace.weights.items()}
        self.relied_on = {node.name for node in relied_on | roles.relied_on}
        self.length, self.admits, self.result = length.name, trace.admits, trace.result
        self.lengths_left_out = {1, *trace.sizes_left_out(length)}
        self.sites = [_site(node, seen) for node, seen in sites.items()]
        self.has_biases = any(seen.bias for seen in sites.values())
        self.source_of_masks = source_of(
            next((x for x in sites if sites[x].mask), flow.attention[0])
        )
        self.tail = max(roles.tails.values(), default=0)
        self.outputs = [_place_of_tokens(node, flow) for node in trace.outputs]
        self._sizes = {
            size.name: (index, dim)
            for index, node in enumerate(trace.inputs)
            for dim, size in enumerate(sizes_of(node))
            if size.is_Symbol
        }
        used = {x.name for node in trace.graph.nodes for x in symbols_in(node)}
        if not used <= self._sizes.keys():
            raise Refusal("one of its sizes is not the size of any input", flow.attention[0])

    def values_of(self, tensors: Sequence[Tensor]) -> dict[str, Any]:
        """The inputs and their sizes, by name."""
        sizes = {name: tensors[index].shape[dim] for name, (index, dim) in self._sizes.items()}
        return dict(zip(self.inputs, tensors, strict=True)) | sizes

    def length_of(self, tensors: Sequence[Tensor]) -> int:
        index, dim = self._sizes[self.length]
        return tensors[index].shape[dim]

    def last_tokens(
        self, outputs: list[Tensor], inputs: Sequence[Tensor], last: int
    ) -> list[Tensor]:
        """Cuts the outputs that the model itself gave for these inputs."""
        values = self.values_of(inputs)

        def cut(x: Tensor, dim: int, *around: sympy.Expr) -> Tensor:
            outer, inner = (
                int(n.subs({s: values[s.name] for s in n.free_symbols})) for n in around
            )
            tokens = x.unflatten(dim, (outer, -1, inner)).movedim(dim + 1, 0)
            return tokens[-last:].movedim(0, dim + 1).flatten(dim, dim + 2)

        places = zip(outputs, self.outputs, strict=True)
        return [cut(x, *place) if place else x for x, place in places]

    def _write_programs(self, trace: Trace, roles: Roles, sites: dict[Node, Visibility]) -> None:
        def read_by(writer: Writer, role: Role) -> list[Node]:
            nodes = [x for x in writer.inputs if isinstance(x, Node) and not _is_placeholder(x)]
            return [node for node in nodes if roles.of[node] is role]

        step, whole = StepWriter(roles, sites), Writer()
        self.step = step.write(trace.outputs)
        wholes = read_by(step, Role.WHOLE)
        self.whole = computing(
            whole, wholes, lambda node: _is_placeholder(node) or roles.of[node] is Role.FIXED
        )
        fixed = read_by(step, Role.FIXED) + read_by(whole, Role.FIXED)
        self.fixed = computing(Writer(), fixed, _is_placeholder)
        self.sources = {node.name: source_of(node) for node in wholes}

    def _find_what_caches_depend_on(
        self, trace: Trace, roles: Roles, sites: dict[Node, Visibility]
    ) -> None:
        def is_compared(node: Node) -> bool:
            return node in trace.inputs or roles.of[node] is Role.WHOLE

        keys, values = ([arguments_of(site)[x] for site in sites] for x in "kv")
        masks = [seen.mask for seen in sites.values() if seen.mask]
        behind = ancestors([*keys, *values, *masks], is_compared)
        steps = [node for node in behind if not is_compared(node)]
        numbers = [x for node in steps for x in {*node.all_input_nodes} - {*tensor_inputs(node)}]
        sizes = {x for node in (*steps, *numbers) for x in symbols_in(node)} - {roles.flow.length}
        batch = _flow_of_batch(trace, [*sites], behind, is_compared)

        self.compared = {size.name: Dims() for size in sizes}
        for node in filter(is_compared, behind):
            batch_dim = next(iter(batch.places[node]), None) if batch else None
            self.compared[node.name] = Dims((*roles.flow.places.get(node, ()),), batch_dim)
        self.batch_strides = batch and [int(*batch.places[k].values()) for k in keys]


def _is_placeholder(node: Node) -> bool:
    return node.op == "placeholder"


def _length_of(trace: Trace) -> sympy.Symbol:
    """That of the last self-attention. An encoder's come before the decoder's."""
    for node in reversed(trace.graph.nodes):
        if (length := self_attention_length(node)) is None:
            continue
        if length.is_Integer:
            raise FixedLength(int(length), node, trace.line_that_fixes(int(length)))
        if not length.is_Symbol:
            raise Refusal("its attention runs over more or fewer tokens than it is given", node)
        return length
    for site in trace.unfused:
        raise Refusal(f"its attention can't be fused, because {site.reason}", source=site.source)
    raise Refusal("it has no softmax attention whose queries and keys are the same tokens")


def _place_of_tokens(node: Node, flow: Flow) -> tuple[int, sympy.Expr, sympy.Expr] | None:
    for dim, stride in flow.places.get(node, {}).items():
        return dim, sizes_of(node)[dim] / (stride * flow.length), stride
    return None


def _site(node: Node, seen: Visibility) -> LayerOptions:
    a = arguments_of(node)
    return LayerOptions(a["layout"], a["scale"], a["softcap"], seen.window)


def _flow_of_batch(
    trace: Trace, sites: list[Node], behind: list[Node], is_compared: Callable[[Node], bool]
) -> Flow | None:
    """If each sequence's keys and values follow from its own inputs, whatever its row."""
    keys = [(a["k"], a["layout"].index("b")) for a in map(arguments_of, sites)]
    symbols = {x for k, dim in keys for x in sizes_of(k)[dim].free_symbols}
    if len(symbols) != 1:
        return None
    flow = Flow(trace.graph, symbols.pop())

    def is_by_row(node: Node) -> bool:
        if is_compared(node) or _is_placeholder(node):
            dims = [x for x in sizes_of(node) if x.has(flow.length)]
            return node in flow.places and dims in ([], [flow.length])
        return node in flow.links and node not in flow.positional

    is_in_cache_rows = all([*flow.places.get(k, ())] == [dim] for k, dim in keys)
    return flow if is_in_cache_rows and all(map(is_by_row, behind)) else None
