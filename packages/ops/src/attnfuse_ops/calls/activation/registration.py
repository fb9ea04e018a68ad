"""Keeps our kernels in torch's dispatcher while they are needed, and no longer.

That is while attnfuse is active, and after that until each checkpoint that used them is gone.
"""

import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from attnfuse_ops.calls.activation.torch_private import (
    callable_kernel,
    count_busy_threads,
    next_sequence_number,
)

Kernel = Callable[..., Any]
COMPOSITE = "CompositeImplicitAutograd"

# The dispatcher frees a kernel as it is removed, even if a thread is waiting for the GIL to run it.
# So removed kernels are kept until no other thread is busy. After this many removals, ours stay in.
_MOST_RETIRED = 256


class Override(NamedTuple):
    """Our kernel for one of torch's ops, under one dispatch key."""

    op: Any
    key: str
    kernel: Kernel

    @classmethod
    def ahead_of(cls, op: Any, key: str, wrap: Callable[[Kernel], Kernel]) -> "Override":
        """`wrap` makes our kernel out of the one that it displaces."""
        return cls(op, key, wrap(callable_kernel(_current_kernel(op, key))))


class Registration:
    def __init__(self, overrides: Sequence[Override]) -> None:
        self._overrides = overrides
        self._library: torch.library.Library | None = None
        self._retired: list[object] = []
        self._lock = threading.RLock()
        self.holders = 0
        self.first_node = 0  # Autograd's count of nodes when the kernel was last out of use.

    def hold(self, owner: object) -> Callable[[], object]:
        """The kernels are in the dispatcher until `owner` is gone, or the result is called."""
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
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for op, key, kernel in self._overrides:
                self._library.impl(op, kernel, key)

    def _release(self) -> None:
        with self._lock:
            self.holders -= 1
            if self.holders:
                return
            if count_busy_threads() == 1:
                self._retired.clear()
            if len(self._retired) < _MOST_RETIRED:
                self._retired.append([_current_kernel(op, key) for op, key, _ in self._overrides])
                self._library = None  # Its kernels go with it.


def _current_kernel(op: Any, key: str) -> object:
    # A composite is what serves "Undefined", the key that no device can claim.
    return torch.library.get_kernel(op, "Undefined" if key == COMPOSITE else key)
