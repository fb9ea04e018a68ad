"""The private names of torch that masks and the tracing of functions need, each with its reason."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._library.fake_impl import allocate_size
from torch._subclasses.fake_tensor import FakeTensorMode  # It knows shapes and dtypes on a CPU.
from torch.utils._python_dispatch import _disable_current_modes

from attnfuse_core import UnsupportedError
from attnfuse_ops.torch_private import run_while_tracing

__all__ = ["FakeTensorMode"]

# A tensor with a dtype, a shape and a device but no memory. No mode or tracer sees it being made.
hollow_tensor: Any = Tensor._make_wrapper_subclass
# For a subclass that leaves torch's Python functions to a mode.
no_torch_function: Any = torch._C._disabled_torch_function_impl

_Key = torch._C.DispatchKey
_ROUTINE_KEYS = torch._C.DispatchKeySet(_Key.BackendSelect).add(_Key.ADInplaceOrView)
_AUTOCAST_KEYS = torch._C.DispatchKeySet(_Key.AutocastCPU).add(_Key.AutocastCUDA)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Hides ops from every mode, transform, tracer and autocast. Nothing public suspends those."""
    only_keys = torch._C._ForceDispatchKeyGuard(_ROUTINE_KEYS, _AUTOCAST_KEYS)
    with torch._C.DisableTorchFunction(), _disable_current_modes(), only_keys:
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


def is_dynamo_imported() -> bool:
    """`not_traced` would import it at the first call, which takes a second."""
    return "torch._dynamo" in sys.modules


def allow_modes_in_checkpoint(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it. Dynamo takes entering a mode for a side effect, even if the mode is left again."""
    from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer

    return _disable_side_effect_safety_checks_for_current_subtracer(function, *arguments)


@run_while_tracing
def have_dynamo_dispatch_everything(subclass: type) -> None:
    """Dynamo traces a few calls without `__torch_function__`. This fixes that for one subclass.

    They are `abs(x)`, `+x` and `pow(x, y)` in torch 2.14, and functions such as `torch.relu_(x)`.
    It also keeps only the forward of an `autograd.Function`, here and under `torch.vmap` alike.
    """
    _patch_dynamo(subclass)


@functools.cache
def _patch_dynamo(subclass: type) -> None:
    from torch._dynamo.variables.lists import BaseListVariable
    from torch._dynamo.variables.misc import AutogradFunctionVariable
    from torch._dynamo.variables.torch import TorchInGraphFunctionVariable as Function
    from torch._dynamo.variables.torch_function import TensorWithTFOverrideVariable as Variable

    def is_ours(x: Any) -> bool:
        if isinstance(x, BaseListVariable):
            return any(map(is_ours, x.items))
        return isinstance(x, Variable) and x.class_type is subclass

    def patch(owner: type, name: str, replacement: Callable[..., Any]) -> None:
        """The replacement returns None for what it leaves to Dynamo."""
        if (original := getattr(owner, name, None)) is None:
            return

        def method(*args: Any, **kwargs: Any) -> Any:
            result = replacement(*args, **kwargs)
            return original(*args, **kwargs) if result is None else result

        setattr(owner, name, method)

    def call(x: Any, tx: Any, method: str, *others: Any) -> Any:
        return x.call_method(tx, method, list(others), {}) if is_ours(x) else None

    def power(x: Any, tx: Any, other: Any, z: Any, reverse: bool = False) -> Any:
        return call(x, tx, "__rpow__" if reverse else "pow", other)

    def writes_to_ours(function: Any, tx: Any, args: Any, kwargs: Any) -> bool | None:
        is_in_place = getattr(function.value, "__name__", "").endswith("_")
        return True if is_in_place and any(map(is_ours, list(args)[:1])) else None

    def refuse_own_gradient(function: Any, tx: Any, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled() and any(is_ours(x) for x in (*args, *kwargs.values())):
            raise UnsupportedError(
                "torch.compile would drop the backward of an autograd.Function in score_mod: "
                "call attention under torch.compiler.disable, or under torch.no_grad()"
            )

    patch(AutogradFunctionVariable, "call_apply", refuse_own_gradient)
    patch(Variable, "nb_absolute_impl", lambda x, tx: call(x, tx, "abs"))
    patch(Variable, "nb_positive_impl", lambda x, tx: call(x, tx, "positive"))
    patch(Variable, "nb_power_impl", power)
    patch(Function, "torch_function_override_enabled", writes_to_ours)
