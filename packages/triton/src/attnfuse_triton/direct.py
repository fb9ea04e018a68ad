"""Starts compiled kernels directly.

At every launch Triton inspects each argument to find the kernel that was compiled for it, and that
takes longer than most decoding kernels run. So launches are planned once and then repeated with
new addresses.

A planner sees only each tensor's `TensorMeta`, and its launches are cached under that metadata. So
a kernel is reused only with the integers, types and alignments that Triton compiled it for.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
import triton
from torch import Tensor
from triton.runtime import driver
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

# Triton and TMA specialise only on whether an address is a multiple of this.
ALIGNMENT = 16
_KEPT_PLANS = 1024
_KNOBS = triton.knobs.runtime


@dataclass(frozen=True)
class TensorMeta:
    """A tensor's metadata, behind the few `Tensor` methods that need no values or address."""

    position: int  # among the tensors of a `run`
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    misalignment: int

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def element_size(self) -> int:
        return self.dtype.itemsize

    def data_ptr(self) -> int:
        return self.misalignment


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]  # all of the kernel's, constants included
    options: dict[str, Any]  # the compiler's, such as num_warps

    @functools.cached_property
    def compiled(self) -> Any:
        """For the current device. The interpreter has None."""
        return self.kernel.warmup(*self.arguments, grid=self.grid, **self.options)

    def fits(self) -> bool:
        """Whether the device has the shared memory. It also loads the kernel."""
        return self.compiled is None or _loads(self.compiled)

    def starter(self) -> Callable[..., object]:
        """Takes a stream, and arguments that differ from this launch's in their addresses alone."""
        grid = (*self.grid, 1, 1)[:3]
        if (compiled := self.compiled) is None:
            return lambda stream, *arguments: self.kernel[grid](*arguments)
        hooked, unhooked = compiled[grid], functools.partial(compiled.run, *grid)
        settings = compiled.function, compiled.packed_metadata, None, None, None

        def start(stream: int, *arguments: Any) -> None:
            # Describing a launch to its hooks costs a microsecond, even when there are none.
            if _has_calls(_KNOBS.launch_enter_hook) or _has_calls(_KNOBS.launch_exit_hook):
                hooked(*arguments, stream=stream)
            else:
                unhooked(stream, *settings, *arguments)

        return start

    def takes_addresses(self) -> bool:
        """Whether its starter takes integers in place of tensors."""
        has_descriptor = any(isinstance(x, TensorDescriptor) for x in _leaves(self.arguments))
        return self.compiled is not None and not has_descriptor


def _has_calls(hook: Any) -> bool:
    """A hook is Triton's own chain of functions, unless a user has put one in its place."""
    return bool(getattr(hook, "calls", hook))


@functools.cache  # Triton would try again at each length.
def _loads(compiled: Any) -> bool:
    try:
        compiled[1, 1, 1]
    except OutOfResources:
        return False
    return True


Planner = Callable[..., Sequence[Launch]]
"""Takes a run's constants, then a `TensorMeta` or None per tensor. It must read nothing else."""

Listener = Callable[["Replay", Sequence[Tensor | None]], None]
_LISTENER = ContextVar[Listener | None]("listener", default=None)


def run(
    device: torch.device, plan: Planner, constants: Hashable, tensors: Sequence[Tensor | None]
) -> None:
    """Starts a plan's launches in order, on the device's current stream."""
    facts = [
        None if x is None else (x.dtype, x.shape, x.stride(), x.data_ptr() % ALIGNMENT)
        for x in tensors
    ]
    index = device.index if device.type == "cuda" else -1
    launches = _planned(index, plan, constants, *facts)
    if (listener := _LISTENER.get()) is not None:
        listener(launches, tensors)
    start(index, [(launches, tensors)])


def start(device_index: int, runs: Sequence[tuple["Replay", Sequence[Any]]]) -> None:
    with torch.cuda.device(device_index):
        _make_context(device_index)
        stream = None if device_index < 0 else driver.active.get_current_stream(device_index)
        for launches, operands in runs:
            launches.start(stream, operands)


def _make_context(device_index: int) -> None:
    """A new thread has none yet, and making a descriptor needs one."""
    if device_index >= 0:
        torch.cuda.set_device(device_index)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Tells the listener of each `run` on this thread."""
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


@functools.lru_cache(_KEPT_PLANS)
def _planned(device_index: int, plan: Planner, constants: Hashable, *facts: Any) -> "Replay":
    operands = [None if x is None else TensorMeta(n, *x) for n, x in enumerate(facts)]
    with torch.cuda.device(device_index):
        _make_context(device_index)
        launches = [x for x in plan(constants, *operands) if all(x.grid)]
        return Replay(device_index, launches, len(operands))


class Replay:
    """Rebuilds the arguments of some launches around real tensors, and starts the launches.

    It works on one list of values: the tensors, and then each constant, record and descriptor.
    """

    def __init__(self, device_index: int, launches: list[Launch], tensors: int) -> None:
        self.device_index = device_index
        self.takes_addresses = all(x.takes_addresses() for x in launches)
        self._tensors = tensors
        self._others: list[Any] = []
        # (slot, make, get): `values[slot] = make(get(values))`, in an order that has inputs ready.
        self._steps: list[tuple[int, Callable[[Any], Any], Callable[[Any], Any]]] = []
        self._slots: dict[int, int] = {}  # by `id`, so that a shared record is built once
        self._launches = [(x.starter(), self._getter(x.arguments)) for x in launches]

    def start(self, stream: int | None, tensors: Sequence[Tensor | int | None]) -> None:
        values = [*tensors, *self._others]
        for slot, make, get in self._steps:
            values[slot] = make(get(values))
        for start, get in self._launches:
            start(stream, *get(values))

    def _getter(self, fields: tuple[Any, ...]) -> Callable[[Any], Any]:
        first, *rest = map(self._slot, fields)
        return itemgetter(first, *rest) if rest else itemgetter(slice(first, first + 1))

    def _slot(self, value: Any) -> int:
        if isinstance(value, TensorMeta):
            return value.position
        if id(value) not in self._slots:
            slot = self._slots[id(value)] = self._tensors + len(self._others)
            self._others.append(value)
            if isinstance(value, TensorDescriptor):
                make = functools.partial(_descriptor_of, vars(value))
                self._steps.append((slot, make, itemgetter(value.base.position)))
            elif isinstance(value, tuple) and _holds_operand(value):
                make = functools.partial(tuple.__new__, type(value))
                self._steps.append((slot, make, self._getter(value)))
        return self._slots[id(value)]


def _holds_operand(record: tuple[Any, ...]) -> bool:
    return any(isinstance(x, TensorMeta | TensorDescriptor) for x in _leaves(record))


def _leaves(record: tuple[Any, ...]) -> Iterator[Any]:
    for value in record:
        yield from _leaves(value) if isinstance(value, tuple) else (value,)


def _descriptor_of(planned: dict[str, Any], base: Tensor) -> TensorDescriptor:
    descriptor = object.__new__(TensorDescriptor)  # Its constructor would check it all again.
    descriptor.__dict__ = {**planned, "base": base}
    return descriptor
