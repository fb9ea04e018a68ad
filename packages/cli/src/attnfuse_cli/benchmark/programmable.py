"""Sparse masks and score functions, against compiled FlexAttention and our own fixed features."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

import attnfuse_ops
from attnfuse_cli.benchmark.measure import tolerance
from attnfuse_cli.benchmark.timing import best_times
from attnfuse_cli.common import CommandError
from attnfuse_core import ScoreMod
from attnfuse_ops import SparseMask, attention
from attnfuse_ops.masks.sparse.mask_program import MaskMod

Row = dict[str, Any]

_DROP_IN: Callable[..., Any] = attnfuse_ops.flex_attention
_compiled: Callable[..., Any] = functools.partial(torch.compile, dynamic=False, fullgraph=True)
_HEADS, _DIM = 8, 64
_MASKED_TOKENS, _SCORED_TOKENS, _PACKED_TOKENS = 4096, 2048, 64_000
_DRAFTS = 63  # a binary tree of guesses, at the end of the keys


def document_starts(tokens: int) -> Tensor:
    """Where each token's document starts. They are 100 to 1,500 tokens long."""
    lengths = torch.randint(100, 1500, (tokens,), generator=torch.Generator().manual_seed(0))
    starts = lengths.cumsum(0) - lengths
    return starts[torch.searchsorted(starts, torch.arange(tokens), right=True) - 1]


def _documents() -> MaskMod:
    starts = document_starts(_MASKED_TOKENS)
    return lambda b, h, i, j: (starts[i] <= j) & (j <= i)


def _prefix() -> MaskMod:
    return lambda b, h, i, j: (j < 1000) | (j <= i)


def _neighbourhood() -> MaskMod:
    """13 by 13 pixels of a square image."""
    side = 64
    return lambda b, h, i, j: (
        ((i // side - j // side).abs() < 7) & ((i % side - j % side).abs() < 7)
    )


def _tree() -> MaskMod:
    nodes, first = torch.arange(1, _DRAFTS + 1), _MASKED_TOKENS - _DRAFTS
    is_ancestor = (nodes[:, None, None] >> torch.arange(6) == nodes[:, None]).any(dim=2)
    return lambda b, h, i, j: (j < first) | is_ancestor[i, (j - first).clamp(min=0)]


def _dense_band() -> MaskMod:
    band = torch.ones(_MASKED_TOKENS, _MASKED_TOKENS, dtype=torch.bool).tril_().triu_(-63)
    return lambda b, h, i, j: band[i, j]


def _relative_bias() -> ScoreMod:
    table = torch.randn(_HEADS, 2 * _SCORED_TOKENS)
    return lambda score, b, h, i, j: score + table[h, i - j + _SCORED_TOKENS]


def _alibi() -> ScoreMod:
    slopes = 0.5 ** torch.arange(1.0, _HEADS + 1)
    return lambda score, b, h, i, j: score - slopes[h] * (i - j).abs()


def _softcap() -> ScoreMod:
    return lambda score, b, h, i, j: 30 * torch.tanh(score / 30)


_MASKS = {
    "documents": (_documents, _MASKED_TOKENS),
    "prefix LM": (_prefix, _MASKED_TOKENS),
    "2-D neighbourhood": (_neighbourhood, _MASKED_TOKENS),
    "speculative tree": (_tree, _DRAFTS),
    "band, read from booleans": (_dense_band, _MASKED_TOKENS),
}
_FUNCTIONS = {"relative bias": _relative_bias, "ALiBi": _alibi, "softcap": _softcap}
ROWS = len(_MASKS) + len(_FUNCTIONS) + 1


def measure(dtype: torch.dtype, peers: Sequence[str]) -> Iterator[Row]:
    def inputs(q_len: int, kv_len: int) -> list[Tensor]:
        return [torch.randn(1, _HEADS, n, _DIM, dtype=dtype) for n in (q_len, kv_len, kv_len)]

    def with_flex(qkv: list[Tensor], **call: Any) -> dict[str, Callable[[], Any]]:
        if "flex" not in peers:
            return {}
        return {"flex": functools.partial(_compiled(flex.flex_attention), *qkv, **call)}

    torch.manual_seed(0)
    for name, (make_mask, q_len) in _MASKS.items():
        torch.compiler.reset()
        qkv, sizes = inputs(q_len, _MASKED_TOKENS), (make_mask(), None, None, q_len, _MASKED_TOKENS)
        blocks, mask = flex.create_block_mask(*sizes, "cpu"), SparseMask.from_function(*sizes)
        calls: dict[str, Callable[[], Any]] = {
            "attnfuse": functools.partial(attention, *qkv, mask=mask),
            "drop-in": functools.partial(_DROP_IN, *qkv, block_mask=blocks),
            "compiled": functools.partial(_compiled(attention), *qkv, mask=mask),
            "drop-in, compiled": functools.partial(_compiled(_DROP_IN), *qkv, block_mask=blocks),
        }
        yield _race(name, qkv, calls | with_flex(qkv, block_mask=blocks))

    for name, make_function in _FUNCTIONS.items():
        torch.compiler.reset()
        qkv, score_mod = inputs(_SCORED_TOKENS, _SCORED_TOKENS), make_function()
        calls = {"attnfuse": functools.partial(attention, *qkv, score_mod=score_mod, backend="cpu")}
        yield _race(name, qkv, calls | with_flex(qkv, score_mod=score_mod))

    qkv = [x.transpose(1, 2).contiguous() for x in inputs(_PACKED_TOKENS, _PACKED_TOKENS)]
    starts = document_starts(_PACKED_TOKENS)
    mask = SparseMask.from_ranges(starts, torch.arange(_PACKED_TOKENS) + 1, _PACKED_TOKENS)
    offsets = torch.cat([starts.unique(), torch.tensor([_PACKED_TOKENS])])
    packing: dict[str, Any] = {"layout": "thd", "cu_seqlens_q": offsets, "cu_seqlens_kv": offsets}
    calls = {
        "attnfuse": functools.partial(attention, *qkv, layout="bshd", mask=mask),
        "packed": functools.partial(attention, *(x[0] for x in qkv), **packing, causal=True),
    }
    yield _race("documents", [x.transpose(1, 2) for x in qkv], calls)


def _race(name: str, qkv: list[Tensor], calls: dict[str, Callable[[], Any]]) -> Row:
    """Each contender's first call is timed too, and must agree with ours."""
    first, results = {}, {}
    for contender, call in calls.items():
        start = time.perf_counter()
        results[contender] = call().float()
        first[contender] = time.perf_counter() - start
        error = (results[contender] - results["attnfuse"]).abs().max()
        if not error <= tolerance(qkv[0].dtype) * results["attnfuse"].max():
            raise CommandError(f"on {name}, {contender} and attnfuse differ by {error:.1e}")
    q_len, kv_len = qkv[0].shape[2], qkv[1].shape[2]
    shape = f"1x{_HEADS}x{kv_len if q_len == kv_len else f'{q_len}/{kv_len}'}x{_DIM}"
    seconds = best_times(calls, rounds=3)
    return {"model": name, "shape": shape, "seconds": seconds, "first_seconds": first}
