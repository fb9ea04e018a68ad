"""Makes a plan for one kind of call, holds it to the model, and tells when it still applies."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from attnfuse_inductor.decoding import history
from attnfuse_inductor.decoding.causality import NotCausal
from attnfuse_inductor.decoding.model_state import Attributes, Path
from attnfuse_inductor.decoding.plan import DecodingPlan, FixedLength
from attnfuse_inductor.decoding.session import Session
from attnfuse_inductor.sites import Refusal, source_of
from attnfuse_inductor.snapshot import state_restored
from attnfuse_inductor.tokens.tracing import Template, trace
from attnfuse_inductor.torch_private import no_autocast

# Export lets Python read a tensor that is a plain attribute, and leaves no sign of that.
_MOST_READ_BY_PYTHON = 4096


class CallKind(NamedTuple):
    """All about a call that a trace depends on, but for sizes."""

    call: Template
    tensors: tuple[tuple[int, torch.dtype, torch.device], ...]
    autocast: tuple[torch.dtype | None, ...]
    default_dtype: torch.dtype

    @classmethod
    def of(cls, call: Template, tensors: Sequence[Tensor]) -> "CallKind":
        devices = dict.fromkeys(x.device.type for x in tensors)
        casts = [
            torch.get_autocast_dtype(x) if torch.is_autocast_enabled(x) else None for x in devices
        ]
        described = tuple((x.dim(), x.dtype, x.device) for x in tensors)
        return cls(call, described, tuple(casts), torch.get_default_dtype())


class Rejected(Exception):
    """No plan could be made. `admits` tells other sizes at which none could be either."""

    def __init__(self, refusal: Refusal, admits: Callable[[Sequence[int]], bool] | None) -> None:
        source = refusal.source or (refusal.step and source_of(refusal.step))
        super().__init__(f"{refusal} ({source})" if source else str(refusal))
        self.admits = admits
        self.is_one_token = isinstance(refusal, FixedLength) and refusal.length == 1


class VerifiedPlan:
    """Attributes:
    rejected: What came of tracing the same model at sizes that this plan doesn't admit.
    """

    def __init__(
        self,
        model: Module,
        kind: CallKind,
        tensors: Sequence[Tensor],
        last: int,
        storage: torch.dtype | None,
    ) -> None:
        self.kind, self._attributes = kind, Attributes(model)
        self.rejected: list[Rejected] = []
        expected, self._assigned = _run(model, kind.call, tensors)
        traced = None
        try:
            traced = trace(model, kind.call, tensors)
            try:
                self.plan = DecodingPlan(traced)
            except FixedLength as refusal:
                self.plan, tensors, expected = _with_a_token_fewer(model, kind, tensors, refusal)
            with no_autocast():
                self._check_earlier_tokens_stay(tensors)
                self._check_result(tensors, expected, last)
        except Refusal as refusal:
            raise Rejected(refusal, traced.admits if traced else None) from refusal.__cause__
        if storage is not None:  # A cache raises if it can't have it.
            with no_autocast():
                Session(self.plan, self.plan.weights, last, storage).run(tensors)
        self._note_assumptions(model)

    def weights_in(self, now: Attributes) -> dict[str, Tensor]:
        return self.plan.weights | {name: now.objects[path] for name, path in self._paths.items()}

    def watched_in(self, now: Attributes) -> list[Tensor]:
        return [*self.weights_in(now).values(), *(now.objects[path] for path in self._assumed)]

    def holds_for(self, now: Attributes) -> bool:
        """Whether the model is as it was traced, but for the values of its weights."""
        before, after = self._attributes.settings, now.settings
        changed = [x for x in before.keys() | after.keys() if before.get(x) != after.get(x)]
        if not all(map(self._is_scratch, changed)):
            return False
        assumed = [(now.objects[path], was) for path, was in self._assumed.items()]
        assumed += [(self.plan.weights[name], was) for name, was in self._constants.items()]
        return all(torch.equal(x, was) for x, was in assumed)

    def _is_scratch(self, path: Path) -> bool:
        """Whether the model assigns it as it runs, as in `self.weights = p`, and never reads it."""
        is_assigned = any(path[:n] in self._assigned for n in range(len(path) + 1))
        return is_assigned and path not in self._paths.values()

    def _note_assumptions(self, model: Module) -> None:
        attributes, weights = self._attributes, self.plan.weights
        paths = {name: attributes.path_of(x) for name, x in weights.items()}
        self._paths = {name: path for name, path in paths.items() if path is not None}
        self.plan.weights = {name: x for name, x in weights.items() if name not in self._paths}
        # Export may hold another view of an attribute, which can't be told from a constant.
        unnamed = {id(x.untyped_storage()) for x in self.plan.weights.values()}
        registered = {*map(id, model.parameters()), *map(id, model.buffers())}
        assumed = {self._paths[name] for name in self.plan.relied_on & self._paths.keys()} | {
            path
            for path, x in attributes.objects.items()
            if isinstance(x, Tensor) and x.layout == torch.strided
            if id(x.untyped_storage()) in unnamed
            or (
                id(x) not in registered
                and x.numel() <= _MOST_READ_BY_PYTHON
                and not self._is_scratch(path)
            )
        }
        copies: list[Tensor] = []

        def copy_of(x: Tensor) -> Tensor:
            """Each layer often has its own buffer for the same mask."""
            twins = (y for y in copies if (y.dtype, y.device) == (x.dtype, x.device))
            if (copy := next((y for y in twins if torch.equal(x, y)), None)) is None:
                copies.append(copy := x.detach().clone())
            return copy

        self._assumed = {path: copy_of(attributes.objects[path]) for path in assumed}
        self._constants = {x: copy_of(weights[x]) for x in self.plan.relied_on - self._paths.keys()}
        attributes.forget_tensors()

    def _check_earlier_tokens_stay(self, tensors: Sequence[Tensor]) -> None:
        """If a whole value changed with each new token, nothing could ever be reused."""
        plan, length = self.plan, self.plan.length_of(tensors)
        example = Session(plan, plan.weights, 1, None)
        example.update(tensors)
        for count in (length - 1, length + 1, 2 * length + 1):
            resized = [*map(_resized, tensors, plan.token_dims, [count] * len(tensors))]
            if not plan.admits([size for x in resized for size in x.shape]):
                continue
            try:
                values = example.values | plan.values_of(resized)
                values |= plan.whole(values)
            except (IndexError, RuntimeError):  # The model can't take that many tokens.
                continue
            for name in plan.sources.keys() & plan.compared.keys():
                dims, shared = plan.compared[name], min(count, length)
                x, y = (
                    history.first_tokens(v[name], dims, shared) for v in (example.values, values)
                )
                if x.shape != y.shape or not torch.allclose(x, y, atol=1e-6):
                    reason = "its value for a token depends on the length or on later tokens"
                    raise Refusal(reason, source=plan.sources[name])

    def _check_result(self, tensors: Sequence[Tensor], expected: list[Tensor], last: int) -> None:
        """Twice: the second run finds all but its last tokens in the caches."""
        session = Session(self.plan, self.plan.weights, last, None)
        expected = self.plan.last_tokens(expected, tensors, last)
        for _ in range(2):
            try:
                outputs = session.run(tensors)
            except NotCausal as error:
                raise Refusal(str(error), source=self.plan.source_of_masks) from None
            if not all(map(_is_close, outputs, expected)):
                raise Refusal("it gives another result than its trace, as a model with state would")


def _with_a_token_fewer(
    model: Module, kind: CallKind, tensors: Sequence[Tensor], refusal: FixedLength
) -> tuple[DecodingPlan, list[Tensor], list[Tensor]]:
    """A trace that uses a table to its very end holds for that length alone. A shorter may not."""
    shorter = [_without_a_token(x, refusal.length) for x in tensors if refusal.length > 2]
    try:
        plan, (expected, _) = (
            DecodingPlan(trace(model, kind.call, shorter)),
            _run(model, kind.call, shorter),
        )
    except Exception:
        raise refusal from None
    plan.lengths_left_out.add(refusal.length)
    return plan, shorter, expected


def _run(
    model: Module, call: Template, tensors: Sequence[Tensor]
) -> tuple[list[Tensor], set[Path]]:
    """The model's outputs, and the attributes that it assigned. Those are then put back."""
    before = Attributes(model).objects
    with state_restored(model):
        for _ in range(2):  # If it keeps state in Python, the second result is not the trace's.
            args, kwargs = call.filled([x.clone() for x in tensors])
            outputs = [x.clone() for x in Template.of(model(*args, **kwargs))[1]]
        after = Attributes(model).objects
    assigned = {path for path in after.keys() & before.keys() if after[path] is not before[path]}
    # What is appended to a list changes the list.
    new = after.keys() ^ before.keys()
    return outputs, assigned | {x[:-1] if isinstance(x[-1], int) else x for x in new}


def _without_a_token(x: Tensor, length: int) -> Tensor:
    """The last dim of a batch of embeddings holds no tokens, whatever its size."""
    dims = range(x.dim() - (x.dim() == 3 and x.is_floating_point()))
    return _resized(x, tuple(dim for dim in dims if x.shape[dim] == length), length - 1)


def _resized(x: Tensor, token_dims: tuple[int, ...], count: int) -> Tensor:
    """It gets longer by starting over."""
    for dim in token_dims:
        x = x.index_select(dim, torch.arange(count, device=x.device) % x.shape[dim])
    return x


def _is_close(x: Tensor, expected: Tensor) -> Any:
    """Within far more than rounding explains, and far less than a wrong mask does."""
    if x.shape != expected.shape or not expected.is_floating_point() or not x.numel():
        return x.shape == expected.shape
    # A model may round to float32 or less on its way to a wider result.
    precision = max(torch.finfo(x.dtype).eps, torch.finfo(torch.float32).eps)
    is_finite = expected.isfinite()
    largest = expected.abs().where(is_finite, 0).max()
    return ((x - expected).abs() <= 4 * precision**0.5 * largest).where(is_finite, True).all()
