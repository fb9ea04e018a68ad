"""The private names of torch that sparse masks need, each with its reason."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._library.fake_impl import allocate_size
from torch._subclasses.fake_tensor import FakeTensorMode  # It knows shapes and dtypes on a CPU.
from torch.utils._python_dispatch import _disable_current_modes

__all__ = ["FakeTensorMode"]

# A subclass with a shape and a dtype but no memory. Every op on it reaches `__torch_dispatch__`.
without_memory: Any = Tensor._make_wrapper_subclass
# For a subclass that leaves torch's Python functions to a mode.
no_torch_function: Any = torch._C._disabled_torch_function_impl


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides a computation from every mode and transform, which nothing public can suspend."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch._C._DisableFuncTorch():
        yield


@contextlib.contextmanager
def outside_jit_trace() -> Iterator[None]:
    """Under `torch.jit.trace`, even a tensor's sizes are tensors."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def size_from_data(least: int) -> Any:
    """For a fake. The public `new_dynamic_size` breaks the graph, unless under `fullgraph=True`."""
    context = torch.library.get_ctx()
    if context._shape_env is None:
        return context.new_dynamic_size(min=least)  # It raises torch's own error.
    return allocate_size(context._shape_env, least)
