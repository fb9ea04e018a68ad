"""Checks each contender's result on a workload, and then times it."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from attnfuse_cli.benchmark import contenders
from attnfuse_cli.benchmark.contenders import Attend
from attnfuse_cli.benchmark.timing import best_times
from attnfuse_cli.benchmark.workloads import Workload
from attnfuse_core import lse_dtype


class WrongResult(Exception):
    pass


def measure(work: Workload, dtype: torch.dtype, peers: Sequence[str]) -> dict[str, float]:
    """Seconds for "attnfuse", and for each of the peers that can run the workload."""
    torch.manual_seed(0)
    q = torch.randn(work.batch, work.heads, work.q_len, work.head_dim, dtype=dtype)
    k, v = torch.randn(2, work.batch, work.kv_heads, work.length, work.head_dim, dtype=dtype)
    upstream = torch.randn_like(q) if work.training else None

    entrants = {name: contenders.PEERS[name](work, dtype) for name in peers}
    calls = {
        name: functools.partial(_results, attend, (q, k, v), upstream)
        for name, attend in {"attnfuse": contenders.ours(work, dtype), **entrants}.items()
        if attend is not None
    }

    @functools.cache
    def expected(sinks: bool) -> list[Tensor]:
        """The first sequence only, which keeps the reference's memory within bounds."""
        reference = contenders.ours(replace(work, sinks=sinks), dtype, backend="reference")
        first = [x[:1].to(lse_dtype(dtype)) for x in (q, k, v)]
        return _results(reference, first, None if upstream is None else upstream[:1].float())

    # A gross check that the right thing is timed. The conformance tests hold the tight one.
    tolerance = 1e-4 if dtype == torch.float32 else 8 * torch.finfo(dtype).eps
    for name, call in calls.items():
        for got, right in zip(call(), expected(work.sinks and name == "attnfuse"), strict=True):
            error = ((got[:1] - right).abs().max() / right.abs().max()).item()
            if not error <= tolerance:
                raise WrongResult(f"{name} is off by {error:.1e} on {work} in {dtype}")
    return best_times(calls, q.device, rounds=3)


def _results(attend: Attend, qkv: Sequence[Tensor], upstream: Tensor | None) -> list[Tensor]:
    if upstream is None:
        return [attend(*qkv)]
    leaves = [x.detach().requires_grad_() for x in qkv]
    out = attend(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream)]
