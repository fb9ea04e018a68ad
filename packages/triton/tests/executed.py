"""Runs the kernels as Triton compiles them for a chip, on the CPU.

ttsem executes their final GPU IR, TMA and tensor-core instructions too. It raises for an access
outside a tensor's storage, and finds races between programs. LLVM and ptxas come after that IR.
"""

import contextlib
import warnings
from unittest import mock

import numpy as np
from ttsem import harness, mlir, ops, pidraces, sanitize

from attnfuse_triton import direct
from packages.triton.tests.ahead import SHARED_MEMORY
from packages.triton.tests.serving import serving_the_cpu
from packages.triton.tests.stub_driver import set_chip

mlir.enable_generic_printing()  # ttsem reads only that form, so this must precede any compile.


class Race(AssertionError):
    pass


def approximate_tanh(x):
    """The instruction is good to 11 bits."""
    return [np.tanh(x).astype(np.float16)]


def starter(launch):
    def start(stream, *arguments):
        def nothing(*_, **__):
            pass

        grid = (*launch.grid, 1, 1)[:3]
        record = harness.record_launch(
            launch.kernel, arguments, launch.options, grid, nothing, ""
        ).record
        run = harness.execute(
            record, launch.compiled.asm["ttgir"], raise_faults=True, trace_access=True
        )
        assert run.failure is None and not run.unsupported, run.failure or run.unsupported
        if run.memory.access_overflow:
            warnings.warn(f"{record.fn_name} is too large to be checked for races", stacklevel=1)
        elif race := pidraces.find_race(run.memory.access_log):
            raise Race(f"{record.fn_name}: {race}")
        sanitize._write_back(record, run)

    return start


@contextlib.contextmanager
def executing(arch):
    """Within it, backend="triton" takes CPU tensors."""
    with (
        serving_the_cpu(arch, arch),
        mock.patch.dict(
            ops.PTX_FRAGMENTS, {ops._norm_asm("tanh.approx.f32 $0, $1;"): (approximate_tanh, None)}
        ),
        mock.patch.object(direct.Launch, "starter", starter),
    ):
        set_chip(SHARED_MEMORY[arch] << 10)
        yield
