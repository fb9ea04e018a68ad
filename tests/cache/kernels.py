"""Lets the Triton backend keep the books of CPU tensors, in Triton's interpreter."""

import contextlib
import dataclasses

import pytest
import torch

import attnfuse_triton
from attnfuse_ops.cache import headroom
from attnfuse_ops.runtime.first_use import Verdict, verdicts
from attnfuse_ops.runtime.plans import forget
from tests.conformance import interpreter


@contextlib.contextmanager
def bookkeeping_kernels(may_wait=False):
    """Yields the list in which failed assertions are noted. Unlike a GPU's, they stop nothing.

    Without `may_wait` the host never reads the cache, as in a CUDA graph.
    """
    from triton.runtime.interpreter import interpreter_builder as builder

    from attnfuse_triton import bookkeeping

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
        if not may_wait:
            patch.setattr(headroom, "check_step", lambda *step: None)
        forget()
        try:
            yield failures
        finally:
            forget()
