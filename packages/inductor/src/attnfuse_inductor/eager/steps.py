"""Recorded calls, and the shapes of their results.

Steps form a trie that every thread shares. Code that repeats its calls on the same shapes walks
the same path, so each shape is worked out once.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from attnfuse_inductor.eager.torch_private import CpuFakeMode, hidden_from_observers

T = TypeVar("T")

# Beyond this many kinds of first product, the oldest are forgotten.
_MOST_PATHS = 512
_MOST_BRANCHES = 64

_FAKE_MODE = CpuFakeMode()
_TRACING = threading.Lock()


@dataclass(frozen=True, slots=True)
class Ref:
    """Stands for an earlier step's result among the arguments of a later one."""

    index: int


class Settings(NamedTuple):
    """The thread's state that a call's result depends on."""

    grad: bool
    inference: bool
    autocast: torch.dtype | None

    @classmethod
    def now(cls) -> "Settings":
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        if self == self.now():
            return function(*arguments)
        with (
            torch.inference_mode(self.inference),
            torch.set_grad_enabled(self.grad),
            torch.autocast("cpu", self.autocast, enabled=self.autocast is not None),
        ):
            return function(*arguments)


@dataclass(eq=False)
class RecordedStep:
    """A call, or with no function a tensor that the calls read."""

    function: Callable[..., Any] | None
    args: Any
    kwargs: Any
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool = False
    memory: int = -1  # the index of the step whose storage this result has
    same_as: int | None = None  # if the call gives back its argument, as `x.to(x.dtype)` does
    following: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "")

    @functools.cached_property
    def reads(self) -> list[int]:
        return refs_in((self.args, self.kwargs))

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        """What comes next on this path, for the call or the tensor that `key` describes."""
        try:
            found: T = self.following[key]
        except KeyError:
            if len(self.following) >= _MOST_BRANCHES:
                self.following.clear()
            found = self.following[key] = make()
        return found


@functools.lru_cache(maxsize=_MOST_PATHS)
def start_of_path(settings: Settings, first_shape: torch.Size) -> RecordedStep:
    return RecordedStep(None, (), {}, first_shape, (), torch.float32)


def input_after(last: RecordedStep, tensor: Tensor, index: int) -> RecordedStep:
    kind = tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad
    return last.remember(kind, lambda: RecordedStep(None, (), {}, *kind, memory=index))


def call_step(
    steps: Sequence[RecordedStep],
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
    settings: Settings,
) -> RecordedStep | None:
    """None if the call gives no single float tensor on the CPU, or if it would raise."""
    try:
        return unobserved(settings, _traced_step, steps, function, args, kwargs, settings.grad)
    except Exception:  # The real call will raise its own error.
        return None


def _traced_step(
    steps: Sequence[RecordedStep], function: Callable[..., Any], args: Any, kwargs: Any, grad: bool
) -> RecordedStep | None:
    with _FAKE_MODE:
        fakes = {n: _empty_like(steps[n]) for n in refs_in((args, kwargs))}
        fake = function(*resolved(args, fakes), **resolved(kwargs, fakes))
    if not isinstance(fake, Tensor) or not (fake.is_floating_point() and fake.is_cpu):
        return None
    step = RecordedStep(
        function, args, kwargs, fake.shape, fake.stride(), fake.dtype, memory=len(steps)
    )
    is_recorded = grad and step.name != "detach"
    step.requires_grad = is_recorded and any(steps[n].requires_grad for n in step.reads)
    for n in step.reads:
        if fakes[n].untyped_storage() is fake.untyped_storage():
            step.memory = steps[n].memory
            step.same_as = n if fakes[n] is fake else None
    return step


def unobserved(settings: Settings, function: Callable[..., T], *arguments: Any) -> T:
    """Traces where no profiler, mode or checkpoint of the caller's can see it."""
    with _TRACING, hidden_from_observers():
        return settings._replace(grad=False, inference=False).run(function, *arguments)


def ancestors(steps: Sequence[RecordedStep], results: Iterable[int]) -> list[int]:
    """The indices of these steps and of all that they need, in order."""
    needed = set(results)
    for index in range(max(needed, default=-1), -1, -1):
        if index in needed:
            needed.update(steps[index].reads)
    return sorted(needed)


def resolved(arguments: Any, values: Any) -> Any:
    """The arguments with `values[index]` in place of each `Ref`."""
    return map_aggregate(arguments, lambda x: values[x.index] if isinstance(x, Ref) else x)


def refs_in(arguments: Any) -> list[int]:
    found: list[int] = []
    map_aggregate(arguments, lambda x: found.append(x.index) if isinstance(x, Ref) else None)
    return found


def with_item(x: Tensor, index: Any, value: Any) -> Tensor:
    """`x[index] = value`, as a step that leaves x alone."""
    x = x.clone()
    x[index] = value
    return x


def _empty_like(step: RecordedStep) -> Tensor:
    return torch.empty_strided(step.shape, step.stride, dtype=step.dtype, device="cpu")
