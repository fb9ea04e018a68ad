"""Keeps our kernel in torch's dispatcher while it is needed, and no longer.

It is needed while attnfuse is active, and after that until each checkpoint that used it is gone.
"""

import threading
import warnings
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from attnfuse_ops.calls.activation.torch_private import (
    SDPA,
    callable_kernel,
    count_busy_threads,
    next_sequence_number,
)

Kernel = Callable[..., Tensor]

# The dispatcher frees a kernel as it is removed, even if a thread is waiting for the GIL to run it.
# So removed kernels are kept until no other thread is busy. At this many, ours stays in instead.
_MOST_RETIRED = 256


class Registration:
    """`wrap` makes our kernel out of the one that it displaces."""

    def __init__(self, wrap: Callable[[Kernel], Kernel]) -> None:
        self._kernel = wrap(callable_kernel(_composite_kernel()))
        self._library: torch.library.Library | None = None
        self._retired: list[object] = []
        self._lock = threading.RLock()
        self.holders = 0
        self.first_node = 0  # Autograd's count of nodes when the kernel was last out of use.

    def hold(self, owner: object) -> Callable[[], object]:
        """The kernel is in the dispatcher until `owner` is gone, or the result is called."""
        with self._lock:
            self.holders += 1
            if self.holders == 1:
                self.first_node = next_sequence_number()
            if self._library is None:
                self._register()
        release = weakref.finalize(owner, self._release)
        release.atexit = False
        return release

    def _register(self) -> None:
        # SDPA has one kernel for all devices, with autograd or without: the composite that picks
        # among torch's fused ops. In its place, the op stays a composite to export and compilers.
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._library.impl(SDPA, self._kernel, "CompositeImplicitAutograd")

    def _release(self) -> None:
        with self._lock:
            self.holders -= 1
            if self.holders:
                return
            if count_busy_threads() == 1:
                self._retired.clear()
            if len(self._retired) < _MOST_RETIRED:
                self._retired.append(_composite_kernel())
                self._library = None  # Its kernel goes with it.


def _composite_kernel() -> object:
    return torch.library.get_kernel(SDPA, "Undefined")  # the key that no device can claim
