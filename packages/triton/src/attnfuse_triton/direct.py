"""Starts compiled kernels directly.

At every launch Triton inspects each argument to find the kernel that was compiled for it, and that
takes longer than most decoding kernels run. So launches are planned once and then repeated with
new addresses.

A plan never sees a tensor, only an `Operand`, and it is kept under all that those can tell. So a
kernel is only ever reused with the very integers, types and alignments that Triton chose it for.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

# Of an address, Triton and the copy engine ask only whether it is a multiple of this.
ALIGNMENT = 16
_KEPT_PLANS = 1024


@dataclass(frozen=True)
class Operand:
    """Stands for a tensor, with the few of its methods that need neither values nor an address."""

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
        """Takes arguments that differ from this launch's in their addresses alone."""
        return (self.compiled or self.kernel)[(*self.grid, 1, 1)[:3]]


@functools.cache  # Triton would try again at each length.
def _loads(compiled: Any) -> bool:
    try:
        compiled[1, 1, 1]
    except OutOfResources:
        return False
    return True


Plan = Callable[..., Sequence[Launch]]
"""From a run's constants, and then an `Operand` or None for each tensor. It reads nothing else."""


def run(
    device: torch.device, plan: Plan, constants: Hashable, tensors: Sequence[Tensor | None]
) -> None:
    """Starts a plan's launches in order, on the device's current stream."""
    facts = [
        None if x is None else (x.dtype, x.shape, x.stride(), x.data_ptr() % ALIGNMENT)
        for x in tensors
    ]
    index = device.index if device.type == "cuda" else -1
    with torch.cuda.device(index):
        if index >= 0:  # A new thread has no context yet, and making a descriptor needs one.
            torch.cuda.set_device(index)
        for start, bind in _planned(index, plan, constants, *facts):
            start(*bind(tensors))


_Binder = Callable[[Sequence[Tensor | None]], Any]


@functools.lru_cache(_KEPT_PLANS)
def _planned(
    device_index: int, plan: Plan, constants: Hashable, *facts: Any
) -> list[tuple[Callable[..., object], Any]]:
    operands = [None if x is None else Operand(n, *x) for n, x in enumerate(facts)]
    launches = [launch for launch in plan(constants, *operands) if all(launch.grid)]
    return [(x.starter(), _binder(x.arguments)) for x in launches]


def _binder(argument: Any) -> _Binder | None:
    """What rebuilds an argument around real tensors, or None if it holds no operand."""
    if isinstance(argument, Operand):
        return itemgetter(argument.position)
    if isinstance(argument, TensorDescriptor):
        return _descriptor_binder(argument)
    return _record_binder(argument) if isinstance(argument, tuple) else None


def _record_binder(record: tuple[Any, ...]) -> _Binder | None:
    binders = [(n, bind) for n, field in enumerate(record) if (bind := _binder(field))]
    kind, new = type(record), tuple.__new__

    def bind_record(tensors: Sequence[Tensor | None]) -> tuple[Any, ...]:
        fields = [*record]
        for n, bind in binders:
            fields[n] = bind(tensors)
        return new(kind, fields)

    return bind_record if binders else None


def _descriptor_binder(planned: TensorDescriptor) -> _Binder:
    fields, position = vars(planned), planned.base.position

    def bind_descriptor(tensors: Sequence[Tensor | None]) -> TensorDescriptor:
        descriptor = object.__new__(TensorDescriptor)  # Its constructor would check it all again.
        descriptor.__dict__ = {**fields, "base": tensors[position]}
        return descriptor

    return bind_descriptor
