"""The private names of torch that activation needs, each with its reason."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
import torch.compiler.config
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._guards import CompileContext, TracingContext
from torch.autograd.function import BackwardCFunction
from torch.nn.attention import SDPBackend
from torch.utils import checkpoint
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from attnfuse_ops.torch_private import is_traced

F = TypeVar("F", bound=Callable[..., Any])

SDPA = torch.ops.aten.scaled_dot_product_attention.default
# What SDPA becomes on a CPU, and so what a policy of selective checkpointing names.
CPU_FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
# The attention of `nn.MultiheadAttention`'s and `nn.TransformerEncoderLayer`'s fast path.
FAST_PATH = torch.ops.aten._native_multi_head_attention.default
# What `torch.nn.attention.varlen` calls. torch 2.11 lacks the last.
FLASH_FORWARD = torch.ops.aten._flash_attention_forward.default
FLASH_BACKWARD = torch.ops.aten._flash_attention_backward.default
FLASH_FORWARD_INTO = getattr(torch.ops.aten, "_flash_attention_forward_no_dropout_inplace", None)

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_NO_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined)
_autograd: Any = torch._C._autograd
_ANY_SIZE = 128
_TORCHS_HOOKS = (checkpoint.__name__, torch.autograd.graph.__name__)

Flags = tuple[bool, ...]
"""Whether `sdpa_kernel` allows each of `FLAGGED`."""
FLAGGED = (
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.MATH,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
)

# A model's other layers push our code out of the CPU's caches, and then even the functions that
# `torch.backends.cuda` wraps around these take microseconds.
_flash, _math = torch._C._get_flash_sdp_enabled, torch._C._get_math_sdp_enabled
_efficient, _cudnn = torch._C._get_mem_efficient_sdp_enabled, torch._C._get_cudnn_sdp_enabled
count_dispatch_modes = torch._C._len_torch_dispatch_stack
_top_hooks = _autograd._top_saved_tensors_default_hooks  # True shows them while compiling, too.
_backward_id = torch._C._current_graph_task_id
_is_forward_mode_enabled = torch._C._is_fwd_grad_enabled
# Each thread numbers autograd's nodes as it makes them.
next_sequence_number = _autograd._get_sequence_nr


def sdp_flags() -> Flags:
    return _flash(), _math(), _efficient(), _cudnn()


def count_busy_threads() -> int:
    """Python's, but for those that wait on a condition. `threading` misses some threads."""
    waiting = threading.Condition.wait.__code__
    return sum(frame.f_code is not waiting for frame in sys._current_frames().values())


def callable_kernel(kernel: Any) -> Callable[..., Any]:
    """A result of `torch.library.get_kernel` wants dispatch keys too. These kernels ignore them."""
    return functools.partial(kernel.call_boxed, _NO_KEYS)


def has_own_dispatch(x: Tensor) -> bool:
    """Whether x is of a subclass, such as DTensor, that has to know each op that it meets."""
    return type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not is_traced(x)


def example_of(x: Any) -> Any:
    """A symbolic number's value in the call that is being traced. `int(x)` would pin it to that."""
    if not isinstance(x, torch.SymInt | torch.SymFloat):
        return x
    return _ANY_SIZE if x.node.hint is None else x.node.hint


def is_recorded_for_later(x: Tensor) -> bool:
    """Whether the call goes into a graph that may run in another process.

    That is any graph but `torch.compile`'s. AOTInductor looks like that, but for one flag.
    """
    if not is_traced(x) and not torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY):
        return False
    inductor = sys.modules.get("torch._inductor.virtualized")
    is_ahead_of_time = inductor is not None and inductor.V.aot_compilation is True
    return is_ahead_of_time or CompileContext.try_get() is None


class Checkpoint(NamedTuple):
    """A region that this thread is inside, and that backward may run again."""

    owner: object  # the same in its forward and in its recomputations
    recomputation: Hashable = None  # tells those apart; None in forward
    # Not so for the backward of a function that we don't know. What that runs may be new, or
    # may have run outside its forward.
    is_surely_recomputing: bool = False
    saved: int | None = None  # how many tensors it has saved so far, if it would save the next


def may_be_checkpointed() -> bool:
    """A quick look. The forward of an `autograd.Function` turns forward mode off."""
    return _top_hooks(True) is not None or _backward_id() != -1 or not _is_forward_mode_enabled()


def checkpoints_around(first_seen: int) -> list[Checkpoint]:
    """Those without reentry come first, from the inside out.

    `first_seen` is a `next_sequence_number`. No call in an older node's forward has been seen.
    """
    hooks = _hooks_on_saved_tensors()
    found = [x for n, pack in enumerate(hooks) if (x := _checkpoint_of(pack, is_top=n == 0))]
    is_recomputing = any(x.is_surely_recomputing for x in found)
    found += map(Checkpoint, _functions_in_forward())
    # Any `autograd.Function` may be a reentrant checkpoint, and many libraries have their own.
    node: Any = torch._C._current_autograd_node()
    if isinstance(node, BackwardCFunction) and not is_recomputing:
        function = node._forward_cls  # type: ignore[attr-defined]
        takes_ctx = function.setup_context is torch.autograd.Function.setup_context
        # Under another library's hooks, this may be its recomputation of something else.
        is_alone = all(getattr(x, "__module__", "") in _TORCHS_HOOKS for x in hooks)
        is_unseen = takes_ctx and is_alone and node._sequence_nr() < first_seen
        is_sure = is_unseen or issubclass(function, checkpoint.CheckpointFunction)
        found.append(Checkpoint(node, _backward_id(), is_sure))
    return found


def _hooks_on_saved_tensors() -> list[Callable[..., Any]]:
    """Each `pack_hook`, the innermost first. Only the top of their stack can be seen."""
    stack = []
    while _autograd._saved_tensors_hooks_is_enabled() and (top := _top_hooks(True)):
        stack.append(top)
        _autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        _autograd._push_saved_tensors_default_hooks(*hooks)
    return [pack for pack, _ in stack]


def _checkpoint_of(pack: Any, is_top: bool) -> Checkpoint | None:
    """A checkpoint without reentry shows only in the variables that its hooks close over."""
    pack = inspect.unwrap(pack)
    if getattr(pack, "__module__", None) != checkpoint.__name__:
        return None
    cells = zip(pack.__code__.co_freevars, pack.__closure__, strict=True)
    known = {name: cell.cell_contents for name, cell in cells}
    if "frame" in known:
        frame = known["frame"]
        return Checkpoint(frame, saved=len(frame.weak_holders) if is_top else None)
    frame, run = known["target_frame_ref"](), known["gid"]
    return Checkpoint(frame, run, True, frame.recomp_counter[run] if is_top else None)


def _functions_in_forward() -> list[object]:
    """The `ctx` of each `autograd.Function` whose forward is running. Only the stack has them."""
    found = []
    frame = None if _is_forward_mode_enabled() else inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            found.append(frame.f_locals.get(code.co_varnames[0]))
        frame = frame.f_back
    return [x for x in found if isinstance(x, BackwardCFunction)]


def modes_with_a_policy() -> list[Any]:
    """The modes of selective checkpointing that ask their `policy_fn` about each op."""
    kinds = checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode
    modes = _get_current_dispatch_mode_stack()
    return [mode for mode in modes if isinstance(mode, kinds) and hasattr(mode, "policy_fn")]


def never_traced(function: F) -> F:
    """`torch.compiler.disable`, without importing Dynamo or slowing each call."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def tag_compile_caches(tag: str, applies: Callable[[], bool]) -> None:
    """From now on, `cache_key_tag` ends in `tag` whenever `applies()` to the thread that reads it.

    Assigning the setting would reach only one thread, and could not follow a recomputation.
    """
    entry = torch.compiler.config._config["cache_key_tag"]  # type: ignore[attr-defined]
    unset = entry.env_value_force

    def forced(entry: Any) -> Any:
        if not applies():
            return unset
        user = entry.user_override
        user = user.get() if isinstance(user, ContextVar) else user  # in newer releases of torch
        own = next(x for x in (user, entry.env_value_default, entry.default) if x is not unset)
        return f"{own}+{tag}"

    entry.__class__ = type("Tagged", (type(entry),), {"env_value_force": property(forced)})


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
