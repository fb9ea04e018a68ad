"""Traces a model once for each kind of call, and checks each trace against the model itself."""

import pickle
import random
import sys
from collections import UserDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from attnfuse_inductor.decoding.model_state import Attributes
from attnfuse_inductor.sites import Refusal, source_of
from attnfuse_inductor.snapshot import state_restored
from attnfuse_inductor.tokens import rules
from attnfuse_inductor.tokens.tracing import Template, trace
from attnfuse_inductor.unpadding.program import Program
from attnfuse_inductor.unpadding.watch import Watched

# A trace takes seconds, so a model whose calls keep changing must not be traced for ever.
_MOST_TRACES = 16


@dataclass
class _Call:
    template: Template
    tensors: list[Tensor]
    mask: int  # its index among the tensors
    real: Tensor


class _Traced:
    """It holds none of the model's tensors, and finds them by their paths for each call."""

    def __init__(
        self, model: Module, forward: Callable[..., Any], state: Attributes, call: _Call
    ) -> None:
        watched = Watched(model, forward, call.mask, call.tensors)
        with state_restored(model):
            # After this run, what the model sets up on first use no longer counts as a change.
            args, kwargs = call.template.filled([x.clone() for x in call.tensors])
            generators = _python_generators()
            with torch.no_grad():
                template, expected = Template.of(forward(*args, **kwargs))
            if generators != _python_generators():
                raise Refusal("it draws random numbers outside torch, which a trace would fix")
            template.check("results")
            traced = trace(watched, call.template, call.tensors, torch.is_grad_enabled())
        self.admits, self.result, self.notes = traced.admits, traced.result, watched.notes
        self.paths = {n: path for n, x in traced.weights.items() if (path := state.path_of(x))}
        self.constants = {n: x for n, x in traced.weights.items() if n not in self.paths}
        if any(isinstance(x, Parameter) or x.requires_grad for x in self.constants.values()):
            raise Refusal("it uses a parameter that it does not hold")
        is_random = any(map(rules.is_random, traced.graph.nodes))
        self.program = Program(traced, traced.inputs[call.mask])
        if not is_random:
            with torch.no_grad():
                outputs = self.run(state, call)
            if template != self.result or not all(map(_is_close, outputs, expected)):
                raise Refusal("it gives another result than its trace")

    def run(self, state: Attributes, call: _Call) -> list[Tensor]:
        weights = {node: state.objects[path] for node, path in self.paths.items()}
        checkpoints = self.notes.checkpoints and torch.is_grad_enabled()
        return self.program(weights | self.constants, call.tensors, call.real, checkpoints)


@dataclass
class _Kind:
    key: Any
    traces: list[_Traced] = field(default_factory=list)  # Each admits other sizes.
    refusal: str | None = None


class Programs:
    """Runs `forward`, which is that of `model`, on real tokens only."""

    def __init__(self, model: Module, forward: Callable[..., Any]) -> None:
        self._model, self._forward = model, forward
        self._state = Attributes(model)
        self._kinds: list[_Kind] = []
        self._traces_left = _MOST_TRACES

    def __call__(
        self, args: Sequence[Any], kwargs: dict[str, Any], mask: Tensor, real: Tensor
    ) -> Any:
        """`mask` is among the arguments, and `real` has its shape.

        Raises:
            Refusal: If the result might differ from the model's. The call then had no effect.
        """
        # A tokenizer's result is a `UserDict`, whose tensors a template would not find.
        plain = tuple(dict(x) if isinstance(x, UserDict) else x for x in args)
        template, tensors = Template.of((plain, kwargs))
        template.check("arguments")
        index = next((n for n, x in enumerate(tensors) if x is mask), None)
        if index is None:
            raise Refusal("its mask is in a container that can't be traced")
        if not real.any():
            raise Refusal("its batch has no real token")
        call = _Call(template, tensors, index, real)
        if not self._state.are_current():
            self._state = Attributes(self._model)
        traced = self._traced_for(call)
        result = traced.result.filled(traced.run(self._state, call))
        if traced.notes.returned is None:
            return result
        filled = args[traced.notes.returned]
        filled.clear()
        filled.update(result)
        return filled

    def _traced_for(self, call: _Call) -> _Traced:
        key = (
            call.template,
            torch.is_grad_enabled(),
            [(x.dtype, x.device, x.requires_grad, [n > 1 for n in x.shape]) for x in call.tensors],
            # `to` and `requires_grad_` change these, and leave each parameter the same object.
            [(x.dtype, x.device, x.requires_grad, x.shape) for x in self._model.parameters()],
            self._state.settings,
        )
        kind = next((x for x in self._kinds if x.key == key), None) or _Kind(key)
        kind.key = key  # Next time its settings are the same object, which is quick to compare.
        sizes = [n for x in call.tensors for n in x.shape]
        if traced := next((x for x in kind.traces if x.admits(sizes)), None):
            return traced
        if kind.refusal:
            raise Refusal(kind.refusal)
        if not self._traces_left:
            raise Refusal(f"it has been traced for {_MOST_TRACES} other kinds of call")
        try:
            kind.traces.append(_Traced(self._model, self._forward, self._state, call))
        except Refusal as refusal:
            kind.refusal = _described(refusal)
        self._traces_left -= 1
        if not any(x is kind for x in self._kinds):
            self._kinds.append(kind)
        if kind.refusal:
            raise Refusal(kind.refusal)
        return kind.traces[-1]


def _python_generators() -> bytes:
    numpy = sys.modules.get("numpy")
    return pickle.dumps((random.getstate(), numpy and numpy.random.get_state()))


def _described(refusal: Refusal) -> str:
    source = refusal.source or (refusal.step and source_of(refusal.step))
    return f"{refusal} ({source})" if source else str(refusal)


def _is_close(output: Tensor, expected: Tensor) -> bool:
    """Wherever the output is not zero, as it is for padding."""
    if output.shape != expected.shape or not output.is_floating_point() or not output.numel():
        return output.shape == expected.shape
    largest = expected.nan_to_num(0, 0, 0).abs().max().item()
    tolerance = torch.finfo(output.dtype).eps ** 0.5 * max(largest, 1)
    is_close = output.isclose(expected, rtol=0, atol=tolerance, equal_nan=True)
    return bool((is_close | (output == 0)).all())
