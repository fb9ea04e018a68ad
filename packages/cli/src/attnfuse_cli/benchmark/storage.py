"""A step on a long int8 cache, against the same step on a bfloat16 one."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse_cli.benchmark.measure import largest_error
from attnfuse_cli.benchmark.timing import best_times
from attnfuse_cli.common import CommandError
from attnfuse_ops import KVCache, attention

_BATCH, _HEADS, _BFLOAT16_BYTES = 4, 8, 256 << 20
_HEAD_DIMS = 64, 128
_STORAGES = {"int8": torch.int8, "bfloat16": torch.bfloat16}
ROWS = len(_HEAD_DIMS)


def measure(dtype: torch.dtype, peers: Sequence[str]) -> Iterator[dict[str, Any]]:
    """With one query a KV head, so that the time is that of reading the cache."""
    for dim in _HEAD_DIMS:
        torch.manual_seed(0)
        tokens = _BFLOAT16_BYTES // (4 * _BATCH * _HEADS * dim)
        q = torch.randn(_BATCH, _HEADS, 1, dim, dtype=dtype)
        k, v = torch.randn(2, 1, _HEADS, tokens, dim, dtype=dtype).expand(-1, _BATCH, -1, -1, -1)
        steps = {}
        for name, storage in _STORAGES.items():
            cache = KVCache(_BATCH, tokens + 1, _HEADS, dim, dtype=dtype, storage=storage)
            attention(q[:, :, :0], k, v, cache=cache)
            steps[name] = functools.partial(_step, q, cache)
        if not (error := largest_error([steps["int8"]()], [steps["bfloat16"]()])) < 0.05:
            raise CommandError(f"an int8 cache and a bfloat16 one differ by {error:.1e}")
        yield {
            "model": "",
            "shape": f"{_BATCH}x{_HEADS}x1/{tokens}x{dim}",
            "seconds": best_times(steps),
        }


def _step(q: Tensor, cache: KVCache) -> Tensor:
    out: Tensor = attention(q, q.flip(-1) / 2, q, cache=cache)
    cache.rollback(1)
    return out
