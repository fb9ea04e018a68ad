"""Each feature at its usual size and at ten times that along one axis, to find quadratic costs."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask

from attnfuse_cli.benchmark.timing import best_times, peak
from attnfuse_ops import KVCache, SparseMask, attention, flex_attention

FACTOR = 10
_WINDOW = {"causal": True, "window": (64, None)}

Call = Callable[[], object]


@dataclass(frozen=True)
class Size:
    batch: int = 4
    heads: int = 4
    tokens: int = 600
    dim: int = 32
    dtype: torch.dtype = torch.float32

    def noise(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self.dtype, requires_grad=True)

    def qkv(self) -> list[torch.Tensor]:
        return [self.noise(self.batch, self.heads, self.tokens, self.dim) for _ in "qkv"]


def _trained(qkv: list[torch.Tensor], *captured: torch.Tensor, **options: Any) -> Call:
    leaves = [x for x in (*qkv, *captured, *options.values()) if getattr(x, "requires_grad", False)]

    def call() -> object:
        out = attention(*qkv, **options)
        return torch.autograd.grad(out, leaves, out.detach())

    return call


def _windowed(options: Callable[[Size], dict[str, Any]], size: Size) -> Call:
    """Under a window, the work grows only as fast as each axis does."""
    return _trained(size.qkv(), **_WINDOW, **options(size))


def _band_and_first_keys(ends: torch.Tensor, width: int) -> SparseMask:
    """Each query sees `width` keys before its end, and the first four."""
    band = SparseMask.from_ranges((ends - width).clamp(min=0), ends, len(ends))
    return band | SparseMask.from_ranges(ends * 0, ends.clamp(max=4), len(ends))


def _sparse(size: Size) -> Call:
    """The call builds the mask too."""
    qkv, ends = size.qkv(), torch.arange(size.tokens) % (size.tokens - 64) + 64
    return lambda: _trained(qkv, mask=_band_and_first_keys(ends, 64))()


def _second_derivative(size: Size) -> Call:
    """On one sequence of usually 2,000 tokens."""
    size = replace(size, batch=1, tokens=size.tokens * 10 // 3)
    qkv, mask = size.qkv(), _band_and_first_keys(torch.arange(size.tokens) + 1, 128)

    def call() -> object:
        loss = attention(*qkv, mask=mask).square().sum()
        first = torch.autograd.grad(loss, qkv, create_graph=True)
        return torch.autograd.grad(first, qkv, [x.detach() for x in first])

    return call


def _captured_band(size: Size, is_new: bool) -> Call:
    """The Flex drop-in, whose `mask_mod` reads dense booleans, on usually 1,024 tokens."""
    size = replace(size, batch=1, tokens=size.tokens * 1024 // Size.tokens)
    q, k, v = torch.randn(3, size.batch, size.heads, size.tokens, size.dim, dtype=size.dtype)
    band = torch.ones(size.tokens, size.tokens, dtype=torch.bool).tril_().triu_(-63)
    # Each row of blocks lists the diagonal and the one before. `create_block_mask` finds the same,
    # in gigabytes.
    rows = torch.arange(-(-size.tokens // 128), dtype=torch.int32)[None, None]

    def build() -> BlockMask:
        return BlockMask.from_kv_blocks(
            (rows + 1).clamp(max=2),
            torch.stack([rows, rows - 1], dim=-1),
            mask_mod=lambda b, h, i, j: band[i, j],
            seq_lengths=(size.tokens, size.tokens),
            compute_q_blocks=False,
        )

    flex_attention(q, k, v, block_mask=(used := build()))
    return lambda: flex_attention(q, k, v, block_mask=build() if is_new else used)


def _relative_bias(size: Size) -> Call:
    qkv, table = size.qkv(), size.noise(size.heads, size.tokens)
    return _trained(qkv, table, **_WINDOW, score_mod=lambda s, b, h, i, j: s + table[h, i - j])


def _packed(size: Size) -> Call:
    """One long sequence among many short ones. Both grow with `tokens`."""
    lengths = torch.tensor([0, size.tokens, *[4] * (size.tokens // 2)])
    offsets = lengths.cumsum(0)
    qkv = [size.noise(int(offsets[-1]), size.heads, size.dim) for _ in "qkv"]
    terms = {"sinks": size.noise(size.heads), "alibi": size.noise(size.heads)}
    return _trained(
        qkv, layout="thd", cu_seqlens_q=offsets, cu_seqlens_kv=offsets, **terms, **_WINDOW
    )


def _cache_step(size: Size, sequences: int, **paging: Any) -> Call:
    """A step that takes new pages, with the cache put back after it."""
    cache = KVCache(sequences, 64, size.heads, size.dim, dtype=size.dtype, **paging)
    x = torch.randn(sequences, size.heads, 2, size.dim, dtype=size.dtype)
    slots = torch.arange(sequences).flip(0)

    def call() -> object:
        cache.reset()
        return attention(x, x, x, causal=True, cache=cache, slots=slots)

    return call


def _decode(size: Size) -> Call:
    pages = size.tokens // 10
    q = torch.randn(size.batch, size.heads, 1, size.dim, dtype=size.dtype)
    pool = torch.randn(size.batch * pages, size.heads, 10, size.dim, dtype=size.dtype)
    table = torch.randperm(size.batch * pages).view(size.batch, pages)
    lengths = torch.full((size.batch,), size.tokens)
    return functools.partial(attention, q, pool, pool, page_table=table, kv_lens=lengths)


_TERMS: dict[str, Callable[[Size], dict[str, Any]]] = {
    "window": lambda size: {},
    "softcap, dropout": lambda size: {"softcap": 30.0, "dropout": 0.1},
    "sinks, ALiBi": lambda size: {"sinks": size.noise(size.heads), "alibi": size.noise(size.heads)},
    "lengths": lambda size: {"kv_lens": torch.full((size.batch,), size.tokens - 9)},
    "mask of queries": lambda size: {"mask": torch.ones(size.tokens, 1, dtype=torch.bool)},
    "mask of keys": lambda size: {"mask": torch.rand(size.batch, 1, 1, size.tokens) > 0.1},
    "bias of queries": lambda size: {"bias": size.noise(size.heads, size.tokens, 1)},
    "bias of keys": lambda size: {"bias": size.noise(size.heads, 1, size.tokens)},
}
_EVERY_AXIS = ("batch", "heads", "tokens", "dim")
# Each feature's call, and the axes that it grows along.
FEATURES: dict[str, tuple[Callable[[Size], Call], tuple[str, ...]]] = {
    **{name: (functools.partial(_windowed, x), _EVERY_AXIS) for name, x in _TERMS.items()},
    "sparse mask": (_sparse, _EVERY_AXIS),
    "second derivative, sparse mask": (_second_derivative, ("tokens",)),
    "BlockMask, dense band": (functools.partial(_captured_band, is_new=False), ("tokens",)),
    "the same, first use": (functools.partial(_captured_band, is_new=True), ("tokens",)),
    "score_mod": (_relative_bias, _EVERY_AXIS),
    "packed, skewed": (_packed, _EVERY_AXIS[1:]),
    "paged decode": (_decode, _EVERY_AXIS),
    "cache step with slots": (lambda size: _cache_step(size, 250 * size.batch), ("batch",)),
    # Here the tokens are the pool's, and the work stays the same.
    "cache step, larger pool": (
        lambda size: _cache_step(
            replace(size, heads=1, dim=8), 16, page_size=4, num_pages=170 * size.tokens
        ),
        ("tokens",),
    ),
}
ROWS = sum(len(axes) for _, axes in FEATURES.values())


def measure(dtype: torch.dtype, peers: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Each row has its figures at the usual size, and at the larger one."""
    usual = Size(dtype=dtype)
    for feature, (make, axes) in FEATURES.items():
        for axis in axes:
            larger = replace(usual, **{axis: FACTOR * getattr(usual, axis)})
            calls = {"usual": make(usual), "larger": make(larger)}
            peaks = [peak(call) for call in calls.values()]
            seconds = [*best_times(calls, rounds=1).values()]
            yield {"feature": feature, "axis": axis, "seconds": seconds, "peak_bytes": peaks}
