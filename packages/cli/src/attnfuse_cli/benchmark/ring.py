"""How causal ring attention scales over CPU ranks of one thread each.

Run it as `python -m attnfuse_cli.benchmark.ring`, or under torchrun with enough ranks.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table
from torch import Tensor

from attnfuse_cli.benchmark.measure import WrongResult, largest_error
from attnfuse_cli.benchmark.timing import CPU, peak_bytes
from attnfuse_cli.common import positive
from attnfuse_distributed import context_parallel_attention, shard_sequence
from attnfuse_ops import attention

# The profiler misses a buffer that one of gloo's threads happens to free, so a peak can read too
# high, but never too low. The least of a few is kept.
_MEMORY_ROUNDS = 3
_PASSES = ("forward", "training")
Figures = dict[str, float]


class _RingRun:
    """The ring on the first few ranks. One rank is plain `attention`, with nothing to merge."""

    def __init__(self, size: int, whole: Sequence[Tensor]) -> None:
        self.size, self.whole = size, whole
        self.group: Any = dist.new_group(range(size))
        self.takes_part = dist.get_rank() < size
        self.figures: Figures = {}

    def own(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [shard_sequence(x, self.group, "ring", 2) for x in tensors]

    def run(self, name: str, inputs: Sequence[Tensor]) -> list[Tensor]:
        *qkv, upstream = inputs
        q, k, v = (x.detach().requires_grad_(name == "training") for x in qkv)
        if self.size == 1:
            out = attention(q, k, v, causal=True)
        else:
            ring: dict[str, Any] = {"group": self.group, "strategy": "ring"}
            out = context_parallel_attention(q, k, v, causal=True, **ring)
        if name == "forward":
            return [out]
        return [out.detach(), *torch.autograd.grad(out, (q, k, v), upstream)]

    def measure_memory(self, name: str) -> list[Tensor]:
        """Counts the inputs too. Returns the results."""
        with torch.profiler.profile(profile_memory=True) as profile:
            results = self.run(name, self.own(self.whole))
        inputs_unused = self.whole[-1].nbytes // self.size if name == "forward" else 0
        peak = peak_bytes(profile, CPU) - inputs_unused
        self.figures[f"{name} bytes"] = min(peak, self.figures.get(f"{name} bytes", peak))
        return results

    def measure_time(self, name: str) -> None:
        inputs = self.own(self.whole)
        dist.barrier(self.group)
        clocks: dict[str, Callable[[], float]] = {
            f"{name} seconds": time.perf_counter,
            f"{name} work": time.thread_time,  # It stands still while a rank waits.
        }
        starts = {key: clock() for key, clock in clocks.items()}
        self.run(name, inputs)
        dist.barrier(self.group)
        for key, clock in clocks.items():
            self.figures[key] = min(clock() - starts[key], self.figures.get(key, torch.inf))


def measure(args: argparse.Namespace) -> list[Figures]:
    """A row for each number of ranks. Every rank must call it."""
    torch.manual_seed(0)
    whole = torch.randn(4, 1, args.heads, args.tokens, args.head_dim).unbind()
    contenders = [_RingRun(size, whole) for size in sorted({1, *args.ranks})]
    for name in _PASSES:
        expected: list[Any] = [None]
        for contender in contenders * _MEMORY_ROUNDS:
            results = contender.measure_memory(name) if contender.takes_part else []
            if contender.size == 1:
                expected = [results]
                dist.broadcast_object_list(expected)
            elif contender.takes_part:
                error = largest_error(results, contender.own(expected[0]))
                if not error <= 1e-4:
                    raise WrongResult(f"the ring is off by {error:.1e} on rank {dist.get_rank()}")
            dist.barrier()
        for contender in contenders * args.rounds:  # They take turns, so drift hits all alike.
            if contender.takes_part:
                contender.measure_time(name)
            dist.barrier()

    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, [contender.figures for contender in contenders])
    return [_row([rank[i] for rank in by_rank[: c.size]]) for i, c in enumerate(contenders)]


def _row(ranks: Sequence[Figures]) -> Figures:
    row: Figures = {"ranks": len(ranks)}
    for name in _PASSES:
        work = [rank[f"{name} work"] for rank in ranks]
        row[f"{name} imbalance"] = max(work) / min(work) - 1
        for key in (f"{name} seconds", f"{name} bytes"):
            row[key] = max(rank[key] for rank in ranks)
    return row


def _table(rows: Sequence[Figures]) -> Table:
    table = Table("Pass", "Ranks", "Seconds", "Speed-up", "Peak MiB a rank", "Imbalance")
    table.caption = f"Ranks beyond this machine's {os.cpu_count()} cores take turns on them."
    for name in _PASSES:
        for row in rows:
            seconds = row[f"{name} seconds"]
            table.add_row(
                name,
                str(row["ranks"]),
                f"{seconds:.2f}",
                f"{rows[0][f'{name} seconds'] / seconds:.2f}x",
                f"{row[f'{name} bytes'] / 2**20:.1f}",
                f"{row[f'{name} imbalance']:.1%}",
            )
    return table


def _rank_main(rank: int, args: argparse.Namespace, size: int, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, rank=rank, world_size=size)
    rows = measure(args)
    if rank == 0 and args.json:
        print(json.dumps(rows, indent=2))
    elif rank == 0:
        Console().print(_table(rows))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=positive, nargs="+", default=[2])
    parser.add_argument("--tokens", type=positive, default=16384)
    parser.add_argument("--heads", type=positive, default=4)
    parser.add_argument("--head-dim", type=positive, default=64)
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if any(args.tokens % (2 * size) for size in args.ranks):
        parser.error("twice each of --ranks must divide --tokens")

    if dist.is_torchelastic_launched():
        if (size := int(os.environ["WORLD_SIZE"])) < max(args.ranks):
            parser.error(f"--ranks may be {size} at most, the number that torchrun started")
        return _rank_main(int(os.environ["RANK"]), args, size, "env://")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        arguments = (args, max(args.ranks), Path(folder, "store").as_uri())
        torch.multiprocessing.start_processes(
            _rank_main, arguments, max(args.ranks), start_method="fork"
        )


if __name__ == "__main__":
    main()
