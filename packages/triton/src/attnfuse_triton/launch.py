"""Runs a plan with the tile that suits its problem and the device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from attnfuse_core import Problem, Tensors, UnsupportedError
from attnfuse_triton import direct
from attnfuse_triton.direct import Launch
from attnfuse_triton.tiles import MOST_REGISTERS, Stage, Tile, tile_for

# What to take for the multiprocessors of a GPU that is not here.
_NOMINAL_MULTIPROCESSORS = 4

TiledPlan = Callable[..., Sequence[Launch]]
"""Takes a problem, any tile, the call's `Tensors` and then a stage's own buffers."""


class Runner(Protocol):
    """Chooses a plan's tile and acts on it. `run` is one; the tuner has another."""

    def __call__(
        self, problem: Problem, stage: Stage, plan: TiledPlan, tensors: Tensors, *own: Tensor | None
    ) -> None: ...


def run(
    problem: Problem, stage: Stage, plan: TiledPlan, tensors: Tensors, *own: Tensor | None
) -> None:
    constants = problem, stage, plan, len(own)
    direct.run(problem.device, _fitted, constants, own + tensors.flattened())


def _fitted(constants: tuple[Problem, Stage, TiledPlan, int], *operands: Any) -> Sequence[Launch]:
    """With the table's tile, or the nearest to it that the device has room for.

    The table can't foresee every mix of features, and each wants memory and registers of its own.
    """
    problem, stage, plan, own = constants
    tile: Tile | None = tile_for(problem, stage)
    while tile is not None:
        planned = plan(problem, tile, Tensors.unflattened(operands[own:]), *operands[:own])
        launches = [launch for launch in planned if all(launch.grid)]
        if not all(launch.fits() for launch in launches):
            tile = tile.smaller()
        elif tile.registers < MOST_REGISTERS and any(map(spills, launches)):
            tile = tile._replace(registers=MOST_REGISTERS)
        else:
            return launches
    raise UnsupportedError(
        f"triton has no tile that fits the shared memory of {problem.device} for head dims "
        f"{problem.head_dim} and {problem.v_head_dim} in {problem.dtype}, "
        f"with {len(problem.biases)} biases"
    )


def spills(launch: Launch) -> bool:
    """For a launch that `fits`."""
    return launch.compiled is not None and launch.compiled.n_spills > 0


def options(
    problem: Problem, warps: int, stages: int = 1, registers: int = MOST_REGISTERS
) -> dict[str, Any]:
    return {
        "num_warps": warps,
        "num_stages": stages,
        # Without a stated limit, ptxas may spill to stay under a lower one of its own.
        "maxnreg": registers,
        # Left to fuse multiply-adds where it likes, the compiler would round one score
        # differently from kernel to kernel. Only float32 is fine enough to show that, unless
        # the bits must match: another batch may have strides that compile another kernel.
        "enable_fp_fusion": problem.dtype != torch.float32 and not problem.batch_invariant,
    }


def multiprocessors(problem: Problem) -> int:
    if problem.gpu is None or not problem.gpu.present:
        return _NOMINAL_MULTIPROCESSORS
    return _multiprocessors(problem.device)


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
