"""Has the compiled kernels serve CPU tensors, on the stub driver, for calls of `attention`."""

import contextlib
import dataclasses
from types import SimpleNamespace
from unittest import mock

import torch

import attnfuse_triton
from attnfuse_core import Gpu
from attnfuse_ops.runtime import backends
from attnfuse_ops.runtime.first_use import Verdict, verdicts
from attnfuse_ops.runtime.plans import forget
from attnfuse_triton import bookkeeping, direct
from packages.triton.tests.stub_driver import stub_gpu


@contextlib.contextmanager
def serving_the_cpu(index=0, arch=90, keeps_books=False):
    gpu = {"device": torch.device("cuda", index), "gpu": Gpu(arch, None, present=False)}

    def on_gpu(function):
        return lambda problem, *rest: function(problem._replace(**gpu), *rest)

    names = "priority", "refusals", "kernel_name", "forward", "backward"
    backend = SimpleNamespace(
        SUPPORT=dataclasses.replace(attnfuse_triton.SUPPORT, device_types=("cpu",)),
        bookkeeper=lambda device: bookkeeping if keeps_books else None,
        **{name: on_gpu(getattr(attnfuse_triton, name)) for name in names},
    )
    run = direct.run
    backends.backend_names()
    with (
        stub_gpu(index, arch),
        mock.patch.dict(backends._BACKENDS, triton=backend),
        mock.patch.dict(verdicts._VERDICTS, {(bookkeeping, torch.device("cpu")): Verdict()}),
        mock.patch.object(direct, "run", lambda device, *rest: run(gpu["device"], *rest)),
    ):
        forget()
        try:
            yield
        finally:
            forget()
