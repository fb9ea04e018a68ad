"""Which build of the kernel runs, and how fast it could be at best."""

import time

import torch

from attnfuse_core import Problem
from attnfuse_cpu import _native

_BEST = next(build for build in _native.BUILDS if build.runs_here)
# These builds have passed the conformance table only as a twin or under emulation. With each are
# the dtypes for which it differs from a build that has passed natively.
UNPROVEN = {"amx": (torch.bfloat16,), "neon": (torch.float32, torch.bfloat16, torch.float16)}


def instruction_sets() -> dict[str, bool]:
    """Every build in this installation, best first, and whether this CPU can run it."""
    return {build.name: build.runs_here for build in _native.BUILDS}


def current_instruction_set() -> str:
    """The best build for this CPU, or the one that ATTNFUSE_CPU_ISA names."""
    return _native.current_build().name


def needs_check(problem: Problem) -> bool:
    return _BEST.name in UNPROVEN and problem.dtype in UNPROVEN.get(current_instruction_set(), ())


def fall_back() -> bool:
    """Turns to the next build, unless ATTNFUSE_CPU_ISA insists on this one."""
    if _BEST.name not in UNPROVEN:
        return False
    _native.retire_builds(1)
    return current_instruction_set() not in UNPROVEN


def measure_ceiling(dtype: torch.dtype) -> float:
    """FLOP/s of bare multiply-adds on torch's threads, in the CPU's widest instruction for dtype.

    It is the best of several runs: anything that disturbs a run can only slow it.
    """

    def rate() -> float:
        start = time.perf_counter()
        flop = _BEST.saturate(dtype == torch.bfloat16, 10_000_000)
        return flop / (time.perf_counter() - start)

    return max(rate() for _ in range(5))
