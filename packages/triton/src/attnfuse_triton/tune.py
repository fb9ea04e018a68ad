"""Tunes tiles on this machine's GPU, and prints tile_table.py with the winners in it."""

import argparse
import functools
import math
import multiprocessing
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import Tensor
from triton.testing import do_bench

from attnfuse_core import Options, Problem, Tensors
from attnfuse_triton import launch, passes, tile_table
from attnfuse_triton.backend import refusals
from attnfuse_triton.direct import Launch
from attnfuse_triton.launch import TiledPlanner
from attnfuse_triton.tiles import (
    MAX_REGISTERS,
    SMALLEST_TILE,
    STAGES,
    TILES,
    Stage,
    Table,
    TableKey,
    Tile,
    row_for,
    tile_for,
)

# A tile must win by more than the noise of a measurement.
_MARGIN = 0.98
_WIDEST_WITHOUT_SPILLS = 128
# The most registers per thread that let an SM hold 16, 12 and 8 warps.
_REGISTER_LIMITS = (128, 168, MAX_REGISTERS)


def neighbours(tile: Tile, row: TableKey) -> Iterator[Tile]:
    """The tiles that differ from this one in one choice."""
    changes = [
        tile._replace(step=tile.step * 2),
        tile._replace(step=tile.step // 2),
        tile._replace(stages=tile.stages + 1),
        tile._replace(stages=tile.stages - 1),
        tile._replace(warps=12 - tile.warps),
        tile._replace(owned=tile.owned * 2, warps=8),
        tile._replace(owned=tile.owned // 2, warps=4),
    ]
    if row.arch >= 90:
        changes.append(tile._replace(descriptors=not tile.descriptors))
    for change in changes:
        sizes_fit = all(SMALLEST_TILE <= size <= 256 for size in (change.owned, change.step))
        if sizes_fit and 1 <= change.stages <= 5:
            yield change


def descend(tile: Tile, row: TableKey, cost: Callable[[Tile], float]) -> Tile:
    """Moves to the best neighbour until none is better. A full search would compile for hours."""
    # A limit on registers suits only the sizes that it was chosen for, so it comes last.
    found = tile._replace(registers=MAX_REGISTERS)
    while cost(best := min(neighbours(found, row), key=cost)) < _MARGIN * cost(found):
        found = best
    found = min((found._replace(registers=limit) for limit in _REGISTER_LIMITS), key=cost)
    return found if cost(found) < _MARGIN * cost(tile) else tile


def workload(row: TableKey, stage: Stage, device: str) -> tuple[Problem, Tensors]:
    """Causal attention with grouped heads, large enough to fill any GPU."""
    batch, q_len, kv_len = (32, 1, 4096) if stage == "decode" else (2, 4096, 4096)
    dtype = torch.bfloat16 if row.bits == 16 else torch.float32
    q = torch.randn(batch, 32, q_len, row.dim, dtype=dtype, device=device)
    k = torch.randn(batch, 8, kv_len, row.dim, dtype=dtype, device=device)
    v = torch.randn(batch, 8, kv_len, min(row.dim, 512), dtype=dtype, device=device)
    gradients = {"grad_queries": "q", "grad_keys": "k,v"}.get(stage, "")
    tensors = Tensors(q, k, v)
    return Problem.of(tensors, Options(causal=True, gradients=gradients)), tensors


def milliseconds(
    problem: Problem, tensors: Tensors, tuned: Stage, gpu: threading.Lock, tile: Tile
) -> float:
    """The time of one stage's kernels. Infinite for a tile that does not fit, or that spills."""
    launches: list[Launch] = []
    timed: list[Launch] = []

    def collect(
        problem: Problem, stage: Stage, plan: TiledPlanner, tensors: Tensors, *own: Tensor | None
    ) -> None:
        planned = plan(problem, tile if stage == tuned else tile_for(problem, stage), tensors, *own)
        launches.extend(planned)
        timed.extend(planned if stage == tuned else [])

    outputs = passes.forward(problem, tensors, collect)
    if problem.training:  # The output stands in for its own gradient.
        passes.backward(problem, tensors, outputs, outputs.out, None, collect)
    if not all(each.fits() for each in launches):  # This compiles them.
        return math.inf
    if problem.head_dim <= _WIDEST_WITHOUT_SPILLS and any(map(launch.spills, timed)):
        return math.inf
    stream = torch.cuda.current_stream().cuda_stream
    starts = [functools.partial(each.starter(), stream, *each.arguments) for each in timed]
    with gpu:
        for each in launches:
            each.starter()(stream, *each.arguments)
        return float(do_bench(lambda: [start() for start in starts], return_mode="median"))


def search(row: TableKey, stage: Stage, start: Tile, gpu: threading.Lock, deadline: float) -> Tile:
    """The best tile by the deadline. Searches compile side by side, and take turns on `gpu`."""
    with gpu:
        problem, tensors = workload(row, stage, "cuda")
        torch.cuda.synchronize()

    @functools.cache
    def cost(tile: Tile) -> float:
        if time.monotonic() > deadline:
            return math.inf
        return milliseconds(problem, tensors, stage, gpu, tile)

    before, best = cost(start), descend(start, row, cost)
    report = f"{start} {before:.3f} ms -> {best} {cost(best):.3f} ms"
    print(f"sm{row.arch}, {row.bits} bits, dim {row.dim}, {stage}: {report}", file=sys.stderr)
    return best


def source_of(table: Table) -> str:
    """tile_table.py, holding this table."""
    lines = [("arch", "bits", "dim", *STAGES)]
    for row, tiles in sorted(table.items()):
        lines.append((*map(str, row), *(str(tiles.get(stage, "-")) for stage in STAGES)))
    widths = [5, 5, 5] + [21] * len(STAGES)
    text = "\n".join("".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    return Path(tile_table.__file__).read_text().replace(tile_table.TABLE, f"\n{text}\n")


def main(argv: list[str] | None = None) -> str | None:
    parser = argparse.ArgumentParser(prog="python -m attnfuse_triton.tune", description=__doc__)
    dims = sorted({row.dim for row in TILES})
    parser.add_argument("--dims", type=int, nargs="+", choices=dims, default=dims)
    parser.add_argument("--bits", type=int, nargs="+", choices=(16, 32), default=[16])
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument(
        "--seconds", type=float, default=math.inf, help="try no further tile after so long"
    )
    parser.add_argument("--jobs", type=int, help="searches at once; by default one for each core")
    parser.add_argument("--output", type=Path, help="write the file here instead of printing it")
    args = parser.parse_args(argv)

    if not torch.cuda.is_available():
        return "tuning needs a GPU, and torch finds none"
    probe, _ = workload(TableKey(0, 16, dims[0]), "prefill", "cuda")
    if (reasons := refusals(probe)) or probe.gpu is None:
        return f"triton refuses this GPU: {'; '.join(reasons)}"

    table = {row: dict(tiles) for row, tiles in TILES.items()}
    # A chip that has borrowed another's rows gets a copy of them all.
    borrowed, arch = row_for(probe).arch, probe.gpu.arch
    table |= {row._replace(arch=arch): dict(TILES[row]) for row in TILES if row.arch == borrowed}
    deadline = time.monotonic() + args.seconds
    rows = [TableKey(arch, bits, dim) for bits in args.bits for dim in args.dims]
    spawn = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    with spawn.Manager() as manager, ProcessPoolExecutor(args.jobs, spawn) as pool:
        gpu = manager.Lock()
        searches = {
            (row, stage): pool.submit(search, row, stage, tile, gpu, deadline)
            for row in rows
            for stage, tile in table[row].items()
            if stage in args.stages
        }
        for (row, stage), found in searches.items():
            table[row][stage] = found.result()

    if args.output:
        args.output.write_text(source_of(table))
    else:
        print(source_of(table), end="")
    return None


if __name__ == "__main__":
    sys.exit(main())
