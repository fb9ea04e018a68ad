"""Turns a site's biases and fills into the op's biases, mask and window."""

import math
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.fx import Node

from attnfuse_inductor import axes as ax
from attnfuse_inductor.attention import ABSORBING, Bias, Fill, Floor, Match, Term
from attnfuse_inductor.axes import Axes, Operand
from attnfuse_inductor.bands import Band, band_of
from attnfuse_inductor.builder import Builder, aten
from attnfuse_inductor.calls import same, value_of
from attnfuse_inductor.effects import Effects
from attnfuse_inductor.sites import Refusal


@dataclass
class Window:
    """The terms that need no tensor, as bounds on `j - i`, and the ones that remain."""

    align: str
    offset: sympy.Expr
    remaining: list[Term] = field(default_factory=list)
    left: int | None = None
    right: int | None = None

    def narrow(self, low: sympy.Expr | None, high: sympy.Expr | None) -> bool:
        """Intersects with a band, if that contains the diagonal and its width is constant."""
        reach = [
            None if x is None else sign * (x - self.offset) for x, sign in ((low, -1), (high, 1))
        ]
        if not all(x is None or (x.is_Integer and x >= 0) for x in reach):
            return False
        self.left, self.right = (
            min((int(x) for x in pair if x is not None), default=None)
            for pair in zip(reach, (self.left, self.right), strict=True)
        )
        return True

    @property
    def settings(self) -> dict[str, Any]:
        if self.left is None and self.right is None:
            return {}
        right = {"causal": True} if self.right == 0 else {"window_right": self.right}
        return {"align": self.align, "window_left": self.left, **right}


def find_window(site: Match, scores: Axes, effects: Effects) -> Window:
    queries, keys = scores[2:]
    surplus = ax.extent(keys) - ax.extent(queries)
    bands = []
    for term in site.terms:
        operand = None if isinstance(term, Floor) else term[0]
        # A band is proved from the nodes that built the mask, so none holds after a write to it.
        fresh = operand and not effects.written(operand.node, operand.node, site.anchor)
        bands.append(band_of(operand, queries, keys, effects) if operand and fresh else None)

    # A large finite bias equals a mask only if every query sees a key and no other term exists.
    alone = len(site.terms) == 1 and not site.top_left_causal and surplus.is_nonnegative
    hides_below = ABSORBING if alone else -math.inf
    windows = [Window("bottom_right", surplus), Window("top_left", sympy.Integer(0))]
    if site.top_left_causal:
        windows = windows[1:]
        windows[0].right = 0
    for window in windows:
        for index, (term, band) in enumerate(zip(site.terms, bands, strict=True)):
            undone = any(map(_resets, site.terms[index + 1 :]))
            visible = None if band is None or undone else _visible(term, band, hides_below)
            if visible is None or not window.narrow(visible.low, visible.high):
                window.remaining.append(term)
    return min(windows, key=lambda window: len(window.remaining))


def _resets(term: Term) -> bool:
    """Whether the term can give a score a finite value that does not depend on the score."""
    return isinstance(term, Floor) or (isinstance(term, Fill) and term.value != -math.inf)


def _visible(term: Term, band: Band, hides_below: float) -> Band | None:
    """The band's reading in which the term keeps the inside and masks the outside, if any."""
    for reading in band.readings():
        if isinstance(term, Bias) and reading.inside == 0 and not term.factors:
            beyond = float(reading.outside)
        elif isinstance(term, Fill) and reading.inside == term.keep:
            beyond = math.inf if isinstance(term.value, Operand) else term.value
        else:
            continue
        if reading.uniform or beyond * term.weight <= hides_below:
            return reading
    return None


class Masks:
    """The op's `biases`, `mask` and `reset_after`, built term by term."""

    def __init__(self, build: Builder, terms: list[Term], scores: Axes, dtype: torch.dtype) -> None:
        self.build, self.scores = build, scores
        self.dtype = torch.promote_types(dtype, torch.float32)
        self.biases: list[Node] = []
        self.mask: Node | None = None
        self.reset_after: int | None = None

        # The op takes one mask. If a finite fill needs it, the -inf fills become biases.
        mask_is_free = not any(map(_resets, terms))
        for term in terms:
            if isinstance(term, Bias):
                self.biases.append(self._values(term))
            elif isinstance(term, Floor):
                self._reset(self._above(term.value * term.weight), term.value * term.weight)
            elif _resets(term):
                self._reset(self._keep(term), self._filler(term))
            elif mask_is_free:
                self._restrict(self._keep(term))
            else:
                self.biases.append(self._choose(self._keep(term), 0.0, -math.inf))
        self.biases = [self._keys_innermost(bias) for bias in self.biases]
        self.mask = self.mask and self._keys_innermost(self.mask)

    def _values(self, bias: Bias) -> Node:
        build = self.build
        node = build.floating(build.arrange(bias.operand, self.scores, broadcast=True), self.dtype)
        if bias.rounded_to:
            node = build.cast(node, bias.rounded_to)
        if bias.weight != 1 or bias.factors:
            node = build.cast(node, torch.promote_types(value_of(node).dtype, self.dtype))
        if bias.weight != 1:
            node = build.call(aten.mul.Tensor, node, bias.weight)
        return build.times(node, bias.factors, self.scores)

    def _filler(self, fill: Fill) -> Node | float:
        if isinstance(fill.value, Operand):
            return self._values(Bias(fill.value, fill.weight))
        return fill.value * fill.weight

    def _keep(self, fill: Fill) -> Node:
        node = self.build.arrange(fill.condition, self.scores, broadcast=True)
        node = self.build.cast(node, torch.bool)
        return node if fill.keep else self.build.call(aten.logical_not.default, node)

    def _above(self, floor: float) -> Node:
        if self.reset_after is not None:
            raise Refusal("the scores are clamped after a finite fill")
        total = self.biases[0]
        for bias in self.biases[1:]:
            total = self.build.call(aten.add.Tensor, total, bias)
        return self.build.call(aten.ge.Scalar, self.build.cast(total, self.dtype), floor)

    def _restrict(self, keep: Node) -> None:
        self.mask = (
            self.build.call(aten.logical_and.default, self.mask, keep) if self.mask else keep
        )

    def _reset(self, keep: Node, value: Node | float) -> None:
        if isinstance(value, float) and torch.finfo(self.dtype).max < abs(value) < math.inf:
            raise Refusal(f"the fill {value:g} does not fit {self.dtype}")
        if self.reset_after is None:
            self.reset_after = len(self.biases)
        late = self.biases[self.reset_after :]
        self.biases[self.reset_after :] = [self._choose(keep, bias, 0.0) for bias in late]
        self.biases.append(self._choose(keep, 0.0, value))
        self._restrict(keep)

    def _choose(self, condition: Node, *values: Node | float) -> Node:
        device = value_of(condition).device
        tensors = [
            x
            if isinstance(x, Node)
            else self.build.call(aten.full.default, [], x, dtype=self.dtype, device=device)
            for x in values
        ]
        return self.build.call(aten.where.self, condition, *tensors)

    def _keys_innermost(self, node: Node) -> Node:
        """Kernels read rows of keys. T5's bias has heads innermost: one copy serves all layers."""
        value = value_of(node)
        if same(value.shape[-1], 1) or same(value.stride(-1), 1):
            return node
        return self.build.call(aten.clone.default, node, memory_format=torch.contiguous_format)
