"""Processes a few heads at a time, so that buffers and float32 sums are a fraction of a shard."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from attnfuse_core import Problem

Named = Mapping[str, Any]

_MAX_PASSES = 8
# The fewest queries, counted over sequences and heads, with which a pass keeps a device busy.
_CPU_QUERIES, _GPU_QUERIES = 2**10, 2**17
_HEAD_DIMS = {"alibi": -1, "sinks": -1, "lse": 1, "grad_lse": 1}


def in_passes(
    run: Callable[[Problem, Named], Named], whole: Problem, named: Named
) -> dict[str, Tensor]:
    """Equals `run(whole, named)`. A result is named like the argument whose gradient it is."""
    stride = _kv_heads_per_pass(whole, named["q"])
    if stride >= whole.kv_heads:
        return dict(run(whole, named))
    results: dict[str, Tensor] = {}
    for first in range(0, whole.kv_heads, stride):
        heads = range(first, min(first + stride, whole.kv_heads))
        part = whole._replace(q_heads=len(heads) * whole.group, kv_heads=len(heads))
        given = {name: _of_heads(name, x, heads, whole) for name, x in named.items()}
        _store(run(part, given), results, heads, whole)
    return results


def _kv_heads_per_pass(whole: Problem, q: Tensor) -> int:
    enough = _CPU_QUERIES if q.is_cpu else _GPU_QUERIES
    passes = min(max(q.shape[:-1].numel() // enough, 1), _MAX_PASSES)
    return -(-whole.kv_heads // passes)


def _store(new: Named, results: dict[str, Tensor], heads: range, whole: Problem) -> None:
    for name, x in new.items():
        if name not in results:
            shape, dim = list(x.shape), _head_dim(name, whole)
            shape[dim] = shape[dim] // len(heads) * whole.kv_heads
            results[name] = x.new_empty(shape)
        _of_heads(name, results[name], heads, whole).copy_(x)


def _of_heads(name: str, x: Any, heads: range, whole: Problem) -> Any:
    """The part of x that belongs to these KV heads."""
    if x is None:
        return None
    if name == "seed":
        # Each pass must drop differently. Blocks vary the seed's bits from 0 up, and ranks from 32.
        return x ^ (heads.start << 16)
    each = 1 if name in ("k", "v") else whole.group
    return x.narrow(_head_dim(name, whole), heads.start * each, len(heads) * each)


def _head_dim(name: str, whole: Problem) -> int:
    return _HEAD_DIMS.get(name, whole.layout.index("h"))
