"""Turns recorded steps into a graph with symbolic sizes, and has the rewriter fuse that.

Steps are recorded on one call's sizes. Equal sizes become one symbol, and a size that a reshape
splits becomes the product of its parts. The graph then serves every call with the same pattern.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from attnfuse_core import Trait
from attnfuse_core.dropout import keep_mask_at
from attnfuse_inductor import axes as ax
from attnfuse_inductor.attention import Match
from attnfuse_inductor.calls import TorchCall, value_of
from attnfuse_inductor.eager.deferred import Chain
from attnfuse_inductor.eager.steps import (
    RecordedStep,
    Settings,
    ancestors,
    resolved,
    unobserved,
    with_item,
)
from attnfuse_inductor.eager.torch_private import CpuFakeMode, symbolic_size
from attnfuse_inductor.fuse import Rewrite
from attnfuse_inductor.modes import graphs_with_modes
from attnfuse_inductor.products import is_product
from attnfuse_inductor.sites import Refusal
from attnfuse_inductor.torch_private import enable_python_dispatcher
from attnfuse_ops import attention_forward, installed_backends

_RESHAPES = {"view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
_TRANSPOSES = {"transpose", "permute", "__get__"}  # The last is `mT`.
_SLOW_TRAITS = {Trait.QUADRATIC, Trait.TORCHS_KERNELS}
# Steps whose numbers follow the length, as a scale of log(length) does, would be traced forever.
_MOST_GRAPHS = 64


class _Fused(NamedTuple):
    """A fused graph. It takes the sizes and then the inputs."""

    run: Callable[..., Any]
    dropout: float


class _Variant(NamedTuple):
    pattern: str
    holds_for: Callable[[Sequence[int]], bool]
    outcome: _Fused | str


def fused(chain: Chain, product: int) -> Tensor | str:
    """The result of the chain's second product, or why it can't be fused."""
    steps, settings = chain.steps, chain.settings
    outcome, sizes, inputs, dropouts = steps[product].remember(
        fused, lambda: unobserved(settings, _plan, steps, product, settings)
    )
    if isinstance(outcome, str):
        return outcome
    if any(index in chain.noise for index in dropouts):
        return "its weights are used twice after dropout"
    tensors = [chain.inputs[index] for index in inputs]
    if steps[product].requires_grad:
        # The op saves every input for backward, and its result too. The code's steps did not.
        tensors = [x.clone() if x.is_inference() else x for x in tensors]
    out: Tensor
    out, seed, lse = outcome.run(*sizes, *tensors)
    for index in dropouts if outcome.dropout else ():
        scores = steps[index].shape.numel()
        chain.noise[index] = functools.partial(_noise, seed, lse.shape, scores, outcome.dropout)
    return out.clone() if steps[product].requires_grad else out


def _noise(seed: Tensor, rows: torch.Size, scores: int, dropout: float) -> Tensor:
    """What the op's dropout multiplied the weights by."""
    indices = [torch.arange(n, device="cpu") for n in (*rows, scores // rows.numel())]
    return keep_mask_at(indices, dropout, seed) / (1 - dropout)


def _plan(
    steps: Sequence[RecordedStep], product: int, settings: Settings
) -> tuple[_Fused | str, list[int], list[int], list[int]]:
    """The graph for these steps, the sizes and the inputs that it takes, and its dropouts."""
    path = {index: steps[index] for index in ancestors(steps, [product])}
    sizes = _Sizes(path)
    pattern = repr([(index, *_described(path, index, sizes)) for index, step in path.items()])
    variants = _variants(settings.autocast, *[step.function for step in path.values()])
    for variant in variants:
        if variant.pattern == pattern and variant.holds_for(sizes.atoms):
            outcome = variant.outcome
            break
    else:
        outcome = "its steps keep changing from call to call"
        if len(variants) < _MOST_GRAPHS:
            variants.append(_Variant(pattern, *_trace(path, sizes)))
            outcome = variants[-1].outcome
    inputs = [index for index, step in path.items() if step.function is None]
    return outcome, sizes.atoms, inputs, [n for n, step in path.items() if step.name == "dropout"]


@functools.lru_cache(maxsize=256)
def _variants(autocast: torch.dtype | None, *functions: Any) -> list[_Variant]:
    return []


class _Sizes:
    """Writes each size above 1 as a product of `atoms`, which no reshape splits."""

    def __init__(self, path: dict[int, RecordedStep]) -> None:
        self._parts: dict[int, Sequence[int]] = {}
        for step in path.values():
            if step.name in _RESHAPES:
                self._note_splits(path[step.reads[0]].shape, step.shape)
        given = [x.shape for x in path.values() if x.function is None or x.name in _RESHAPES]
        self.atoms = [*dict.fromkeys(x for n in itertools.chain(*given) for x in self._split(n))]

    def of(self, shape: Sequence[int]) -> list[list[int]]:
        """For each size, the indices of its atoms."""
        return [[self.atoms.index(atom) for atom in self._split(size)] for size in shape]

    def _split(self, size: int) -> list[int]:
        if size not in self._parts:
            return [] if size == 1 else [size]
        return [atom for part in self._parts[size] for atom in self._split(part)]

    def _note_splits(self, *shapes: Sequence[int]) -> None:
        """Cuts both shapes wherever they have come equally far."""
        before, after = ([size for size in shape if size != 1] for shape in shapes)
        while before and after:
            left, right = [before.pop(0)], [after.pop(0)]
            while math.prod(left) != math.prod(right):
                behind, rest = (
                    (left, before) if math.prod(left) < math.prod(right) else (right, after)
                )
                behind.append(rest.pop(0))
            whole, parts = sorted((left, right), key=len)
            if len(whole) == 1 < len(parts):
                self._parts.setdefault(whole[0], parts)


def _described(path: dict[int, RecordedStep], index: int, sizes: _Sizes) -> tuple[Any, ...]:
    if (step := path[index]).function is None:
        return sizes.of(step.shape), _memory_order(step), _expanded(path, index), step.dtype
    if step.name in _RESHAPES:
        return step.reads[0], sizes.of(step.shape), step.dtype
    return step.args, step.kwargs


def _expanded(path: dict[int, RecordedStep], index: int) -> list[bool]:
    """Along which axes an input repeats itself, so that one element can stand for them all.

    That element then gets all of their gradient, which suits only a column of sinks.
    """
    step = path[index]
    is_sink = any(x.name == "cat" and index in x.reads for x in path.values())
    may_shrink = is_sink or not step.requires_grad
    return [
        may_shrink and n > 1 and not gap for n, gap in zip(step.shape, step.stride, strict=True)
    ]


def _memory_order(step: RecordedStep) -> list[int]:
    """The rewriter asks only whether a bias has its keys innermost, and copies it if not."""
    order = [*range(len(step.shape))]
    is_transposed = len(order) > 1 and step.shape[-1] > 1 and step.stride[-1] > 1
    return order[::-1] if is_transposed else order


def _trace(
    path: dict[int, RecordedStep], sizes: _Sizes
) -> tuple[Callable[[Sequence[int]], bool], _Fused | str]:
    """A test of other sizes, and the graph that serves those that pass, or why there is none."""
    shape_env = ShapeEnv(duck_shape=False)
    symbols = [symbolic_size(shape_env, size, n) for n, size in enumerate(sizes.atoms)]
    outcome: _Fused | str
    try:
        with CpuFakeMode(shape_env=shape_env), enable_python_dispatcher():
            module = GraphModule(torch.nn.Module(), _graph(path, sizes, symbols))
        outcome = _rewritten(module, path)
    except Exception as error:  # The code can still run as it is written.
        outcome = f"tracing it failed with {error!r}"
    guards = shape_env.produce_guards_expression(symbols)
    return lambda x: not guards or shape_env.evaluate_guards_expression(guards, x), outcome


def _graph(path: dict[int, RecordedStep], sizes: _Sizes, symbols: list[torch.SymInt]) -> Graph:
    graph = Graph()

    def placeholder(name: str, value: Any) -> Node:
        node = graph.placeholder(name)
        node.meta["val"] = value
        return node

    def call(function: Any, *args: Any, **kwargs: Any) -> Node:
        name: str = function.__name__
        if getattr(Tensor, name, None) is function:
            node = graph.call_method(name, args, kwargs)
        else:
            node = graph.call_function(function, args, kwargs)
        node.meta["val"] = TorchCall.of(node).run(value_of)
        return node

    def shape_of(
        step: RecordedStep, atoms: Sequence[Any], times: Callable[[Any, Any], Any]
    ) -> list[Any]:
        factors = [[atoms[n] for n in size] for size in sizes.of(step.shape)]
        return [functools.reduce(times, size) if size else 1 for size in factors]

    atoms = [placeholder(f"size_{n}", symbol) for n, symbol in enumerate(symbols)]
    product = functools.partial(call, operator.mul)
    nodes: dict[int, Node] = {}
    for index, step in path.items():
        if step.function is None:
            shape, order = shape_of(step, symbols, operator.mul), _memory_order(step)
            value = torch.empty_permuted(shape, order, dtype=step.dtype, device="cpu")
            nodes[index] = placeholder(f"input_{index}", value)
    for index, step in path.items():
        if step.function is None:
            if any(expanded := _expanded(path, index)):
                one = tuple(slice(1 if each else None) for each in expanded)
                compact = call(operator.getitem, nodes[index], one)
                nodes[index] = call(Tensor.expand, compact, shape_of(step, atoms, product))
            continue
        args, kwargs = resolved((step.args, step.kwargs), nodes)
        if step.name in _RESHAPES and step.dtype == path[step.reads[0]].dtype:
            nodes[index] = call(torch.reshape, args[0], shape_of(step, atoms, product))
        elif step.function is with_item:
            call(operator.setitem, *args)
            nodes[index] = args[0]
        elif step.name == "__get__":
            nodes[index] = call(torch.transpose, args[0], -1, -2)
        elif step.name == "__getitem__":
            nodes[index] = call(operator.getitem, *args)
        else:
            nodes[index] = call(step.function, *args, **kwargs)
        if is_product(nodes[index]) or step.name in _RESHAPES:
            # torch derives these sizes by division, which it can't undo if a symbol occurs twice.
            value, shape = value_of(nodes[index]), shape_of(step, symbols, operator.mul)
            nodes[index].meta["val"] = value.as_strided(shape, value.stride())
    graph.output(nodes[max(path)])
    return graph


def _rewritten(module: GraphModule, path: dict[int, RecordedStep]) -> _Fused | str:
    ((_, modes),) = graphs_with_modes(module)
    rewrite = _ReplayableRewrite(module.graph, modes, only_if_faster=True)
    rewrite.transposes = any(step.name in _TRANSPOSES for step in path.values())
    sites = rewrite.run()
    if len(sites) != 1:
        return "it is not one softmax between two products"
    if (reason := sites[0].reason) is not None:
        return reason.partition(" (<graph>")[0]
    name = sites[0].backend
    if name is None or _SLOW_TRAITS.intersection(installed_backends()[name].SUPPORT.traits):
        return "attnfuse has no fused kernel for it"
    (op,) = module.graph.find_nodes(op="call_function", target=attention_forward)
    output = module.graph.output_node()
    with module.graph.inserting_before(output):
        lse = module.graph.call_function(operator.getitem, (op, 1))
    output.args = ((output.args[0], op.kwargs.get("seed"), lse),)
    module.recompile()
    dropout: Any = op.kwargs.get("dropout", 0.0)
    return _Fused(module.forward, dropout)


class _ReplayableRewrite(Rewrite):
    """Fuses dropout only if the weights lie as the op numbers them, so that `_noise` fits them."""

    transposes = False

    def check(self, site: Match) -> None:
        super().check(site)
        is_in_order = ax.flat(site.scores) == ax.flat([*site.groups(), site.keys])
        if site.dropout and (self.transposes or site.sinks is not None or not is_in_order):
            raise Refusal("its dropout could not be replayed for a caller that reads the weights")
