"""Turns activation on and off, through torch's registry of flash attention implementations."""

import contextlib
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from torch.nn import attention as registry

from attnfuse_ops.calls.activation import fast_path, state, varlen
from attnfuse_ops.calls.activation.kernel import kernel_ahead_of
from attnfuse_ops.calls.activation.registration import COMPOSITE, Override, Registration
from attnfuse_ops.calls.activation.torch_private import (
    FAST_PATH,
    FLASH_BACKWARD,
    FLASH_FORWARD,
    FLASH_FORWARD_INTO,
    SDPA,
    guard_compiled_sdpa_on_tag,
    never_traced,
    tag_compile_caches,
)

NAME = "attnfuse"

T = TypeVar("T")

_SWITCHING = threading.RLock()


def _overrides() -> list[Override]:
    overrides = [
        # SDPA has one kernel for all devices, with autograd or without: the composite that picks
        # among torch's fused ops. In its place, the op stays a composite to export and compilers.
        Override.ahead_of(SDPA, COMPOSITE, kernel_ahead_of),
        Override.ahead_of(FAST_PATH, "CPU", fast_path.kernel_ahead_of),
        Override.ahead_of(FAST_PATH, "NestedTensorCPU", fast_path.kernel_ahead_of),
        Override(FLASH_FORWARD, "CPU", varlen.forward),
        Override(FLASH_BACKWARD, "CPU", varlen.backward),
    ]
    if FLASH_FORWARD_INTO is not None:
        overrides.append(Override(FLASH_FORWARD_INTO.default, "CPU", varlen.forward_into))
    return overrides


def _hold_kernel(owner: object) -> Callable[[], object]:
    with _SWITCHING:
        if state.registration is None:
            state.registration = Registration(_overrides())
            # The graph that Dynamo captures is the same either way, and torch keys caches on that.
            tag_compile_caches(NAME, state.is_on_for_compiled_code)
            guard_compiled_sdpa_on_tag()
        return state.registration.hold(owner)


class LocalActivation:
    """Activation for the calls that it runs, in their own thread, and for no others.

    Our kernel stays in the dispatcher until this is closed or gone, since putting it there takes
    longer than a small call. It hands every other call straight to torch's.
    """

    def __init__(self) -> None:
        self.close = _hold_kernel(self)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def run(self, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        entered = state.IS_ON_LOCALLY.set(True)
        try:
            return function(*args, **kwargs)
        finally:
            state.IS_ON_LOCALLY.reset(entered)


class _Activation:
    """On from its making until torch's registry removes it."""

    def __init__(self) -> None:
        global _activation
        self.calls = 1  # of `activate`, less the blocks that have ended
        self.displaced: str | None = None  # what the registry had active before
        self._let_go = _hold_kernel(self)
        _activation, state.is_on = self, True

    def remove(self) -> None:
        global _activation
        _activation, state.is_on = None, False
        self._let_go()


_activation: _Activation | None = None


@never_traced
def activate() -> AbstractContextManager[object]:
    """Runs torch's `scaled_dot_product_attention` on attnfuse's kernels, in every thread.

    On a CPU it also serves `varlen_attn`, and the `eval()` fast path of torch's transformer
    modules. A call that attnfuse has no faster kernel for goes on to torch's own.

    Returns:
        A context manager that may be ignored. Leaving it undoes this call: attnfuse stays active
        while another block is open, in any thread, or if it was also activated without one.
    """
    with _SWITCHING:
        if (activation := _activation) is not None:
            activation.calls += 1
        else:
            displaced = registry.current_flash_attention_impl()
            registry.activate_flash_attention_impl(NAME)
            activation = _activation
            assert activation is not None
            activation.displaced = displaced
    state.restart_counts()
    undo = contextlib.ExitStack()
    undo.callback(_release, activation)
    return undo


def deactivate() -> None:
    """Undoes every `activate` so far. It does nothing if attnfuse is not active."""
    with _SWITCHING:
        if (activation := _activation) is not None:
            registry.restore_flash_attention_impl()
            if activation.displaced is not None:
                registry.activate_flash_attention_impl(activation.displaced)


def _release(activation: _Activation) -> None:
    with _SWITCHING:
        activation.calls -= 1
        if activation is _activation and not activation.calls:
            deactivate()


registry.register_flash_attention_impl(NAME, register_fn=_Activation)
