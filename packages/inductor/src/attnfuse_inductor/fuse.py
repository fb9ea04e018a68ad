"""The pass: finds each site, proves it, adds the op, and only then erases the old code."""

import itertools
import warnings
from typing import Any

from torch.fx import Graph, GraphModule, Node

from attnfuse_inductor import axes as ax
from attnfuse_inductor.attention import Match
from attnfuse_inductor.builder import Builder, all_or_nothing
from attnfuse_inductor.calls import FLOATS, TorchCall, is_plain_tensor, is_tensor, same, value_of
from attnfuse_inductor.composites import inline_composites, is_composite
from attnfuse_inductor.describe import backend_of, shapes_as_written, shapes_of
from attnfuse_inductor.edits import respell_assignments
from attnfuse_inductor.effects import Effects, follow_in_place_results, is_pure, storage_of
from attnfuse_inductor.emit import emit
from attnfuse_inductor.matcher import match
from attnfuse_inductor.modes import Mode, graphs_with_modes
from attnfuse_inductor.payoff import check_payoff
from attnfuse_inductor.products import operands_of
from attnfuse_inductor.sdpa import check_has_own_kernels, is_sdpa, match_sdpa
from attnfuse_inductor.search import Softmax, reads_only_metadata
from attnfuse_inductor.sites import RETURNED, Refusal, Report, Shapes, Site, source_of
from attnfuse_inductor.torch_private import is_erased


def rewrite(root: GraphModule, only_if_faster: bool = True) -> Report:
    sites: list[Site] = []
    for module, modes in graphs_with_modes(root):
        if any(map(_may_be_site, module.graph.nodes)):
            sites += Rewrite(module.graph, modes, only_if_faster).run()
            module.recompile()
    return Report(tuple(sites))


def _may_be_site(node: Node) -> bool:
    if TorchCall.of(node).name == "softmax" and value_of(node) is None:
        raise ValueError("graph_module has no traced shapes: take it from Dynamo or torch.export")
    return is_sdpa(node) or is_composite(node) or Softmax.at(node) is not None


class Rewrite:
    def __init__(self, graph: Graph, modes: dict[Node, Mode], only_if_faster: bool) -> None:
        inline_composites(modes)
        respell_assignments(modes)
        follow_in_place_results(graph)
        self.graph, self.only_if_faster = graph, only_if_faster
        self.effects = Effects(graph, modes)
        self.replacements: dict[Node, Node] = {}
        self.absorbed: set[Node] = set()
        # What the last site built, for the next to use: layers often share their masks.
        self.known: dict[Any, Node] = {}
        self.known_at: Node | None = None

    def run(self) -> list[Site]:
        sites = [self._visit(node) for node in [*filter(_may_be_site, self.graph.nodes)]]
        for old, new in self.replacements.items():
            old.replace_all_uses_with(new)
        for node in sorted(self.absorbed, key=self.effects.position.__getitem__, reverse=True):
            _erase(node)
        for old, new in self.replacements.items():
            new.name = old.name  # An exported program knows its outputs by name.
        return [site for site in sites if site is not None]

    def _visit(self, node: Node) -> Site | None:
        try:
            return self._try_routes(node)
        except Exception as error:  # The graph is still whole, so the compile can go on.
            site = Site(source_of(node), reason=f"the rewriter failed with {error!r}")
            warnings.warn(f"attnfuse: {site}", RuntimeWarning, stacklevel=1)
            return site

    def _try_routes(self, node: Node) -> Site | None:
        softmax = Softmax.at(node)
        routes: list[Any] = [None]
        if softmax is not None:
            routes = [
                *itertools.product(softmax.paths_from_products(), softmax.paths_to_products())
            ]
        left = []
        for route in routes:
            shapes = shapes_as_written(_inputs(node, route))
            try:
                if is_composite(node):
                    raise Refusal(f"it is inside torch's {TorchCall.of(node).name}")
                self._check_calls([node] if softmax is None else [*route[0], *route[1]])
                if softmax is None:
                    if self.only_if_faster:
                        check_has_own_kernels(node)
                    site = match_sdpa(node, self.effects)
                else:
                    site = match(route[0], softmax, route[1], self.effects)
                shapes = shapes_of(site)
                self.check(site)
                if self.only_if_faster:
                    check_payoff(site)
                self._absorb_views_of_result(site)
                features, backend = self._replace(site)
                return Site(source_of(node), features, shapes=shapes, backend=backend)
            except Refusal as refusal:
                left.append(_unfused_site(node, refusal, shapes))
        return left[0] if left else None

    def _check_calls(self, nodes: list[Node]) -> None:
        """What must hold before the matcher can trust their shapes."""
        if any(self.effects.mode[node].transformed for node in nodes):
            raise Refusal("it is inside a torch.func transform")
        touched = [x for node in nodes for x in (node, *node.all_input_nodes)]
        for node in filter(is_tensor, touched):
            value = value_of(node)
            if not is_plain_tensor(node):
                kind = "nested tensor" if value.is_nested else type(value).__name__
                raise Refusal(f"it works on a {kind}")
            if same(value.numel(), 0):
                raise Refusal("one of its tensors is empty")
            if step := self.effects.reshaped(node):
                raise Refusal("one of its tensors is reshaped in place", step)

    def check(self, site: Match) -> None:
        inside, effects = set(site.nodes), self.effects
        if inside & self.absorbed:
            raise Refusal("it shares a product with another attention")
        for node in site.nodes:
            if node.kwargs.get("out") is not None:
                raise Refusal("a step writes its result into another tensor", node)
            if effects.mode[node].grad != effects.mode[site.nodes[0]].grad:
                raise Refusal("gradients are switched on or off part of the way", node)
        if site.dtype not in FLOATS:
            raise Refusal(f"it is computed in {site.dtype}")
        if inside & {operand.node for operand in site.operands()}:
            raise Refusal("the scores or probabilities are used twice")
        for node in site.nodes[:-1]:
            if outside := [user for user in self._readers(node) if user not in inside]:
                if self._is_returned(outside[0]):
                    raise Refusal(RETURNED, node)
                use = TorchCall.of(outside[0]).spelling or "another step"
                raise Refusal(f"the scores or probabilities are also used by {use}", outside[0])

    def _is_returned(self, user: Node) -> bool:
        """Whether it is the graph's output, or a copy that only goes there."""
        is_copy = TorchCall.of(user).name == "clone"
        return user.op == "output" or (is_copy and all(map(self._is_returned, self._readers(user))))

    def _readers(self, node: Node) -> list[Node]:
        live = (user for user in node.users if user in self.effects.live)
        return [user for user in live if not reads_only_metadata(user, node)]

    def _absorb_views_of_result(self, site: Match) -> None:
        """Follows the result to its first copy, so the op can write that layout at once."""
        (node, axes), views, effects = site.result, [], self.effects
        while len(readers := self._readers(node)) == 1:
            call = TorchCall.of(readers[0])
            if call.input is not node or not ax.is_view(call) or call.name == "cast":
                return
            if effects.mode[call.node] != effects.mode[node] or effects.reshaped(call.node):
                return
            try:
                node, axes = call.node, ax.after_view(call, axes)
            except Refusal:
                return
            views.append(node)
            if storage_of(node) != storage_of(call.input):
                site.result = ax.Operand(node, axes)
                site.nodes += views
                return

    def _replace(self, site: Match) -> tuple[tuple[str, ...], str | None]:
        """Returns the site's features, and its backend."""
        known = dict(self.known) if self._can_share(site) else {}
        with all_or_nothing() as created:
            op, result, features = emit(site, Builder(site.anchor, created, known), self.effects)
            trains = value_of(site.anchor).requires_grad
            backend = backend_of(op, lambda x: trains and self._wants_gradient(x))
            # Other code may still ask an absorbed tensor for its shape.
            stand_ins = {
                node: Builder(node, created, {}).stand_in(node)
                for node in site.nodes[:-1]
                if is_tensor(node) and any(reads_only_metadata(user, node) for user in node.users)
            }
        for node, stand_in in stand_ins.items():
            for user in [user for user in node.users if reads_only_metadata(user, node)]:
                user.replace_input_with(node, stand_in)
        self.replacements[site.result.node] = result
        self.absorbed.update(site.nodes)
        self.known, self.known_at = known, site.anchor
        return features, backend

    def _wants_gradient(self, node: Node) -> bool:
        """New nodes are traced without gradients, so for those it asks their inputs."""
        if not is_tensor(node) or not value_of(node).is_floating_point():
            return False
        if node in self.effects.position:
            return bool(value_of(node).requires_grad)
        return any(map(self._wants_gradient, node.all_input_nodes))

    def _can_share(self, site: Match) -> bool:
        """Whether what was built for earlier sites comes before this one, and still holds."""
        last, effects = self.known_at, self.effects
        if last is None or effects.position[last] > effects.position[site.anchor]:
            return False
        sources = {x for node in self.known.values() for x in node.all_input_nodes}
        changed = any(effects.written(x, last, site.anchor) for x in sources)
        return not changed and effects.mode[last] == effects.mode[site.anchor]


def _inputs(node: Node, route: tuple[list[Node], list[Node]] | None) -> list[Any]:
    """What the code has for q, k and v, before anything about them is proved."""
    if route is None:
        call = TorchCall.of(node)
        return [call.arg(n, name) for n, name in enumerate(("query", "key", "value"))]
    above, below = route
    return operands_of(above[0]) + [x for x in operands_of(below[-1]) if x not in below]


def _unfused_site(node: Node, refusal: Refusal, shapes: Shapes) -> Site:
    source, fault = source_of(node), source_of(refusal.step or node)
    reason = f"{refusal} ({fault})" if refusal.step else str(refusal)
    return Site(source, reason=reason, shapes=shapes, fault=fault)


def _erase(node: Node) -> None:
    """Erases the node, its dead users, and whatever was computed for them alone."""
    while node.users:
        _erase(next(iter(node.users)))
    if is_erased(node):
        return
    sources = node.all_input_nodes
    node.graph.erase_node(node)
    for source in sources:
        if not source.users and is_pure(source):
            _erase(source)
