"""Runs a plan with the tile that suits its problem and the device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from attnfuse_core import Problem, Tensors, UnsupportedError
from attnfuse_triton import direct
from attnfuse_triton.direct import Launch
from attnfuse_triton.tiles import MAX_REGISTERS, Stage, Tile, tile_for

# The SM count assumed when there is no GPU.
_NOMINAL_MULTIPROCESSORS = 4

TiledPlanner = Callable[..., Sequence[Launch]]
"""Takes a problem, any tile, the call's `Tensors` and then a stage's own buffers."""


class Runner(Protocol):
    """Chooses a plan's tile and acts on it. `run` is one; the tuner has another."""

    def __call__(
        self,
        problem: Problem,
        stage: Stage,
        plan: TiledPlanner,
        tensors: Tensors,
        *own: Tensor | None,
    ) -> None: ...


def run(
    problem: Problem, stage: Stage, plan: TiledPlanner, tensors: Tensors, *own: Tensor | None
) -> None:
    constants = problem, stage, plan, len(own)
    direct.run(problem.device, _launches_that_fit, constants, own + tensors.flattened())


def _launches_that_fit(
    constants: tuple[Problem, Stage, TiledPlanner, int], *operands: Any
) -> Sequence[Launch]:
    """The launches for the table's tile, or for the nearest tile that fits the device.

    The table is for plain attention, and each feature needs more shared memory and registers.
    """
    problem, stage, plan, own = constants
    tile: Tile | None = tile_for(problem, stage)
    while tile is not None:
        planned = plan(problem, tile, Tensors.unflattened(operands[own:]), *operands[:own])
        launches = [launch for launch in planned if all(launch.grid)]
        if not all(launch.fits() for launch in launches):
            tile = tile.smaller()
        elif tile.registers < MAX_REGISTERS and any(map(spills, launches)):
            tile = tile._replace(registers=MAX_REGISTERS)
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
    problem: Problem, warps: int, stages: int = 1, registers: int = MAX_REGISTERS
) -> dict[str, Any]:
    return {
        "num_warps": warps,
        "num_stages": stages,
        # Without a stated limit, ptxas may spill to stay under a lower one of its own.
        "maxnreg": registers,
        # The compiler fuses multiply-adds differently in each kernel, so one score could round in
        # two ways. That matters in float32, and for batch invariance, since another batch's strides
        # may compile another kernel.
        "enable_fp_fusion": problem.dtype != torch.float32 and not problem.batch_invariant,
    }


def multiprocessors(problem: Problem) -> int:
    if problem.gpu is None or not problem.gpu.present:
        return _NOMINAL_MULTIPROCESSORS
    return _multiprocessors(problem.device)


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
