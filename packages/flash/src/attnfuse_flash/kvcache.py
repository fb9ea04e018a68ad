"""`flash_attn_with_kvcache`: appends to the caller's own cache, and attends over it in place."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfuse_core import require
from attnfuse_core.contents import is_readable
from attnfuse_flash.conventions import (
    Window,
    attend,
    check_integer_shape,
    check_shape,
    pool_of,
    window_of,
)
from attnfuse_flash.ops.triton.rotary import rotated
from attnfuse_flash.packing import Batch, check_offsets, locate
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
    cache = Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    rotary = Rotary(rotary_cos, rotary_sin, rotary_interleaved, has_diagonal(causal, window_size))
    with torch.no_grad():
        q, keys, values, batch = append(q, k, v, cache, rotary, num_splits, Offsets())
        keys, values = batch.keys("k_cache", keys), batch.keys("v_cache", values)
        scores = softmax_scale, causal, window_size, softcap, alibi_slopes
        return attend(q, keys, values, *scores, return_softmax_lse, **batch.call)


class Cache(NamedTuple):
    """The caller's cache, and where each sequence lies in it."""

    k: Tensor
    v: Tensor
    seqlens: int | Tensor | None
    batch_idx: Tensor | None
    leftpad: Tensor | None
    table: Tensor | None
    table_name: str = "block_table"


class Rotary(NamedTuple):
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    in_order: bool  # Otherwise all of a sequence's queries sit at its first new position.
    starts: Tensor | None = None  # By default, where the new tokens are written.


class Offsets(NamedTuple):
    """For packed queries, and packed new keys."""

    q: Tensor | None = None
    longest_q: int | None = None
    k: Tensor | None = None


class _Tokens(NamedTuple):
    """Each field broadcasts to [B, S], or to [T, 1] for packed tokens."""

    sequences: Tensor
    steps: Tensor  # how far each token is from the first new one of its sequence
    live: Tensor | None  # [B] or [T]. False for a row of padding

    @classmethod
    def of(cls, x: Tensor, offsets: Tensor | None, live: Tensor | None) -> "_Tokens":
        if offsets is None:
            sequences, steps = (torch.arange(n, device=x.device) for n in x.shape[:2])
            return cls(sequences[:, None], steps, live)
        sequences, steps, is_real = locate("cu_seqlens", offsets, x.shape[0])
        live = is_real if live is None else is_real & live[sequences]
        return cls(sequences[:, None], steps[:, None], live)

    def positions(self, starts: Tensor, in_order: bool = True) -> Tensor:
        first = starts[self.sequences]
        return _or_zero(first + self.steps if in_order else first, self.live)


def has_diagonal(causal: bool, window_size: Window) -> bool:
    return causal or any(side is not None for side in window_of(window_size))


def append(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache: Cache,
    rotary: Rotary,
    num_splits: int,
    offsets: Offsets,
) -> tuple[Tensor, Tensor, Tensor, Batch]:
    """Rotates and writes the new tokens. Returns the q, k and v to attend to, and how they lie."""
    _check_combination(k, v, cache.seqlens, rotary, offsets)
    if offsets.q is None:
        check_shape("q", q, "batch, seqlen, nheads, headdim")
        batch = q.shape[0]
        call: dict[str, Any] = {"layout": "bshd"}
    else:
        check_shape("q", q, "total, nheads, headdim")
        batch = check_offsets("cu_seqlens_q", offsets.q, q.shape[0]).shape[0]
        call = {"layout": "thd", "cu_seqlens_q": offsets.q, "max_seqlen_q": offsets.longest_q}
    pool, _ = pool_of("k_cache", cache.k), pool_of("v_cache", cache.v)
    table = call["page_table"] = _table(batch, pool, cache, needs_one=offsets.q is not None)
    room = pool.shape[2] * (1 if table is None else table.shape[1])
    lengths, live = None, None
    if cache.seqlens is not None or table is not None or cache.leftpad is not None:
        lengths = _lengths(room if cache.seqlens is None else cache.seqlens, batch, q.device)
        live = _live_rows(lengths, cache.table)
    if cache.leftpad is not None:
        check_integer_shape("cache_leftpad", cache.leftpad, "batch", batch=batch)
        call["kv_starts"] = cache.leftpad
    if as_type("num_splits", num_splits, int) == 1:
        call["batch_invariant"] = True

    if k is not None and v is not None and lengths is not None:
        k, v, counts = _new_tokens(k, v, cache, batch, offsets.k)
        new, starts, lengths = _Tokens.of(k, offsets.k, live), lengths, lengths + counts
        positions = new.positions(starts)
        rule = "cache_seqlens must leave the cache room for the new tokens, or be -1"
        require((positions >= 0) & (positions < room), rule, starts)
        if rotary.cos is not None and rotary.sin is not None:
            if rotary.starts is not None:
                check_integer_shape("rotary_seqlens", rotary.starts, "batch", batch=batch)
                starts = rotary.starts
            at = _Tokens.of(q, offsets.q, live).positions(starts, rotary.in_order)
            at = at if offsets.q is None else at[:, 0]
            q = rotated(q, rotary.cos, rotary.sin, at, rotary.interleaved)
            k = rotated(k, rotary.cos, rotary.sin, new.positions(starts), rotary.interleaved)
        places = _places(new, positions, table, pool, cache.table_name)
        _write((cache.k, cache.v), (k, v), places, new.live)

    if lengths is not None:
        call["kv_lens"] = _or_zero(lengths, live)
    if table is None:
        return q, cache.k[:batch], cache.v[:batch], Batch(call)
    return q, cache.k, cache.v, Batch(call)


def _table(batch: int, pool: Tensor, cache: Cache, needs_one: bool) -> Tensor | None:
    """The page table, with a contiguous cache's row as one page. None if sequence b is row b."""
    if cache.table is not None:
        if cache.batch_idx is not None:
            raise ValueError(f"cache_batch_idx must be None with a {cache.table_name}")
        check_integer_shape(cache.table_name, cache.table, "batch, blocks", batch=batch)
        return cache.table
    if cache.batch_idx is not None:
        check_integer_shape("cache_batch_idx", cache.batch_idx, "batch", batch=batch)
        return cache.batch_idx[:, None]
    if pool.shape[0] < batch:
        raise ValueError(f"k_cache must have q's {batch} rows at least, got {pool.shape[0]}")
    return torch.arange(batch, device=pool.device)[:, None] if needs_one else None


def _lengths(given: int | Tensor, batch: int, device: torch.device) -> Tensor:
    if isinstance(given, Tensor):
        given = given if given.dim() else given.expand(batch)  # `jit.trace` makes ints 0-dim.
        check_integer_shape("cache_seqlens", given, "batch", batch=batch)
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


def _places(
    new: _Tokens, positions: Tensor, table: Tensor | None, pool: Tensor, table_name: str
) -> tuple[Tensor, Tensor]:
    """The row or block of each new token, and its place in that."""
    if table is None:
        return new.sequences, positions
    pages = _or_zero(table[new.sequences, positions // pool.shape[2]], new.live)
    # Indexing would take -1 for the last page, which may be another sequence's.
    rule = f"{table_name} and cache_batch_idx must name blocks or rows that the cache has"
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


def _check_combination(k: Any, v: Any, seqlens: Any, rotary: Rotary, offsets: Offsets) -> None:
    for name, given, other, needed in (
        ("k", k, "v", v),
        ("v", v, "k", k),
        ("k", k, "cache_seqlens", seqlens),
        ("rotary_cos", rotary.cos, "rotary_sin", rotary.sin),
        ("rotary_sin", rotary.sin, "rotary_cos", rotary.cos),
        ("rotary_cos", rotary.cos, "k", k),
        ("rotary_seqlens", rotary.starts, "rotary_cos", rotary.cos),
    ):
        if given is not None and needed is None:
            raise ValueError(f"{name} needs {other}, got None")


def _new_tokens(
    k: Tensor, v: Tensor, cache: Cache, batch: int, offsets: Tensor | None
) -> tuple[Tensor, Tensor, int | Tensor]:
    """k and v, with a row for each token if they are packed, and how many each sequence adds.

    Without these checks, writing would broadcast a wrong shape, or fail between k and v.
    """
    leading = "batch, seqlen_new" if offsets is None else "total_new"
    axes = f"{leading}, nheads_k, headdim"
    check_shape("k", k, axes)
    sizes = {"batch": batch, "seqlen_new": k.shape[1]}
    sizes = sizes if offsets is None else {"total_new": k.shape[0]}
    rows, tokens, heads, _ = cache.k.shape
    check_shape("v_cache", cache.v, "rows, tokens, nheads_k, headdim", rows=rows, tokens=tokens)
    for name, x, held in (("k", k, cache.k), ("v", v, cache.v)):
        check_shape(name, x, axes, **sizes, nheads_k=heads, headdim=held.shape[3])
        if (x.dtype, x.device) != (held.dtype, held.device):
            raise TypeError(
                f"{name} must be {held.dtype} on {held.device} like {name}_cache, "
                f"got {x.dtype} on {x.device}"
            )
    if offsets is None:
        return k, v, k.shape[1]
    counts = check_offsets("cu_seqlens_k_new", offsets, k.shape[0], offsets=batch + 1)
    return k[:, None], v[:, None], counts
