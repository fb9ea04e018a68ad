"""What a self-attention hides, as far as that can be proved before any call."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import Parameter

from attnfuse_inductor import axes as ax
from attnfuse_inductor.axes import Axes, Axis
from attnfuse_inductor.bands import Band, Evaluator, Ramp, Unknown, uniform
from attnfuse_inductor.builder import Builder, aten
from attnfuse_inductor.calls import shape_of, value_of
from attnfuse_inductor.decoding.causality import HIDDEN
from attnfuse_inductor.effects import Effects
from attnfuse_inductor.modes import Mode
from attnfuse_inductor.sites import Refusal
from attnfuse_inductor.tokens.flow import sizes_of
from attnfuse_inductor.tokens.tracing import Trace
from attnfuse_inductor.torch_private import arguments_of

_MOST_CASES = 32


@dataclass
class Visibility:
    """An attention's masks and biases, in the terms of causal attention with one bias."""

    bias: Node | None  # the sum of them all, or None if being causal and the window say it all
    mask: Node | None  # the sum of those that don't depend on activations, and may hide keys
    window: int | None
    is_causal: bool  # proved. Otherwise each step checks it.
    has_floats: bool  # Hidden by a finite number, keys still count for a query that sees no other.


def visibilities(
    trace: Trace, sites: list[Node], activations: set[Node]
) -> tuple[dict[Node, Visibility], set[Node]]:
    """Adds the sums to the graph. Also returns the buffers whose values the proofs rely on."""
    known: dict[Any, Node] = {}
    found = {site: _summed(site, Builder(site, [], known), activations) for site in sites}
    nodes = trace.graph.nodes
    effects = Effects(trace.graph, dict.fromkeys(nodes, Mode(False, frozenset())))
    buffers = {node: x for node, x in trace.weights.items() if not isinstance(x, Parameter)}
    cases_of = functools.cache(functools.partial(_cases, effects, buffers))
    relied_on: set[Node] = set()
    for site, seen in found.items():
        if seen.mask is not None:
            cases, buffers_read = cases_of(seen.mask)
            relied_on |= buffers_read if _narrow(seen, cases) else set()
        if not seen.is_causal and (seen.mask is None or 1 in shape_of(seen.mask)[-2:]):
            raise Refusal("its attention runs in both directions: a token sees later ones", site)
    return found, relied_on


def _summed(site: Node, build: Builder, activations: set[Node]) -> Visibility:
    a = arguments_of(site)
    if any(isinstance(a[x], Node) for x in ("scale", "softcap", "window_left", "window_right")):
        raise Refusal("its attention has a scale or a window that depends on a size", site)
    q = value_of(a["q"])
    dtype = torch.promote_types(q.dtype, torch.float32)

    def add(x: Node | None, y: Node) -> Node:
        return y if x is None else build.call(aten.add.Tensor, x, y)

    def where(keep: Node, *values: Node | float) -> Node:
        number = functools.partial(build.call, aten.full.default, [], dtype=dtype, device=q.device)
        tensors = [x if isinstance(x, Node) else number(x) for x in values]
        return build.call(aten.where.self, keep, *tensors)

    mask, keep = None, a["mask"]
    for index, bias in enumerate(a["biases"]):
        if index == a["reset_after"] and mask is not None:
            mask = where(keep, mask, 0.0)
        mask = mask if bias in activations else add(mask, bias)
    if keep is not None and a["reset_after"] is None:
        mask = where(keep, mask or 0.0, -math.inf)
    elif keep is not None:  # A fill equals a bias only if it hides. NaN fails each step's check.
        mask = mask or where(keep, 0.0, 0.0)
        hides = build.call(aten.le.Scalar, mask, HIDDEN)
        mask = where(build.call(aten.logical_or.default, keep, hides), mask, math.nan)
    if mask is not None and len(shape := sizes_of(mask)) < 4:
        mask = build.reshape(mask, [sympy.Integer(1)] * (4 - len(shape)) + shape)
    total = functools.reduce(add, [x for x in a["biases"] if x in activations], mask)
    is_causal = a["causal"] or a["window_right"] == 0
    return Visibility(total, mask, a["window_left"], is_causal, bool(a["biases"]))


def _narrow(seen: Visibility, cases: list[Band]) -> bool:
    """Notes what holds in every case. Returns whether that is anything."""
    shown = []
    for case in cases:
        if not (case.uniform and case.inside <= HIDDEN):
            shown.append(next((x for x in case.readings() if x.outside <= HIDDEN), None))
    bands = [x for x in shown if x is not None and x.high == 0]
    if not bands or len(bands) < len(shown):
        return False
    seen.is_causal, lows = True, [x.low for x in bands]
    if all(low is not None and low.is_Integer and low <= 0 for low in lows):
        window = -int(min(lows))  # type: ignore[type-var, arg-type]
        seen.window = window if seen.window is None else min(window, seen.window)
    elif lows != [None]:
        return True
    if len(cases) == 1 and bands[0].inside == 0 and seen.bias is seen.mask:
        seen.bias = seen.mask = None
    return True


def _cases(
    effects: Effects, buffers: dict[Node, Tensor], mask: Node
) -> tuple[list[Band], set[Node]]:
    """Bands, one of which gives each element of the mask; or none. And the buffers that it read."""
    cases, read = list[Band](), set[Node]()
    pending: list[list[bool]] = [[]]
    while pending:
        axes, guesses = [*map(ax.new_axis, shape_of(mask))], pending.pop()
        evaluator = _Guesser(axes[-2], axes[-1], effects, buffers, guesses)
        try:
            case = evaluator.evaluate(mask, axes)
        except (Unknown, Refusal):
            return [], set()
        if not isinstance(case, Band) or len(cases) == _MOST_CASES:
            return [], set()
        cases.append(case)
        read |= evaluator.buffers_read
        made = evaluator.guesses
        pending += [[*made[:n], True] for n in range(len(guesses), len(made))]
    return cases, read


class _Guesser(Evaluator):
    """Also reads buffers, and guesses each boolean that is data, such as a padding mask."""

    def __init__(
        self,
        queries: Axis,
        keys: Axis,
        effects: Effects,
        buffers: dict[Node, Tensor],
        first_guesses: list[bool],
    ) -> None:
        super().__init__(queries, keys, effects)
        self.buffers, self.buffers_read = buffers, set[Node]()
        self.first_guesses, self.guesses = iter(first_guesses), list[bool]()

    def evaluate(self, node: Node, axes: Axes) -> Ramp | Band:
        try:
            if node in self.buffers:
                return self._buffer(node, axes)
            if node.target == aten.slice.Tensor:
                a = arguments_of(node)
                if not a["start"] and a["step"] == 1:
                    return self.evaluate(a["self"], axes)
            return super().evaluate(node, axes)
        except (Unknown, Refusal):
            if value_of(node).dtype != torch.bool:
                raise
            self.guesses.append(next(self.first_guesses, False))
            return uniform(torch.tensor(self.guesses[-1], device="cpu"))

    def _buffer(self, node: Node, axes: Axes) -> Band:
        x = self.buffers[node].detach().cpu()
        if x.numel() == 1:
            band = uniform(x.reshape(()))
        else:
            if x.dim() < 2 or [*map(self.direction, axes[-2:])] != [(1, 0), (0, 1)]:
                raise Unknown
            first = x.reshape(-1, *x.shape[-2:])[0]
            inside, outside = first[0, 0], first[0, -1]
            window = int((first[:, 0] == inside).sum()) - 1
            shown = torch.ones_like(first, dtype=torch.bool).tril_().triu_(-window)
            if not torch.equal(x, inside.where(shown, outside).expand_as(x)):
                raise Unknown
            low = sympy.Integer(-window) if window < len(first) - 1 else None
            band = Band(low, sympy.Integer(0), inside, outside)
        self.buffers_read.add(node)
        return band
