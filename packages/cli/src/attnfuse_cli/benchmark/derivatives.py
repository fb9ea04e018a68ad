"""What each kind of derivative costs in time and memory, against eager torch code."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse_cli.benchmark.measure import tolerance
from attnfuse_cli.benchmark.timing import best_times, peak
from attnfuse_cli.common import CommandError
from attnfuse_ops import attention

Attend = Callable[..., Tensor]
Derivative = Callable[[Attend, tuple[Tensor, ...], tuple[Tensor, ...]], Sequence[Tensor]]

_DIM = 64
# Heads, tokens, whether it is causal, and whether eager code has room to run.
_SIZES = [(8, 2048, False, True), (8, 2048, True, True), (2, 16384, True, False)]


def _eager(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    scores = (q * _DIM**-0.5) @ k.mT
    if causal:
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(hidden, -torch.inf)
    return scores.softmax(dim=-1) @ v


def _gradients(attend: Attend, qkv: Any, noise: Any) -> Any:
    leaves = [x.detach().requires_grad_() for x in qkv]
    return torch.autograd.grad(attend(*leaves), leaves, noise[0])


def _penalty(attend: Attend, qkv: Any, noise: Any) -> Any:
    """The gradient of the squared norm of a gradient."""
    leaves = [x.detach().requires_grad_() for x in qkv]
    gradients = torch.autograd.grad(attend(*leaves), leaves, noise[0], create_graph=True)
    return torch.autograd.grad(gradients, leaves, [x.detach() for x in gradients])


_KINDS: dict[str, Derivative] = {
    "forward": lambda attend, qkv, noise: [attend(*qkv)],
    "gradients": _gradients,
    "jvp": lambda attend, qkv, noise: torch.func.jvp(attend, qkv, noise),
    "second derivative": _penalty,
}
ROWS = len(_SIZES) * len(_KINDS)


def measure(dtype: torch.dtype, peers: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Each time covers all that a kind takes, from the inputs on."""
    torch.manual_seed(0)
    for heads, tokens, causal, has_room in _SIZES:
        qkv, noise = (tuple(torch.randn(3, 1, heads, tokens, _DIM, dtype=dtype)) for _ in range(2))
        contenders: dict[str, Attend] = {"attnfuse": attention}
        contenders |= {"eager": _eager} if has_room else {}
        for kind, derivative in _KINDS.items():
            calls = {
                name: functools.partial(derivative, functools.partial(x, causal=causal), qkv, noise)
                for name, x in contenders.items()
            }
            if has_room:
                _check(kind, calls["attnfuse"](), calls["eager"]())
            yield {
                "kind": kind,
                "shape": f"1x{heads}x{tokens}x{_DIM}{' causal' * causal}",
                "peak_bytes": {name: peak(call) for name, call in calls.items()},
                "seconds": best_times(calls, rounds=3 if has_room else 1),
            }


def _check(kind: str, ours: Sequence[Tensor], eager: Sequence[Tensor]) -> None:
    for x, y in zip(ours, eager, strict=True):
        error = (x - y).float().norm() / y.float().norm()
        if not error <= tolerance(x.dtype):
            raise CommandError(f"on {kind}, eager code and attnfuse differ by {error:.1e}")
