"""Tensors that are computed only if something reads them."""

import contextlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from attnfuse_inductor.eager.steps import (
    RecordedStep,
    Ref,
    Settings,
    ancestors,
    call_step,
    input_after,
    resolved,
    start_of_path,
)
from attnfuse_inductor.eager.torch_private import (
    DisableTorchFunction,
    DisableTorchFunctionSubclass,
    checkpoint_region,
    make_wrapper_subclass,
    tree_map_only,
)
from attnfuse_ops.calls.sdpa_form import copied

_PLAIN_VALUES = {int, float, bool, str, type(None), type(...), torch.dtype, torch.device}
_PLAIN_VALUES |= {torch.memory_format, torch.Size}
_METADATA = {
    *(getattr(Tensor, x).__get__ for x in ("shape", "dtype", "device", "ndim", "requires_grad")),
    *(getattr(Tensor, x).__get__ for x in ("is_cpu", "is_cuda", "is_nested", "layout")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, torch.is_floating_point),
}


class Unrecordable(Exception):
    """The call has an argument that a step can't hold."""


class Chain:
    """One product and the steps on its result, with the real tensors that they read."""

    def __init__(self, settings: Settings, first: Tensor, on_late_use: Callable[[], None]) -> None:
        self.settings, self.on_late_use = settings, on_late_use
        self.region = checkpoint_region()
        self.last = start_of_path(settings, first.shape)
        self.steps: list[RecordedStep] = []
        self.inputs: dict[int, Tensor] = {}
        # For each dropout that has drawn, a function that gives what it multiplied by.
        self.noise: dict[int, Callable[[], Tensor]] = {}
        self.is_open = True  # whether it takes more steps
        self.is_fused = False
        self._tensors: list[weakref.ref[Deferred]] = []

    def pending(self) -> list["Deferred"]:
        """Its tensors that are still held somewhere, and have not been computed."""
        return [x for ref in self._tensors if (x := ref()) is not None]

    def record(self, function: Callable[..., Any], args: Any, kwargs: Any) -> int:
        """Adds a call, and returns the index of its result."""
        args, args_key = self._frozen(args)
        values, values_key = self._frozen(tuple(kwargs.values())) if kwargs else ((), ())
        step = self.last.remember(
            (function, args_key, values_key, *kwargs),
            lambda: call_step(
                self.steps, function, args, dict(zip(kwargs, values, strict=True)), self.settings
            ),
        )
        if step is None:
            raise Unrecordable
        return self._append(step) if step.same_as is None else step.same_as

    def _append(self, step: RecordedStep) -> int:
        self.last = step
        self.steps.append(step)
        return len(self.steps) - 1

    def _frozen(self, value: Any) -> tuple[Any, Any]:
        """The value with a `Ref` for each tensor, and a key that only an equal value has."""
        kind = type(value)
        if kind in _PLAIN_VALUES:
            return value, (kind, value)
        if kind is tuple or kind is list:
            pairs = [self._frozen(x) for x in value]
            return kind([x for x, _ in pairs]), (kind, *[key for _, key in pairs])
        if kind is slice:
            bounds, key = self._frozen((value.start, value.stop, value.step))
            return slice(*bounds), (kind, key)
        if kind is Deferred:
            if value.chain is self:
                return Ref(value.position), value.position
            value = value.computed()
        if not is_plain(value):
            raise Unrecordable
        index = self._append(input_after(self.last, value, len(self.steps)))
        self.inputs[index] = value
        return Ref(index), index

    def tensor(self, index: int) -> "Deferred":
        """The tensor that stands for a step's result."""
        for tensor in self.pending():
            if tensor.position == index:
                return tensor
        step = self.steps[index]
        tensor = make_wrapper_subclass(Deferred, step.shape, step.stride, step.dtype)
        tensor.chain = self
        self._tensors.append(weakref.ref(tensor))
        return self.bind(tensor, index)

    def bind(self, tensor: "Deferred", index: int) -> "Deferred":
        tensor.position = index
        if self.steps[index].requires_grad:
            _Recomputed.apply(tensor, self, index, *self.inputs.values())
        return tensor

    def copy_inputs(self, memory: int | None = None) -> None:
        """For when their owners may write to them: all, or those in the storage at this address."""
        for index, x in self.inputs.items():
            if memory in (None, x.untyped_storage().data_ptr()):
                self.inputs[index] = self.settings.run(copied, x)

    def compute(self) -> None:
        """Gives every pending tensor its value. They go together, as some may share memory."""
        tensors, self.is_open = self.pending(), False
        # A checkpoint must not count these among its own tensors: it will not run them again.
        is_elsewhere = checkpoint_region() != self.region and self.settings.grad
        hooks = saved_tensors_hooks(Tensor.detach, lambda x: x) if is_elsewhere else None
        with DisableTorchFunction(), hooks or contextlib.nullcontext():
            values = self.settings.run(self.replay, [x.position for x in tensors], self.inputs)
        for tensor, value in zip(tensors, values, strict=True):
            tensor.chain, tensor.value = None, value
        self._tensors = []
        if self.is_fused:
            self.on_late_use()

    def replay(self, results: Sequence[int], inputs: Mapping[int, Tensor]) -> list[Tensor]:
        order = ancestors(self.steps, results)
        last_reader = {read: index for index in order for read in self.steps[index].reads}
        values = dict(inputs)
        for index in order:
            step = self.steps[index]
            if step.function is not None:
                values[index] = self._run(index, *resolved((step.args, step.kwargs), values))
            for read in {*step.reads}.difference(results):
                if last_reader[read] == index:
                    del values[read]
        return [values[index] for index in results]

    def _run(self, index: int, args: Any, kwargs: Any) -> Tensor:
        step = self.steps[index]
        assert step.function is not None
        if step.name != "dropout":
            result: Tensor = step.function(*args, **kwargs)
            return result
        if index not in self.noise:  # A second replay must drop the same elements.
            drawn = step.function(torch.ones_like(args[0]), *args[1:], **kwargs)
            self.noise[index] = lambda: drawn
        x: Tensor = args[0]
        return x * self.noise[index]().to(x.dtype).view(x.shape)


class Deferred(Tensor):
    """The result of a recorded step. Any use but a look at its shape computes it."""

    chain: Chain | None  # None once it has its value
    position: int  # of its step in the chain
    value: Tensor

    def computed(self) -> Tensor:
        if self.chain is not None:
            self.chain.compute()
        with DisableTorchFunction():
            # An `autograd.Function` that returned this tensor has given it a history of its own.
            if self.requires_grad and not self.value.requires_grad and torch.is_grad_enabled():
                unwrapped: Tensor = _Unwrapped.apply(self)
                return unwrapped
        return self.value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA and args and args[0].chain is not None:
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(Deferred, Deferred.computed, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For C++ callers. Autograd has seen the call already, through `_Recomputed`."""
        with torch.no_grad():
            args, kwargs = tree_map_only(
                Deferred, lambda x: x.computed().detach(), (args, kwargs or {})
            )
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.computed())


def reads_metadata(function: Callable[..., Any]) -> bool:
    return function in _METADATA


def is_plain(x: object) -> bool:
    if type(x) is not Tensor and type(x) is not torch.nn.Parameter:
        return False
    return x.is_cpu and x.layout is torch.strided and not x.is_nested


class _Recomputed(torch.autograd.Function):
    """Gives a deferred tensor a history, for a caller that hands it to autograd as it is."""

    @staticmethod
    def forward(ctx: Any, tensor: Deferred, chain: Chain, index: int, *inputs: Tensor) -> Tensor:
        ctx.chain, ctx.position, ctx.count = chain, index, len(inputs)
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * (3 + ctx.count)
        chain: Chain = ctx.chain
        with torch.enable_grad():  # Aliases keep apart inputs that depend on each other.
            aliases = {n: x.view_as(x) for n, x in [*chain.inputs.items()][: ctx.count]}
        (value,) = chain.settings.run(chain.replay, [ctx.position], aliases)
        wanted = [x for x in aliases.values() if x.requires_grad]
        options = {"create_graph": torch.is_grad_enabled(), "allow_unused": True}
        found = iter(torch.autograd.grad(value, wanted, grad, **options))
        return (
            None,
            None,
            None,
            *[next(found) if x.requires_grad else None for x in aliases.values()],
        )


class _Unwrapped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Deferred) -> Tensor:
        return tensor.value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
