"""Starts kernels, on the problem's device and that device's current stream."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from triton.runtime.errors import OutOfResources

from attnfuse_core import Problem, UnsupportedError
from attnfuse_triton.tiles import Stage, Tile, tile_for

# What to take for the multiprocessors of a GPU that is not here.
_NOMINAL_MULTIPROCESSORS = 4

_too_large: set[Hashable] = set()


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]  # the first is a `KernelInputs`
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {
            "num_warps": self.warps,
            "num_stages": self.stages,
            # Without a stated limit, ptxas may spill to stay under a lower one of its own.
            "maxnreg": 255,
            # Left to fuse multiply-adds where it likes, the compiler would round one score
            # differently from kernel to kernel. Only float32 is fine enough to show that.
            "enable_fp_fusion": self.arguments[0].q.data.dtype != torch.float32,
        }

    def start(self) -> Any:
        """Returns the compiled kernel, if there was anything to do."""
        return self.kernel[self.grid](*self.arguments, **self.options) if all(self.grid) else None


Plan = Callable[[Tile], Launch]
"""One kernel's work, for any tile."""

Runner = Callable[[Problem, Stage, Plan], None]
"""Chooses a plan's tile and acts on it. `run` is one; the tuner has another."""


def run(problem: Problem, stage: Stage, plan: Plan) -> None:
    """With the table's tile, or the largest below it that the device has shared memory for.

    The table can't foresee how many biases a call brings, and each needs buffers of its own.
    """
    tile: Tile | None = tile_for(problem, stage)
    with torch.cuda.device(problem.device if problem.gpu else -1):
        if problem.gpu:  # A new thread has no context yet, and making a descriptor needs one.
            torch.cuda.set_device(problem.device)
        while tile is not None:
            launch = plan(tile)
            if not _too_large or _footprint(problem, launch, tile) not in _too_large:
                try:
                    launch.start()
                    return
                except OutOfResources:
                    _too_large.add(_footprint(problem, launch, tile))
            tile = tile.smaller()
    raise UnsupportedError(
        f"triton has no tile that fits the shared memory of {problem.device} for head dims "
        f"{problem.head_dim} and {problem.v_head_dim} in {problem.dtype}, "
        f"with {len(problem.biases)} biases"
    )


def _footprint(problem: Problem, launch: Launch, tile: Tile) -> Hashable:
    """What decides how much shared memory a launch needs."""
    terms = tuple(term.dtype for term in (*problem.biases, problem.mask) if term)
    inputs = (problem.dtype, problem.head_dim, problem.v_head_dim, terms, bool(problem.dropout))
    return launch.kernel, tile, problem.gpu, inputs


def multiprocessors(problem: Problem) -> int:
    if problem.gpu is None or not problem.gpu.present:
        return _NOMINAL_MULTIPROCESSORS
    return _multiprocessors(problem.device)


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
