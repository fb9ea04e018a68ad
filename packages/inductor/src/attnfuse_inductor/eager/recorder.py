"""Watches a module's torch calls, and records those that may be attention."""

import functools
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from attnfuse_inductor.eager.deferred import (
    Chain,
    Deferred,
    Unrecordable,
    is_plain,
    reads_metadata,
)
from attnfuse_inductor.eager.fusion import fused
from attnfuse_inductor.eager.steps import Settings, with_item
from attnfuse_inductor.eager.torch_private import (
    DisableTorchFunction,
    checkpoint_region,
    is_transformed,
    tree_leaves,
)
from attnfuse_inductor.products import matrix_sizes

# With fewer queries or keys, as in decoding, the scores are small beside the operands.
_FEWEST_TOKENS = 16

_PRODUCTS = {
    *(torch.matmul, torch.bmm, torch.baddbmm, torch.einsum, torch.mm),
    *(Tensor.matmul, Tensor.bmm, Tensor.baddbmm, Tensor.mm, Tensor.__matmul__),
}
_SOFTMAXES = {torch.softmax, Tensor.softmax, functional.softmax}
_MAXIMA = {torch.max, torch.maximum, Tensor.max, Tensor.maximum}
# What the rewriter can read, and what code does with weights that it may never use.
_POINTWISE = "add sub mul div true_divide neg tanh exp clamp clip clamp_min masked_fill nan_to_num"
_OTHERS = """
    where cat softmax dropout sum amax mean detach clone contiguous to type type_as float
    half bfloat16 view view_as reshape flatten unflatten squeeze unsqueeze transpose permute
    __getitem__ __truediv__ __rmul__ __radd__
"""
_STEPS = {
    getattr(owner, name, None)
    for owner in (torch, Tensor, functional)
    for name in f"{_POINTWISE} {_OTHERS}".split()
}
_STEPS.add(Tensor.mT.__get__)  # type: ignore[attr-defined]
# Each takes only the shape or the dtype of the argument at this position.
_LOOKS_AT = {
    **dict.fromkeys((Tensor.expand_as, Tensor.view_as, Tensor.type_as, Tensor.to), 1),
    **dict.fromkeys((Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_tensor), 0),
    **dict.fromkeys((torch.zeros_like, torch.ones_like, torch.full_like), 0),
}
_OUT_OF_PLACE: dict[Any, Any] = {
    **{getattr(Tensor, f"{x}_"): getattr(Tensor, x) for x in _POINTWISE.split()},
    Tensor.__iadd__: Tensor.add,
    Tensor.__isub__: Tensor.sub,
    Tensor.__imul__: Tensor.mul,
    Tensor.__itruediv__: Tensor.div,
    Tensor.__setitem__: with_item,
}

_INNERMOST = ContextVar["Recorder | None"]("innermost", default=None)


def can_record() -> bool:
    """Not for a compiler, a tracer or a `torch.func` transform, which must see the code itself."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing() or is_transformed())


class Recorder(TorchFunctionMode):
    """Runs one call of a module.

    Args:
        fewest_scores: A product with a smaller result runs at once.
        on_late_use: Is called if scores or weights that were fused away have to be computed too.

    Attributes:
        fused: How many attentions it has fused.
        refusals: Why it left any others.
    """

    def __init__(self, fewest_scores: int, on_late_use: Callable[[], None]) -> None:
        super().__init__()
        self.fused = 0
        self.refusals: list[str] = []
        self._fewest_scores, self._on_late_use = fewest_scores, on_late_use
        self._chains: list[Chain] = []
        self._region = checkpoint_region()
        self._obstacle: str | None = None  # what may have cut the last chain short

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        entered = _INNERMOST.set(self)
        try:
            with self:
                result = function(*args, **kwargs)
        finally:
            _INNERMOST.reset(entered)
        for chain in self._unfinished():
            chain.is_open = False
            if chain.is_fused:  # The caller has the weights, but most callers drop them.
                chain.copy_inputs()
            else:
                chain.compute()
        return result

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # The module has called compiled code.
            return func(*args, **kwargs)
        if Deferred in kinds or func in _PRODUCTS:
            if _INNERMOST.get() is self and not reads_metadata(func) and can_record():
                try:
                    with DisableTorchFunction():
                        return self._record(func, args, kwargs)
                except Unrecordable:
                    self._note_obstacle(func, args)
        elif func in _SOFTMAXES:
            self._note_obstacle(func, args)
        elif func is functional.multi_head_attention_forward:
            with self:
                return _steps_of_multi_head_attention(*args, **kwargs)
        if self._chains and (kwargs or _writes_to_first_argument(func)):
            self._before_writing(func, args, kwargs)
        return func(*args, **kwargs)

    def _record(self, func: Any, args: Any, kwargs: Any) -> Any:
        # A checkpoint that starts inside the module will run again without the recorder.
        if "out" in kwargs or kwargs.get("inplace") or checkpoint_region() != self._region:
            raise Unrecordable
        if (n := _LOOKS_AT.get(func, len(args))) < len(args) and _chain_among(args[n : n + 1]):
            alike = torch.empty((), dtype=args[n].dtype, device="cpu").expand(args[n].shape)
            args = (*args[:n], alike, *args[n + 1 :])
            if Deferred not in map(type, (*args, *kwargs.values())):
                return func(*args, **kwargs)
        settings = Settings.now()
        chain = _chain_among((*args, *kwargs.values()))
        if chain is not None and (chain.settings != settings or not chain.is_open):
            raise Unrecordable
        if func in _PRODUCTS:
            if chain is not None and _has_softmax(chain):
                return self._finish(chain, chain.record(func, args, kwargs))
            return self._start(func, args, kwargs, settings)
        if func in _MAXIMA and len(args) == 2 and _is_constant(args[1]):
            func, args = torch.clamp_min, (args[0], args[1].item())  # The rewriter needs its value.
        if chain is not None and func in _STEPS and args:
            return chain.tensor(chain.record(func, args, kwargs))
        if chain is not None and func in _OUT_OF_PLACE:
            return _edit(chain, func, args, kwargs)
        raise Unrecordable

    def _start(self, func: Any, args: Any, kwargs: Any, settings: Settings) -> Deferred:
        equation = args[0] if func is torch.einsum else "...ij,...jk->...ik"
        operands = [x for x in _flat((*args, *kwargs.values())) if isinstance(x, Tensor)][-2:]
        if len(operands) < 2 or not all(type(x) is Deferred or is_plain(x) for x in operands):
            raise Unrecordable
        if not isinstance(equation, str):
            raise Unrecordable
        if _count_scores(equation, *[x.shape for x in operands]) < self._fewest_scores:
            raise Unrecordable
        chain = Chain(settings, operands[0], self._on_late_use)
        result = chain.tensor(chain.record(func, args, kwargs))
        self._chains = [*self._unfinished(), chain]
        self._obstacle = "its scores pass through TorchScript or C++"
        return result

    def _finish(self, chain: Chain, product: int) -> Tensor:
        result = fused(chain, product)
        if isinstance(result, str):
            self.refusals.append(result)
            self._obstacle = None
            raise Unrecordable
        chain.is_fused, self._obstacle = True, None
        self.fused += 1
        return result

    def _note_obstacle(self, func: Any, args: Any) -> None:
        """It becomes a refusal once a softmax shows that the product was attention."""
        if self._obstacle is None:
            return
        chain = _chain_among(args)
        is_late = chain is not None and _has_softmax(chain)
        if chain is not None:
            name = getattr(func, "__name__", "another step").strip("_")
            self._obstacle = f"its {'weights' if is_late else 'scores'} pass through {name}"
        if is_late or func in _SOFTMAXES:
            self.refusals.append(self._obstacle)
            self._obstacle = None

    def _unfinished(self) -> list[Chain]:
        return [chain for chain in self._chains if chain.pending()]

    def _before_writing(self, func: Any, args: Any, kwargs: Any) -> None:
        """A recorded step must see its inputs as they were when the code called it."""
        is_in_place = _writes_to_first_argument(func) or kwargs.get("inplace")
        written = args[:1] if is_in_place else kwargs.get("out")
        for x in filter(is_plain, tree_leaves(written) if written is not None else ()):
            for chain in self._unfinished():
                chain.copy_inputs(x.untyped_storage().data_ptr())


def _edit(chain: Chain, func: Any, args: Any, kwargs: Any) -> Deferred | None:
    """Records a write to a deferred tensor as a new step, for which that tensor then stands."""
    target = args[0]
    if type(target) is not Deferred or target.chain is not chain:
        raise Unrecordable
    before = chain.steps[target.position]
    if sum(chain.steps[x.position].memory == before.memory for x in chain.pending()) > 1:
        raise Unrecordable  # A view of it would have to change too.
    result = chain.tensor(chain.record(_OUT_OF_PLACE[func], args, kwargs))
    index = chain.record(Tensor.to, (result, before.dtype), {})
    if (chain.steps[index].shape, chain.steps[index].stride) != (before.shape, before.stride):
        raise Unrecordable
    del result
    chain.bind(target, index)
    return None if func is Tensor.__setitem__ else target


def _is_constant(x: Any) -> bool:
    return is_plain(x) and x.dim() == 0 and not x.requires_grad


def _has_softmax(chain: Chain) -> bool:
    return any(step.name in ("softmax", "exp") for step in chain.steps)


def _chain_among(arguments: Any) -> Chain | None:
    for x in _flat(arguments):
        if type(x) is Deferred and x.chain is not None:
            return x.chain
    return None


def _flat(arguments: Any) -> Iterator[Any]:
    for x in arguments:
        if type(x) is list or type(x) is tuple:
            yield from x
        else:
            yield x


@functools.lru_cache(maxsize=1024)
def _count_scores(equation: str, *shapes: torch.Size) -> int:
    batch, queries, keys = matrix_sizes(equation, shapes)
    return batch * queries * keys if min(queries, keys) >= _FEWEST_TOKENS else 0


@functools.lru_cache(maxsize=1024)
def _writes_to_first_argument(func: Any) -> bool:
    name = getattr(func, "__name__", "").partition(".")[0]
    if name.startswith("__"):
        return name in ("__setitem__", "__set__") or name.removeprefix("__i") != name
    return name.endswith("_")


def _without_overrides(function: Any) -> Callable[..., Any]:
    """A mode is shown one of torch's Python functions as one call. This twin shows its steps."""
    names = {**function.__globals__, "has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, None, function.__defaults__)


_steps_of_multi_head_attention = _without_overrides(functional.multi_head_attention_forward)
