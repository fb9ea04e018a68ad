"""One plan at work on one set of weights: its caches, and the inputs that filled them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse_inductor.decoding import causality, history
from attnfuse_inductor.decoding.causality import NotCausal, StepMask
from attnfuse_inductor.decoding.layers import Layer, running_layers
from attnfuse_inductor.decoding.plan import DecodingPlan

# A prompt goes in pieces if it has a bias, which would otherwise be square.
_CHUNK = 512

Runner = Callable[[Callable[..., Any], Sequence[Any]], Any]


def _call(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    return function(*arguments)


class Session:
    """After an exception it is in no known state, and must be dropped."""

    def __init__(
        self, plan: DecodingPlan, weights: dict[str, Tensor], last: int, storage: torch.dtype | None
    ) -> None:
        self.plan, self.last, self.storage = plan, last, storage
        self.values: dict[str, Any] = dict(weights)
        self.tail = max(last if any(plan.outputs) else 1, plan.tail)
        self.length = 0
        self.layers: list[Layer] = []
        self.blind: Tensor | None = None
        self.context = [name for name in plan.fixed.inputs if name not in weights]
        self.seen: dict[str, Any] = {}  # copies, as the caller may write to its tensors

    def run(self, tensors: Sequence[Tensor], run_step: Runner = _call) -> list[Tensor]:
        plan, values = self.plan, self.values
        length = plan.length_of(tensors)
        kept = self.update(tensors)
        start = self._rewind(max(0, min(self.length, length - self.tail)), kept)
        self.seen = {
            name: self.seen[name] if name in kept else _copy(values[name])
            for name in (*self.context, *plan.compared)
        }

        first_of_tail = max(0, length - self.tail)
        stops = range(start + _CHUNK, first_of_tail, _CHUNK) if plan.has_biases else ()
        token = running_layers.set(self.layers)
        try:
            for end in (*stops, length):
                tail, shown = max(start, end - self.tail), max(start, end - self.last)
                values.update(start=start, tail=tail, shown=shown, end=end)
                # A prompt gains little from a compiler, and would need graphs of its own.
                run = run_step if end - start == self.tail else _call
                outputs, masks = run(plan.step.function, plan.step.arguments(values))
                if plan.has_biases:
                    self._check(masks, start, end)
                start = end
        finally:
            running_layers.reset(token)
        if self.blind is not None and self.blind[:, first_of_tail:].any():
            raise NotCausal("a token that it must return is hidden from itself")
        self.length = length
        return list(outputs)

    def update(self, tensors: Sequence[Tensor]) -> set[str]:
        """Computes all but the step. Returns the names of the context that is as it was."""
        plan, values, seen = self.plan, self.values, self.seen
        values |= plan.values_of(tensors)
        kept = {x for x in self.context if seen and history.is_same(seen[x], values[x])}
        if not seen or len(kept) < len(self.context):
            # From copies, since a result may be a view of an input.
            values |= plan.fixed(values | {x: _copy(values[x]) for x in self.context})
        values |= plan.whole(values)
        return kept

    def _rewind(self, most: int, kept: set[str]) -> int:
        """Leaves the caches with what this call can reuse, and returns how many tokens that is."""
        plan, values = self.plan, self.values
        changed = {name: dims for name, dims in plan.compared.items() if name not in kept}
        start = most and history.common_prefix(self.seen, values, changed, most)
        if start < most and plan.batch_strides:
            start = self._reorder(start, most)
        if not start or (start < self.length and not all(x.shorten(start) for x in self.layers)):
            self.layers = [Layer(site, self.storage, self.tail) for site in plan.sites]
            start, self.blind = 0, None
        return start

    def _reorder(self, start: int, most: int) -> int:
        """Moves sequences to other rows, as beams do, if more tokens can be reused that way."""
        compared, strides = self.plan.compared, self.plan.batch_strides or []
        parents = history.likely_parents(self.seen, self.values, compared, most)
        if parents is None or (self.blind is not None and len(self.blind) != len(parents)):
            return start
        moved = history.reordered(self.seen, compared, parents)
        if (longer := history.common_prefix(moved, self.values, compared, most)) <= start:
            return start
        for layer, stride in zip(self.layers, strides, strict=True):
            layer.reorder(parents, stride)
        self.blind = None if self.blind is None else self.blind[parents]
        return longer

    def _check(self, parts: Sequence[Sequence[Any]], start: int, end: int) -> None:
        sites = zip(parts, self.plan.sites, strict=True)
        # Layers often share a mask.
        masks = [
            *{(id(x), id(y), s.window): StepMask(x, y, s.window) for (x, y), s in sites}.values()
        ]
        causality.check_future_is_hidden(masks, start)
        self.blind = causality.blind_tokens(masks, self.blind, start, end)


def _copy(x: Any) -> Any:
    return x.clone() if isinstance(x, Tensor) else x
