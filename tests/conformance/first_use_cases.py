"""The check at first use must pass a backend that is right, with room to spare."""

import contextlib
import dataclasses
from unittest import mock

import pytest

import attnfuse_core
from attnfuse_ops import installed_backends
from attnfuse_ops.runtime import plans
from attnfuse_ops.runtime.first_use import FAILED, comparison, verdicts
from tests.conformance.check import DIFFERENTIABLE, attention


@contextlib.contextmanager
def checked_strictly(name, device, folder, share):
    """Checks the backend on this device, and allows it a share of the usual error."""
    backend = installed_backends()[name]
    support = dataclasses.replace(backend.SUPPORT, checked_on=(device,))
    allowed = {dtype: share * error for dtype, error in comparison._ALLOWED.items()}
    with (
        mock.patch.dict("os.environ", ATTNFUSE_CHECK="1", TORCH_HOME=str(folder)),
        mock.patch.object(backend, "SUPPORT", support),
        mock.patch.object(backend, "needs_check", lambda problem: True, create=True),
        mock.patch.dict(comparison._ALLOWED, allowed),
        mock.patch.dict(verdicts._VERDICTS, clear=True),
    ):
        plans.forget()
        try:
            yield verdicts._VERDICTS
        finally:
            plans.forget()


def check_first_use(call, trained, backend, folder, share=0.5):
    leaves = {name: call[name].requires_grad_() for name in DIFFERENTIABLE if name in trained}
    with checked_strictly(backend, call["q"].device.type, folder, share) as found:
        try:
            attention(**call | leaves, backend=backend)
        except attnfuse_core.UnsupportedError as refusal:
            assert FAILED not in str(refusal)
            pytest.skip(str(refusal).splitlines()[-1].strip())
        if not found:
            pytest.skip("no small case stands for this call")
        assert list(found.values()) == [verdicts.Verdict()]
