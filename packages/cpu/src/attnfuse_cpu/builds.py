"""Which build of the kernel runs, on which threads, and how fast it could be at best."""

import ctypes
import functools
import time
from pathlib import Path

import torch

from attnfuse_cpu import _native

_RUNNABLE = {build.name: build for build in _native.BUILDS if build.runs_here}
_BEST = next(iter(_RUNNABLE.values()))


def instruction_sets() -> dict[str, bool]:
    """Every build in this installation, best first, and whether this CPU can run it."""
    return {build.name: build.runs_here for build in _native.BUILDS}


def current_build() -> _native.Build:
    """The best build for this CPU, or the one that ATTNFUSE_CPU_ISA names."""
    name = _native.requested_build() or _BEST.name
    if name not in _RUNNABLE:
        raise ValueError(
            f"ATTNFUSE_CPU_ISA must be one of {tuple(_RUNNABLE)} on this CPU, got {name!r}"
        )
    return _RUNNABLE[name]


def current_instruction_set() -> str:
    return current_build().name


def current_pool() -> _native.TorchPool:
    return _pool(torch.get_num_threads())


@functools.cache
def _pool(threads: int) -> _native.TorchPool:
    (library,) = (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*")
    parallel_for = ctypes.CDLL(str(library)).torch_parallel_for
    return _native.TorchPool(ctypes.cast(parallel_for, ctypes.c_void_p).value or 0, threads)


def measure_ceiling(dtype: torch.dtype) -> float:
    """FLOP/s of bare multiply-adds on torch's threads, in the CPU's widest instruction for dtype.

    It is the best of several runs: anything that disturbs a run can only slow it.
    """

    def rate() -> float:
        start = time.perf_counter()
        flop = _BEST.saturate(current_pool(), dtype == torch.bfloat16, 10_000_000)
        return flop / (time.perf_counter() - start)

    return max(rate() for _ in range(5))
