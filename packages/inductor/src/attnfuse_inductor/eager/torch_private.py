"""The private names of torch that recording needs, each with its reason."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.utils._python_dispatch import _disable_current_modes

# torch's own walk over nested arguments.
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

# Inside these, a call goes past every override of torch's functions, or past those of subclasses.
DisableTorchFunction = torch._C.DisableTorchFunction
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass


_CPU = torch.device("cpu")


def make_wrapper_subclass(kind: Any, shape: Any, stride: Any, dtype: torch.dtype) -> Any:
    """A CPU tensor of that class, with no memory."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, stride, dtype=dtype, device=_CPU)


def is_transformed() -> bool:
    """Whether this thread is inside `torch.func`, forward-mode autograd or `make_fx`."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )


def checkpoint_region() -> object:
    """It changes where a checkpoint starts: one kind sets hooks, and one ends forward mode."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks
    return hooks(True), torch._C._is_fwd_grad_enabled()


class CpuFakeMode(FakeTensorMode):
    """Gives the shape and dtype of a call's result, under autocast too, without running it."""

    def __init__(self, shape_env: Any = None) -> None:
        super().__init__(shape_env=shape_env)
        self.cache_enabled = False  # It would keep an entry for each shape that it ever sees.

    @property
    def avoid_device_init(self) -> bool:
        """If True, torch 2.11 installs a stand-in for CUDA that is freed with the thread."""
        return False


@contextlib.contextmanager
def hidden_from_observers() -> Iterator[None]:
    """Neither a profiler nor a mode sees the calls inside."""
    torch.autograd._enable_record_function(False)
    try:
        with _disable_current_modes(), DisableTorchFunction():
            yield
    finally:
        torch.autograd._enable_record_function(True)


def symbolic_size(shape_env: Any, size: int, number: int) -> torch.SymInt:
    """A new symbol for a size above 1. torch's public ways to make one need a whole trace."""
    from torch._dynamo.source import LocalSource  # It takes a second to import.

    source = LocalSource(f"size_{number}")
    symbol = shape_env.create_symbol(size, source, dynamic_dim=DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(symbol, hint=size, source=source)
