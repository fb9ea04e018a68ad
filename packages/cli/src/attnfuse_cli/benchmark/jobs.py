"""Times whole jobs from end to end, against stock torch and transformers."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnfuse_cli.benchmark.generation import allowed_difference
from attnfuse_cli.benchmark.job_list import FIRST_TOKENS, JOBS, Job
from attnfuse_cli.common import CommandError, first_line
from attnfuse_cli.models import sharing_weights
from attnfuse_cli.torch_private import Stopwatch
from attnfuse_inductor import incremental
from attnfuse_ops import activate
from attnfuse_ops.runtime import tally
from attnfuse_optimize import optimize

ROWS = len(JOBS)

# The two take turns until both of these are reached.
_LEAST_TURNS, _LEAST_SECONDS = 2, 4.0
# The model's own products have weights. Attention's are batched, and so are not among these.
_PRODUCTS = torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.convolution


class _Contender(NamedTuple):
    job: Job
    model: nn.Module
    mode: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext

    def run(self, watch: AbstractContextManager[Any] | None = None) -> tuple[Tensor, float]:
        call = self.job.prepare(self.model)
        with self.mode(), watch or contextlib.nullcontext():
            start = time.perf_counter()
            return call(), time.perf_counter() - start


def measure(dtype: torch.dtype, peers: Sequence[str]) -> Iterator[dict[str, Any]]:
    for job in JOBS:
        row = {"job": job.name, "size": job.size, "way": job.way}
        torch.manual_seed(0)
        try:
            model = job.load()
        except (CommandError, ImportError) as error:  # no network, or no such package
            yield row | {"skipped": first_line(error)}
        else:
            yield row | _measure(job, model)


@torch.no_grad()
def _measure(job: Job, model: nn.Module) -> dict[str, Any]:
    model.eval()  # Dropout stays off until the results have been compared.
    stock, ours, left = _Contender(job, model), _Contender(job, model, activate), []
    if job.way == "incremental":
        ours = _Contender(job, incremental(model, (FIRST_TOKENS,)))
    elif job.way != "activate":
        twin = sharing_weights(model)
        left = optimize(twin, unpad=job.way == "unpad").left
        ours = _Contender(job, twin)

    expected, calls = stock.run()[0], tally.Tally(tally.Total)
    difference = (ours.run(_counting(calls))[0] - expected).abs().max().item()
    if not difference <= allowed_difference(expected, next(model.parameters()).dtype):
        raise CommandError(f"{job.name}, {job.size}: attnfuse is off by {difference:.1e}")

    if job.is_training:
        model.train()
        ours.model.train()
    if job.is_training and job.way == "unpad":
        ours.run()  # It traces the model again, with dropout.
    seconds = _best_times({"stock": stock, "attnfuse": ours})
    return {
        "seconds": seconds,
        "product_share": _seconds_in_products(stock) / seconds["stock"],
        "max_difference": difference,
        "calls": sum(total.calls for kind, total in calls.items() if kind.backend != "torch"),
        "left": [entry._asdict() for entry in left],
    }


@contextlib.contextmanager
def _counting(calls: tally.Tally) -> Iterator[None]:
    counted = tally.start()
    try:
        yield
    finally:
        calls.update(tally.stop(counted))


def _best_times(contenders: dict[str, _Contender]) -> dict[str, float]:
    turns: list[dict[str, float]] = []
    end = time.perf_counter() + _LEAST_SECONDS
    while len(turns) < _LEAST_TURNS or time.perf_counter() < end:
        turns.append({name: contender.run()[1] for name, contender in contenders.items()})
    return {name: min(turn[name] for turn in turns) for name in contenders}


def _seconds_in_products(contender: _Contender) -> float:
    """Not by torch's profiler, whose records keep the heap from reusing a long cache's memory."""
    stopwatch, was_enabled = Stopwatch(_PRODUCTS), torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # It hides the same products inside one op.
    try:
        contender.run(stopwatch)
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
    return stopwatch.seconds
