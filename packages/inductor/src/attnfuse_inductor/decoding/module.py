"""The module that `attnfuse.incremental` returns."""

import functools
import operator
import threading
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from attnfuse_core import FallbackWarning, UnsupportedError
from attnfuse_inductor import torch_private
from attnfuse_inductor.decoding.causality import NotCausal
from attnfuse_inductor.decoding.model_state import Attributes, Weights
from attnfuse_inductor.decoding.plan import DecodingPlan
from attnfuse_inductor.decoding.session import Session
from attnfuse_inductor.decoding.verified import CallKind, Rejected, VerifiedPlan
from attnfuse_inductor.tokens.tracing import Template
from attnfuse_ops import KVCache

_MOST_PLANS = 16
# Export swaps a model's weights for fakes while it runs, and keeps state of its own.
_tracing = threading.RLock()


class _Warm(NamedTuple):
    """A session, and what must stay the same for it to go on."""

    session: Session
    verified: VerifiedPlan
    attributes: Attributes
    weights: Weights
    tensors: list[Tensor]


class Incremental(Module):
    """Gives what `model` gives for the `last` tokens, and reuses the prefix that it has seen."""

    def __init__(self, model: Module, last: int, storage: torch.dtype | None) -> None:
        super().__init__()
        self.model, self.last, self.storage = model, last, storage
        self.training = model.training
        vars(self).update(_cold())

    _lock: threading.Lock
    _plans: list[VerifiedPlan]
    _warm: _Warm | None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Traces the model for this example, or raises UnsupportedError."""
        call, tensors = Template.of((args, kwargs))
        with self._lock, _tracing, torch.no_grad():
            try:
                self._add_plan(CallKind.of(call, tensors), tensors)
            except Rejected as rejected:
                if rejected.is_one_token:
                    raise ValueError("the example must have two tokens or more, got 1") from None
                raise _unsupported(rejected) from rejected.__cause__

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Under torch.compile, the step alone is compiled. The rest depends on the tokens' values.
        return self._decode(args, kwargs, torch_private.current_compiler())

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _decode(self, args: tuple[Any, ...], kwargs: dict[str, Any], compiler: Any) -> Any:
        call, tensors = Template.of((args, kwargs))
        kind, sizes = CallKind.of(call, tensors), [size for x in tensors for size in x.shape]
        with self._lock:
            if (warm := self._warm) is None or not _goes_on(warm, kind, sizes):
                with _tracing, torch.no_grad():
                    found = self._warm_up(kind, tensors, sizes)
                if not isinstance(found, _Warm):
                    return self._run_model(found, call, tensors)
                warm = found
            # An exception or an interrupt leaves no half-written cache behind.
            vars(self)["_warm"] = None
            plan, run_step = (
                warm.session.plan,
                functools.partial(torch_private.call_under, compiler),
            )
            try:
                with torch.inference_mode(), torch_private.no_autocast():
                    outputs = warm.session.run(tensors, run_step)
            except NotCausal as error:
                _warn_of_whole_run(error)
                return self._run_model(plan, call, tensors)
            warm.weights.forget_reads()
            vars(self)["_warm"] = warm
            # The caller may write to them, and they may be views of what the session keeps.
            return plan.result.filled(
                [x.detach().clone(memory_format=torch.contiguous_format) for x in outputs]
            )

    def _warm_up(
        self, kind: CallKind, tensors: list[Tensor], sizes: list[int]
    ) -> _Warm | DecodingPlan | None:
        """For a length that no trace covers, such as 1, it returns a plan for other lengths."""
        alike = [x for x in self._plans if x.kind == kind]
        for plan in (x.plan for x in alike):
            if plan.length_of(tensors) in plan.lengths_left_out:
                return plan
        now = Attributes(self.model)
        holding = [x for x in alike if x.holds_for(now)]
        verified = next((x for x in holding if x.plan.admits(sizes)), None)
        try:
            for rejected in (x for other in holding for x in other.rejected):
                if verified is None and rejected.admits and rejected.admits(sizes):
                    _warn_of_whole_run(rejected)
                    return holding[0].plan
            verified = verified or self._add_plan(kind, tensors)
        except Rejected as rejected:
            if rejected.is_one_token:
                return None
            if not holding or rejected.admits is None:
                raise _unsupported(rejected) from rejected.__cause__
            holding[0].rejected.append(rejected.with_traceback(None))
            _warn_of_whole_run(rejected)
            return holding[0].plan
        if not verified.plan.admits(sizes):
            return verified.plan

        watched, old = verified.watched_in(now), self._warm
        is_same = old and old.verified is verified and all(map(operator.is_, old.tensors, watched))
        if old and is_same and old.weights.are_unchanged():
            return old._replace(attributes=now)
        session = Session(verified.plan, verified.weights_in(now), self.last, self.storage)
        return _Warm(session, verified, now, Weights(watched), watched)

    def _add_plan(self, kind: CallKind, tensors: Sequence[Tensor]) -> VerifiedPlan:
        verified = VerifiedPlan(self.model, kind, tensors, self.last, self.storage)
        self._plans.insert(0, verified)
        if len(self._plans) > _MOST_PLANS:
            self._plans.pop()
            warnings.warn(
                f"attnfuse.incremental has traced the model over {_MOST_PLANS} times: an argument "
                "that is not a tensor, or an attribute of the model, keeps changing",
                FallbackWarning,
                stacklevel=2,
            )
        return verified

    def _run_model(self, plan: DecodingPlan | None, call: Template, tensors: list[Tensor]) -> Any:
        args, kwargs = call.filled(tensors)
        with _tracing, torch.no_grad():
            result = self.model(*args, **kwargs)
        if plan is None or plan.length_of(tensors) <= self.last:
            return result
        template, outputs = Template.of(result)
        if template != plan.result:
            raise UnsupportedError("the model returns other things at this length than at others")
        return template.filled(plan.last_tokens(outputs, tensors, self.last))

    def caches(self) -> list[KVCache]:
        """Each self-attention's, as the last call left them. They are only to be read."""
        layers = self._warm.session.layers if self._warm else []
        return [layer.cache for layer in layers if layer.cache is not None]

    def extra_repr(self) -> str:
        return f"last={self.last}, storage={self.storage}"

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle holds the model, and traces it again when it is first called."""
        return vars(self) | dict.fromkeys(_cold())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | _cold())  # type: ignore[no-untyped-call]


def _cold() -> dict[str, Any]:
    return {"_lock": threading.Lock(), "_plans": [], "_warm": None}


def _goes_on(warm: _Warm, kind: CallKind, sizes: list[int]) -> bool:
    return (
        warm.verified.kind == kind
        and warm.session.plan.admits(sizes)
        and warm.attributes.are_current()
        and warm.weights.are_unchanged()
    )


def _unsupported(rejected: Rejected) -> UnsupportedError:
    return UnsupportedError(f"can't give this model a KV cache: {rejected}")


def _warn_of_whole_run(reason: Exception) -> None:
    message = f"attnfuse.incremental runs the model on all tokens of this call: {reason}"
    warnings.warn(message, FallbackWarning, stacklevel=2)
