"""Lets the Triton backend keep the books of CPU tensors, in Triton's interpreter."""

import contextlib
import ctypes
import dataclasses

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

import attnfuse_triton
from attnfuse_ops.cache import headroom
from attnfuse_ops.runtime.first_use import Verdict, verdicts
from attnfuse_ops.runtime.plans import forget
from tests.conformance import interpreter


def starter_of_addresses(launch):
    """The interpreter takes only tensors, so this makes them of the addresses that a tape gives."""

    def as_tensors(planned, given):
        if isinstance(planned, tuple):
            return tuple.__new__(type(given), map(as_tensors, planned, given))
        if not (hasattr(planned, "misalignment") and isinstance(given, int)):
            return given
        if 0 in planned.shape:
            return torch.empty(planned.shape, dtype=planned.dtype)
        last = sum((n - 1) * step for n, step in zip(planned.shape, planned.strides, strict=True))
        memory = (ctypes.c_char * ((last + 1) * planned.element_size())).from_address(given)
        return torch.frombuffer(memory, dtype=planned.dtype).as_strided(
            planned.shape, planned.strides
        )

    def start(stream, *arguments):
        with _disable_current_modes():  # The interpreter's own operators are no part of the step.
            launch.kernel[launch.grid](*as_tensors(launch.arguments, arguments))

    return start


@contextlib.contextmanager
def bookkeeping_kernels(may_wait=False):
    """Yields the list in which failed assertions are noted. Unlike a GPU's, they stop nothing.

    Without `may_wait` the host never reads the cache, as in a CUDA graph.
    """
    from triton.runtime.interpreter import interpreter_builder as builder

    from attnfuse_triton import bookkeeping, direct

    failures = []

    def note(holds, rule):
        if not holds.data.all():
            failures.append(rule)

    with pytest.MonkeyPatch.context() as patch:
        interpreter.hurry(patch)
        patch.setattr(builder, "options", dataclasses.replace(builder.options, debug=True))
        patch.setattr(builder, "create_assert", note)
        patch.setattr(attnfuse_triton, "bookkeeper", lambda device: bookkeeping)
        patch.setitem(verdicts._VERDICTS, (bookkeeping, torch.device("cpu")), Verdict())
        patch.setattr(direct.Launch, "starter", starter_of_addresses)
        patch.setattr(direct.Launch, "takes_addresses", lambda launch: True)
        if not may_wait:
            patch.setattr(headroom, "check_step", lambda *step: None)
        forget()
        try:
            yield failures
        finally:
            forget()
