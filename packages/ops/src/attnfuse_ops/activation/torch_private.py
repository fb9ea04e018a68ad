"""The private names of torch that activation needs, each with its reason."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.compiler.config
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend

from attnfuse_ops.torch_private import is_profiling

F = TypeVar("F", bound=Callable[..., Any])

SDPA = torch.ops.aten.scaled_dot_product_attention.default

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_NO_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined)
# What compilers trace with. They take any op that has a fake kernel.
_TRACERS = (FakeTensor, FunctionalTensor)
_ANY_SIZE = 128

# A transform's wrappers look like plain tensors.
is_in_torch_func = torch._C._are_functorch_transforms_active
# A model's other layers push our code out of the CPU's caches, and then even the function that
# `torch.backends.cuda` wraps around this takes microseconds.
is_flash_enabled = torch._C._get_flash_sdp_enabled
_count_dispatch_modes = torch._C._len_torch_dispatch_stack


def is_watched_in_kernel() -> bool:
    """`is_watched`, less the tracers and modes that torch has served before any kernel runs."""
    return bool(
        _count_dispatch_modes()
        or is_profiling()
        or is_in_torch_func()
        or forward_ad._current_level >= 0
    )


def callable_kernel(kernel: Any) -> Callable[..., Tensor]:
    """A result of `torch.library.get_kernel` wants dispatch keys too. A composite ignores them."""
    return functools.partial(kernel.call_boxed, _NO_KEYS)


def is_traced(x: object) -> bool:
    """`is_compiling` is also true for real tensors, while another thread compiles."""
    return isinstance(x, _TRACERS)


def has_own_dispatch(x: Tensor) -> bool:
    """Whether x is of a subclass, such as DTensor, that has to know each op that it meets."""
    return type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not is_traced(x)


def example_of(x: Any) -> Any:
    """A symbolic number's value in the call that is being traced. `int(x)` would pin it to that."""
    if not isinstance(x, torch.SymInt | torch.SymFloat):
        return x
    return _ANY_SIZE if x.node.hint is None else x.node.hint


def torch_would_use_math(*arguments: Any, **keywords: Any) -> bool:
    """For SDPA's own arguments. The public ways to ask cover only CUDA."""
    if not torch.backends.cuda.math_sdp_enabled():
        return True  # torch might raise now, and the answer is kept for when math is back.
    return torch._fused_sdp_choice(*arguments, **keywords) == SDPBackend.MATH.value


def never_traced(function: F) -> F:
    """`torch.compiler.disable`, without importing Dynamo or slowing each call."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def tag_compile_caches(tag: str) -> Callable[[], None]:
    """Adds to `cache_key_tag`, and returns the way back. Assigning it reaches only one thread."""
    entry = torch.compiler.config._config["cache_key_tag"]  # type: ignore[attr-defined]
    before = entry.env_value_force
    entry.env_value_force = f"{torch.compiler.config.cache_key_tag}+{tag}"
    return functools.partial(setattr, entry, "env_value_force", before)


@functools.cache
def guard_compiled_sdpa_on_tag() -> None:
    """From now on, compiled code that holds SDPA is reused only under the same `cache_key_tag`.

    Dynamo takes no guard from outside, but it runs each op on fake tensors, in a dispatcher of its
    own. A kernel there can add one. Code that was compiled earlier has none, and is dropped.
    """
    inner = SDPA.py_kernels.pop(_COMPOSITE, None) or functools.partial(SDPA._op_dk, _COMPOSITE)

    @SDPA.py_impl(_COMPOSITE)
    def guarded(*arguments: Any, **keywords: Any) -> Tensor:
        if TracingContext.try_get() is not None:
            _guard_on_tag()
        return inner(*arguments, **keywords)

    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()


def _guard_on_tag() -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, ImportSource

    torch_itself: Any = ImportSource("torch")
    tag = functools.reduce(AttrSource, ["compiler", "config", "cache_key_tag"], torch_itself)
    install_guard(tag.make_guard(GuardBuilder.EQUALS_MATCH))
