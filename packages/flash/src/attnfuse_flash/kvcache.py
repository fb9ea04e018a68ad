"""`flash_attn_with_kvcache`: appends to the caller's own cache, and attends over it in place."""

from typing import Any

import torch
from torch import Tensor

from attnfuse_core import require
from attnfuse_core.contents import is_readable
from attnfuse_core.validation import check_integers
from attnfuse_flash.conventions import Window, attend, check_shape, window_of
from attnfuse_flash.layers.rotary import rotated
from attnfuse_ops.runtime.arguments import as_type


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
        rotary_cos, rotary_sin: [positions, D / 2 or less]. To rotate q and the new keys, which sit
            at `cache_seqlens` and after. With neither `causal` nor a window, all of q sits there.
        cache_seqlens: Where each sequence ends before this call. The caller advances it.
            -1 marks a row that only pads the batch: it writes nothing, and gives zeros.
        cache_batch_idx: [B] the row of each sequence. By default its own.
        cache_leftpad: [B] where each sequence starts in its row. No key before that is read.
        block_table: [B, blocks] the blocks of each sequence. A row of -1 is padding too.
        num_splits: 1 gives a sequence the same bits alone as in any batch. Any other value is a
            hint, which the kernels don't need: they split the keys to fill the device.
    """
    _check_combination(k, v, rotary_cos, rotary_sin, cache_seqlens)
    check_shape("q", q, "batch, seqlen, nheads, headdim")
    batch, device = q.shape[0], q.device
    keys, values = pool_of("k_cache", k_cache), pool_of("v_cache", v_cache)
    table = _table(batch, keys, cache_batch_idx, block_table)
    room = keys.shape[2] * (1 if table is None else table.shape[1])
    lengths, live = None, None
    if cache_seqlens is not None or table is not None or cache_leftpad is not None:
        lengths = _lengths(room if cache_seqlens is None else cache_seqlens, batch, device)
        live = _live_rows(lengths, block_table)

    call: dict[str, Any] = {"page_table": table}
    if cache_leftpad is not None:
        _check_integers("cache_leftpad", cache_leftpad, "batch", batch)
        call["kv_starts"] = cache_leftpad
    if as_type("num_splits", num_splits, int) == 1:
        call["batch_invariant"] = True
    with torch.no_grad():
        if k is not None and v is not None and lengths is not None:
            _check_new_tokens(k, v, k_cache, v_cache, batch)
            positions = _positions(lengths, k.shape[1], live)
            starts, lengths = lengths, lengths + k.shape[1]
            rule = "cache_seqlens must leave the cache room for the new tokens, or be -1"
            require((positions >= 0) & (positions < room), rule, starts)
            if rotary_cos is not None and rotary_sin is not None:
                in_order = causal or any(side is not None for side in window_of(window_size))
                q_positions = _positions(starts, q.shape[1] if in_order else 1, live)
                q = rotated(q, rotary_cos, rotary_sin, q_positions, rotary_interleaved)
                k = rotated(k, rotary_cos, rotary_sin, positions, rotary_interleaved)
            _write((k_cache, v_cache), (k, v), _places(positions, table, keys, live), live)

        if table is None:
            keys, values = k_cache[:batch], v_cache[:batch]
        if lengths is not None:
            call["kv_lens"] = _or_zero(lengths, live)
        scores = softmax_scale, causal, window_size, softcap, alibi_slopes
        return attend(q, keys, values, *scores, return_softmax_lse, layout="bshd", **call)


def pool_of(name: str, cache: Tensor) -> Tensor:
    """A view with the axes of attnfuse's pages."""
    check_shape(name, cache, "rows or blocks, tokens, nheads_k, headdim")
    return cache.transpose(1, 2)


def _table(
    batch: int, pool: Tensor, rows: Tensor | None, block_table: Tensor | None
) -> Tensor | None:
    """The page table, with a contiguous cache's row as one page. None if sequence b is row b."""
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


def _lengths(given: int | Tensor, batch: int, device: torch.device) -> Tensor:
    if isinstance(given, Tensor):
        given = given if given.dim() else given.expand(batch)  # `jit.trace` makes ints 0-dim.
        _check_integers("cache_seqlens", given, "batch", batch)
        return given
    return torch.full((batch,), as_type("cache_seqlens", given, int), device=device)


def _live_rows(lengths: Tensor, block_table: Tensor | None) -> Tensor | None:
    """[B]: False for a row that only pads the batch. None if there is plainly no such row."""
    if block_table is not None and block_table.shape[1]:
        lengths = lengths.masked_fill(block_table.amax(dim=1) == -1, -1)
    return None if is_readable(lengths) and -1 not in lengths.tolist() else lengths != -1


def _or_zero(x: Tensor, live: Tensor | None) -> Tensor:
    """x, [B] or [B, S], with zeros in the rows of padding."""
    return x if live is None else x * (live if x.dim() == 1 else live[:, None])


def _positions(starts: Tensor, count: int, live: Tensor | None) -> Tensor:
    return _or_zero(starts[:, None] + torch.arange(count, device=starts.device), live)


def _places(
    positions: Tensor, table: Tensor | None, pool: Tensor, live: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The row or block of each new token, and its place in that."""
    if table is None:
        return torch.arange(positions.shape[0], device=pool.device)[:, None], positions
    pages = _or_zero(table.gather(1, positions // pool.shape[2]), live)
    # Indexing would take -1 for the last page, which may be another sequence's.
    rule = "block_table and cache_batch_idx must name blocks or rows that the cache has"
    require((pages >= 0) & (pages < pool.shape[0]), rule, pages)
    return pages, positions % pool.shape[2]


def _write(
    caches: tuple[Tensor, Tensor],
    tokens: tuple[Tensor, Tensor],
    places: tuple[Tensor, Tensor],
    live: Tensor | None,
) -> None:
    """Writes the tokens. Filtering out padding rows would sync, so they make harmless writes.

    Each repeats the first live row's write. If no row is live, they write back the old values.
    """
    if live is None or not live.shape[0]:
        caches[0][places], caches[1][places] = tokens
        return
    is_any_live, first_live = live.max(dim=0)
    rows = torch.arange(live.shape[0], device=live.device).where(live, first_live)
    places = places[0][rows], places[1][rows]
    for cache, new in zip(caches, tokens, strict=True):
        cache[places] = new[rows].where(is_any_live, cache[places])


def _check_combination(k: Any, v: Any, cos: Any, sin: Any, cache_seqlens: Any) -> None:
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
    check_integers(name, x)
