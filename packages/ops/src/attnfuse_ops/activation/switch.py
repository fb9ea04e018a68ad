"""Puts our kernel in torch's dispatcher, and takes it out again."""

import contextlib
import threading
import warnings
from contextlib import AbstractContextManager

import torch
from torch.nn import attention as registry

from attnfuse_ops.activation.kernel import kernel_ahead_of
from attnfuse_ops.activation.torch_private import (
    SDPA,
    callable_kernel,
    guard_compiled_sdpa_on_tag,
    tag_compile_caches,
)

NAME = "attnfuse"

_SWITCHING = threading.RLock()
_displaced: str | None = None  # what torch's registry had active before us
# The dispatcher frees a kernel as it is removed, even if a thread is waiting for the GIL to run it.
_KERNELS_EVER: list[object] = []


def activate() -> AbstractContextManager[object]:
    """Runs torch's `scaled_dot_product_attention` on attnfuse's kernels, in every thread.

    A call that attnfuse has no faster kernel for goes on to torch's own.

    Returns:
        A context manager that may be ignored. Leaving it undoes what this call did.
    """
    global _displaced
    undo = contextlib.ExitStack()
    with _SWITCHING:
        if (current := registry.current_flash_attention_impl()) != NAME:
            registry.activate_flash_attention_impl(NAME)
            _displaced = current
            undo.callback(deactivate)
    return undo


def deactivate() -> None:
    """Undoes `activate`. It does nothing if attnfuse is not active."""
    global _displaced
    with _SWITCHING:
        if registry.current_flash_attention_impl() == NAME:
            displaced, _displaced = _displaced, None
            registry.restore_flash_attention_impl()
            if displaced is not None:
                registry.activate_flash_attention_impl(displaced)


class _Override:
    """Active from its making until torch's registry removes it."""

    def __init__(self) -> None:
        # SDPA has one kernel for all devices, with autograd or without: the composite that picks
        # among torch's fused ops. In its place, the op stays a composite to export and compilers.
        kernel = kernel_ahead_of(callable_kernel(_composite_kernel()))
        self._library: torch.library.Library | None = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._library.impl(SDPA, kernel, "CompositeImplicitAutograd")
        _KERNELS_EVER.append(_composite_kernel())
        # The graph that Dynamo captures is the same either way, and torch keys its caches on that.
        self._untag = tag_compile_caches(NAME)
        guard_compiled_sdpa_on_tag()

    def remove(self) -> None:
        self._library = None  # Its kernels go with it.
        self._untag()


def _composite_kernel() -> object:
    return torch.library.get_kernel(SDPA, "Undefined")  # the key that no device can claim


registry.register_flash_attention_impl(NAME, register_fn=_Override)
