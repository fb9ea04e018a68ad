"""Which build of the kernel runs, and how fast it could be at best."""

import time

import torch

from attnfuse_cpu import _native

_BEST = next(build for build in _native.BUILDS if build.runs_here)


def instruction_sets() -> dict[str, bool]:
    """Every build in this installation, best first, and whether this CPU can run it."""
    return {build.name: build.runs_here for build in _native.BUILDS}


def current_instruction_set() -> str:
    """The best build for this CPU, or the one that ATTNFUSE_CPU_ISA names."""
    return _native.current_build().name


def measure_ceiling(dtype: torch.dtype) -> float:
    """FLOP/s of bare multiply-adds on torch's threads, in the CPU's widest instruction for dtype.

    It is the best of several runs: anything that disturbs a run can only slow it.
    """

    def rate() -> float:
        start = time.perf_counter()
        flop = _BEST.saturate(dtype == torch.bfloat16, 10_000_000)
        return flop / (time.perf_counter() - start)

    return max(rate() for _ in range(5))
