"""`flash_attn_with_kvcache`: appends to the caller's own cache, and attends over it in place."""

from typing import Any

import torch
from torch import Tensor

from attnfuse_core import UnsupportedError, require
from attnfuse_core.call import INTEGERS
from attnfuse_flash.conventions import Window, attend, check_shape, window_of
from attnfuse_flash.layers.rotary import rotated
from attnfuse_ops.arguments import as_type


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v after each sequence's `cache_seqlens` tokens, and attends, without gradients.

    Args:
        q, k, v: [B, S, H, D]. Without k and v, the cache is only read.
        k_cache, v_cache: [rows, room, H, D], or with a `block_table` [blocks, block size, H, D].
        rotary_cos, rotary_sin: [positions, D / 2 or less]. They turn q and the new keys, which sit
            at `cache_seqlens` and after. With neither `causal` nor a window, all of q sits there.
        cache_seqlens: Where each sequence ends before this call. The caller advances it.
        cache_batch_idx: [B] the row of each sequence. By default its own.
        cache_leftpad: [B] where each sequence starts in its row.
        block_table: [B, blocks] the blocks of each sequence.
    """
    _check_combination(k, v, rotary_cos, rotary_sin, cache_seqlens, num_splits)
    check_shape("q", q, "batch, seqlen, nheads, headdim")
    batch, device = q.shape[0], q.device
    keys, values = pool_of("k_cache", k_cache), pool_of("v_cache", v_cache)
    table = _table(batch, keys, cache_batch_idx, block_table)
    room = keys.shape[2] * (1 if table is None else table.shape[1])
    lengths = _lengths(cache_seqlens, batch, device)

    call: dict[str, Any] = {}
    if cache_leftpad is not None:
        _check_integers("cache_leftpad", cache_leftpad, "batch", batch)
        call["mask"] = torch.arange(room, device=device) >= cache_leftpad[:, None, None, None]
    with torch.no_grad():
        if k is not None and v is not None and lengths is not None:
            _check_new_tokens(k, v, k_cache, v_cache, batch)
            positions = lengths[:, None] + torch.arange(k.shape[1], device=device)
            fits = (lengths >= 0) & (lengths + k.shape[1] <= room)
            require(fits, "cache_seqlens must leave the cache room for the new tokens", lengths)
            if rotary_cos is not None and rotary_sin is not None:
                q_positions = lengths[:, None]
                if causal or any(side is not None for side in window_of(window_size)):
                    q_positions = q_positions + torch.arange(q.shape[1], device=device)
                q = rotated(q, rotary_cos, rotary_sin, q_positions, rotary_interleaved)
                k = rotated(k, rotary_cos, rotary_sin, positions, rotary_interleaved)
            places = _places(positions, table, keys)
            k_cache[places], v_cache[places] = k, v
            lengths = lengths + k.shape[1]

        if table is None:
            keys, values = k_cache[:batch], v_cache[:batch]
        else:
            call["page_table"] = table
            lengths = _lengths(room, batch, device) if lengths is None else lengths
        scores = softmax_scale, causal, window_size, softcap, alibi_slopes
        return attend(
            q, keys, values, *scores, return_softmax_lse, layout="bshd", kv_lens=lengths, **call
        )


def pool_of(name: str, cache: Tensor) -> Tensor:
    """A view with the axes of attnfuse's pages."""
    check_shape(name, cache, "rows or blocks, tokens, nheads_k, headdim")
    return cache.transpose(1, 2)


def _table(
    batch: int, pool: Tensor, rows: Tensor | None, block_table: Tensor | None
) -> Tensor | None:
    """The page table, in which a row of a contiguous cache is one page. None for the first rows."""
    if block_table is not None:
        if rows is not None:
            raise ValueError("cache_batch_idx must be None with a block_table")
        _check_integers("block_table", block_table, "batch, blocks", batch)
        return block_table
    if rows is not None:
        _check_integers("cache_batch_idx", rows, "batch", batch)
        return rows[:, None]
    if pool.shape[0] < batch:
        raise ValueError(f"k_cache must have q's {batch} rows at least, got {pool.shape[0]}")
    return None


def _lengths(given: int | Tensor | None, batch: int, device: torch.device) -> Tensor | None:
    if given is None:
        return None
    if isinstance(given, Tensor):
        _check_integers("cache_seqlens", given, "batch", batch)
        return given
    return torch.full((batch,), as_type("cache_seqlens", given, int), device=device)


def _places(positions: Tensor, table: Tensor | None, pool: Tensor) -> tuple[Tensor, Tensor]:
    """The row or block of each new token, and its place in that."""
    if table is None:
        return torch.arange(positions.shape[0], device=pool.device)[:, None], positions
    pages = table.gather(1, positions // pool.shape[2])
    # Indexing would take -1 for the last page, which may be another sequence's.
    rule = "block_table and cache_batch_idx must name blocks or rows that the cache has"
    require((pages >= 0) & (pages < pool.shape[0]), rule, pages)
    return pages, positions % pool.shape[2]


def _check_combination(
    k: Any, v: Any, cos: Any, sin: Any, cache_seqlens: Any, num_splits: int
) -> None:
    if num_splits != 0:
        raise UnsupportedError(
            f"num_splits must be 0, as each kernel decides how to split the keys, got {num_splits}"
        )
    for name, given, other, needed in (
        ("k", k, "v", v),
        ("v", v, "k", k),
        ("k", k, "cache_seqlens", cache_seqlens),
        ("rotary_cos", cos, "rotary_sin", sin),
        ("rotary_sin", sin, "rotary_cos", cos),
        ("rotary_cos", cos, "k", k),
    ):
        if given is not None and needed is None:
            raise ValueError(f"{name} needs {other}, got None")


def _check_new_tokens(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, batch: int) -> None:
    """Writing would broadcast a wrong shape, or fail between the keys and the values."""
    axes = "batch, seqlen_new, nheads_k, headdim"
    check_shape("k", k, axes)
    rows, tokens, heads, _ = k_cache.shape
    check_shape("v_cache", v_cache, "rows, tokens, nheads_k, headdim", rows=rows, tokens=tokens)
    for name, x, cache in (("k", k, k_cache), ("v", v, v_cache)):
        sizes = {"seqlen_new": k.shape[1], "nheads_k": heads, "headdim": cache.shape[3]}
        check_shape(name, x, axes, batch=batch, **sizes)
        if (x.dtype, x.device) != (cache.dtype, cache.device):
            raise TypeError(
                f"{name} must be {cache.dtype} on {cache.device} like {name}_cache, "
                f"got {x.dtype} on {x.device}"
            )


def _check_integers(name: str, x: Tensor, axes: str, batch: int) -> None:
    check_shape(name, x, axes, batch=batch)
    if x.dtype not in INTEGERS:
        raise TypeError(f"{name} must have dtype torch.int32 or torch.int64, got {x.dtype}")
