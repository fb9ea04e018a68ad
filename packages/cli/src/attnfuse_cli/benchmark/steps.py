"""A cache's step on a short sequence, against one written by hand on SDPA."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from attnfuse_cli.benchmark.timing import take_turns
from attnfuse_cli.common import CommandError
from attnfuse_ops import KVCache, attention

_HEADS, _TOKENS, _DIM, _ROUNDS = 4, 32, 32, 300
_KINDS: dict[str, dict[str, Any]] = {
    "contiguous": {},
    "paged": {"page_size": 16},
    "int8": {"storage": torch.int8},
}
ROWS = len(_KINDS)


def measure(dtype: torch.dtype, peers: Sequence[str]) -> Iterator[dict[str, Any]]:
    """The mean step in decoding a sequence from its first token, so each is at a new length."""
    torch.manual_seed(0)
    tokens = [tuple(qkv) for qkv in torch.randn(_TOKENS, 3, 1, _HEADS, 1, _DIM, dtype=dtype)]
    keys, values = torch.zeros(2, 1, _HEADS, _TOKENS, _DIM, dtype=dtype)

    def by_hand() -> Tensor:
        for n, (q, k, v) in enumerate(tokens):
            keys[:, :, n : n + 1], values[:, :, n : n + 1] = k, v
            out = scaled_dot_product_attention(q, keys[:, :, : n + 1], values[:, :, : n + 1])
        return out

    def cached(cache: KVCache) -> Tensor:
        for q, k, v in tokens:
            out: Tensor = attention(q, k, v, causal=True, cache=cache)
        return out

    for name, kind in _KINDS.items():
        cache = KVCache(1, _TOKENS, _HEADS, _DIM, dtype=dtype, **kind)
        calls: dict[str, Any] = {"attnfuse": functools.partial(cached, cache), "sdpa": by_hand}
        if not (error := (cached(cache) - by_hand()).abs().max()) < 0.02:
            raise CommandError(f"a {name} cache and SDPA differ by {error:.1e}")
        turns = {who: functools.partial(_mean_step, x, cache) for who, x in calls.items()}
        shape = f"1x{_HEADS}x{_TOKENS}x{_DIM}"
        yield {"model": name, "shape": shape, "seconds": take_turns(turns, _ROUNDS)}


def _mean_step(decode: Callable[[], Tensor], cache: KVCache) -> float:
    cache.reset()
    start = time.perf_counter()
    decode()
    return (time.perf_counter() - start) / _TOKENS
