"""FlashAttention 3's `flash_attn_interface`.

It differs from flash-attn 2 in the order of its arguments, and has no dropout or ALiBi. `lse` is
-inf for a query that sees no key. Three arguments change the scores:

- `qv`, shaped like the output, adds `qv · v` to each `q · k`, as multi-head latent attention does.
- `q_descale`, `k_descale` and `v_descale`, each [B, Hkv], are the scales of float8_e4m3fn q, k and
  v. The output is then bfloat16, and there are no gradients.
- `attention_chunk` cuts the keys into chunks of that size, and a query sees only the chunk that
  its diagonal is in.

`pack_gqa`, `sm_margin`, `scheduler_metadata` and `num_splits` tune FlashAttention's own kernels,
and change no result. attnfuse's kernels make those choices themselves. The one exception is
`num_splits=1` in `flash_attn_with_kvcache`, which asks for the same bits in any batch.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfuse_core import UnsupportedError
from attnfuse_flash import kvcache, packing, passes
from attnfuse_flash.conventions import Window, attend, check_like, check_shape, split_qkv, window_of
from attnfuse_flash.packing import Batch
from attnfuse_ops.runtime.arguments import as_type, check_is_tensor

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over a batch of sequences of one length. q, k and v are [B, S, H, D].

    Returns the output. With `return_attn_probs`, it returns that and `lse`, [B, H, S].
    """
    descale = q_descale, k_descale, v_descale
    scores = _Scores(softmax_scale, causal, window_size, attention_chunk, softcap, qv, descale)
    return _attend(q, k, v, packing.padded(), scores, return_attn_probs, deterministic)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on qkv, [B, S, 3, H, D], or [B, S, Hq + 2 * Hkv, D] with `num_heads_q`."""
    q, k, v = split_qkv(qkv, num_heads_q)
    descale = q_descale, k_descale, v_descale
    scores = _Scores(softmax_scale, causal, window_size, attention_chunk, softcap, None, descale)
    return _attend(q, k, v, packing.padded(), scores, return_attn_probs, deterministic)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over packed sequences. q, k and v are [T, H, D], and `lse` is [H, T].

    `seqused_q` and `seqused_k`, [B], say how many tokens at the start of each sequence count. The
    others may hold anything, and get zeros as their outputs and gradients.
    """
    offsets, longest = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    batch = packing.packed(q, k, offsets, longest, seqused_q, seqused_k)
    descale = q_descale, k_descale, v_descale
    scores = _Scores(softmax_scale, causal, window_size, attention_chunk, softcap, qv, descale)
    return _attend(q, k, v, batch, scores, return_attn_probs, deterministic)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caller's cache, and attends over it, without gradients.

    It takes the arguments of flash-attn 2's function, with `page_table` for `block_table`, and:

    Args:
        cu_seqlens_q, max_seqlen_q: The offsets of packed queries, [T, H, D], and their longest run.
        cu_seqlens_k_new: The offsets of packed new keys and values.
        rotary_seqlens: [B] the positions to rotate the new tokens from. By default `cache_seqlens`.

    Returns:
        The output. With `return_softmax_lse`, that, `lse` and two empty tensors, which stand for
        FlashAttention's scratch buffers.
    """
    descale = q_descale, k_descale, v_descale
    scores = _Scores(softmax_scale, causal, window_size, attention_chunk, softcap, qv, descale)
    cache = kvcache.Cache(
        k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table, "page_table"
    )
    in_order = kvcache.has_diagonal(causal, window_size) or attention_chunk > 0
    rotary = kvcache.Rotary(rotary_cos, rotary_sin, rotary_interleaved, in_order, rotary_seqlens)
    offsets = kvcache.Offsets(cu_seqlens_q, max_seqlen_q, cu_seqlens_k_new)
    with torch.no_grad():
        step = kvcache.append(q, k, v, cache, rotary, num_splits, offsets)
        results = _attend(*step, scores, return_softmax_lse)
    return _with_scratch(*results) if return_softmax_lse else results


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges the results of attending to separate parts of the keys.

    Args:
        out_partial: [parts, B, S, H, D].
        lse_partial: [parts, B, S, H]. Where it is -inf, `out_partial` may hold anything.
        out: A tensor to write the output into.
        out_dtype: The output's dtype. By default that of `out_partial`.

    Returns:
        The output, [B, S, H, D], and its `lse`, [B, S, H].
    """
    check_shape("out_partial", out_partial, "parts, batch, seqlen, nheads, headdim")
    check_like("lse_partial", lse_partial, out_partial.shape[:-1])
    lse = lse_partial.logsumexp(dim=0)
    shares = (lse_partial - lse).exp()[..., None]
    terms = (out_partial * shares).where(lse_partial[..., None] != -torch.inf, 0)
    merged = terms.sum(dim=0).to(out_dtype or out_partial.dtype)
    return _written("out", merged, out), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *more: Any,
    **named: Any,
) -> Tensor:
    """Returns an empty tensor to pass as `scheduler_metadata`.

    FlashAttention plans a step's tiles here, ahead of time. attnfuse's kernels divide their own
    work in each call, so the plan has nothing to hold.
    """
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, `lse` and two empty tensors. With any argument of a cache, k and v are one."""
    window, descale = (window_size_left, window_size_right), (q_descale, k_descale, v_descale)
    of_cache = [k_new, v_new, cu_seqlens_k_new, page_table, kv_batch_idx]
    of_cache += [rotary_cos, rotary_sin, seqlens_rotary]
    if cu_seqlens_k is None:
        of_cache += [cu_seqlens_q, leftpad_k]
    if all(x is None for x in of_cache):
        offsets, longest = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
        batch = _batch(q, k, offsets, longest, seqused_q, seqused_k, leftpad_k)
        scores = _Scores(softmax_scale, causal, window, attention_chunk, softcap, qv, descale)
        out, lse = _attend(q, k, v, batch, scores, True)
    elif cu_seqlens_k is not None or seqused_q is not None:
        raise UnsupportedError("cu_seqlens_k and seqused_q can't be used with a cache's arguments")
    else:
        out, lse, *_ = flash_attn_with_kvcache(
            q, k, v, k_new, v_new, qv, rotary_cos, rotary_sin, seqused_k, kv_batch_idx, leftpad_k,
            page_table, cu_seqlens_q, cu_seqlens_k_new, max_seqlen_q, seqlens_rotary, *descale,
            softmax_scale, causal, window, attention_chunk, softcap, rotary_interleaved,
            return_softmax_lse=True,
        )  # fmt: skip
    return _with_scratch(_written("out_", out, out_), lse)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # Spelled as FlashAttention spells it.
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Writes dq, dk and dv. `out` and `softmax_lse` may cover more keys than these."""
    offsets, longest = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    batch = _batch(q, k, offsets, longest, sequed_q, sequed_k)
    scores = softmax_scale, is_causal, (window_size_left, window_size_right), softcap, None
    results = dout, out, softmax_lse
    return passes.backward(results, (q, k, v), (dq, dk, dv), batch, scores, deterministic)


class _Scores(NamedTuple):
    scale: float | None
    causal: bool
    window: Window
    chunk: int
    softcap: float
    qv: Tensor | None
    descale: tuple[Tensor | None, Tensor | None, Tensor | None]


def _batch(
    q: Tensor,
    k: Tensor,
    offsets: tuple[Tensor | None, Tensor | None],
    longest: tuple[int | None, int | None],
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    leftpad_k: Tensor | None = None,
) -> Batch:
    if offsets[0] is None and offsets[1] is None:
        return packing.padded(seqused_q, seqused_k)
    return packing.packed(q, k, offsets, longest, seqused_q, seqused_k, leftpad_k)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    scores: _Scores,
    return_lse: bool,
    deterministic: bool = False,
) -> Any:
    for name, x in zip("qkv", (q, k, v), strict=True):
        check_is_tensor(name, x)
    is_fp8, call, window = q.dtype == torch.float8_e4m3fn, dict(batch.call), scores.window
    if scores.qv is not None:
        if is_fp8:
            raise UnsupportedError("qv can't be used with float8_e4m3fn tensors")
        check_like("qv", scores.qv, (*q.shape[:-1], v.shape[-1]))
        q, k = torch.cat([q, scores.qv], dim=-1), torch.cat([k, v], dim=-1)
    q, heads_k = batch.queries(q), k.shape[-2]
    k, v = batch.keys("k", k), batch.keys("v", v)

    # Pages may be shared, but scales are a sequence's own. So they go on q and on the output.
    of_q, of_k, of_v = (
        _by_query(f"{name}_descale", x, q, heads_k, call)
        for name, x in zip("qkv", scores.descale, strict=True)
    )
    if is_fp8:
        q, call["descale"] = (q.float() * (of_q * of_k)).bfloat16(), (1.0, 1.0, 1.0)
    if (chunk := as_type("attention_chunk", scores.chunk, int)) > 0:
        call["score_mod"] = _within_chunks(chunk, q, k, call)
        # The window hides nothing more, but lets a kernel skip the far keys.
        window = [chunk - 1 if x is None else min(x, chunk - 1) for x in window_of(window)]

    results = attend(
        q, k, v, scores.scale, scores.causal, window, scores.softcap, None, return_lse,
        deterministic, lse_of_no_keys=-torch.inf, **call,
    )  # fmt: skip
    out = results[0] if return_lse else results
    out = batch.restored_queries((out * of_v).to(out.dtype) if is_fp8 else out)
    return (out, batch.restored_queries(results[1], -1)) if return_lse else out


def _by_query(name: str, scale: Tensor | None, q: Tensor, heads_k: int, call: Any) -> Any:
    """A [B, Hkv] scale, in a shape that broadcasts over q."""
    if scale is None:
        return 1.0
    if q.dtype != torch.float8_e4m3fn:
        raise TypeError(f"{name} needs float8_e4m3fn q, k and v, got {q.dtype}")
    offsets = call.get("cu_seqlens_q")
    count = q.shape[0] if offsets is None else offsets.shape[0] - 1
    check_shape(name, scale, "batch, nheads_k", batch=count, nheads_k=heads_k)
    scale = scale.repeat_interleave(q.shape[-2] // heads_k, dim=1)[..., None]
    if offsets is None:
        return scale[:, None]
    return scale[packing.locate("cu_seqlens_q", offsets, q.shape[0])[0]]


def _within_chunks(chunk: int, q: Tensor, k: Tensor, call: dict[str, Any]) -> Any:
    """A `score_mod` that hides the keys outside the chunk of each query's diagonal."""

    def lengths(side: str, x: Tensor) -> Any:
        if (offsets := call.get(f"cu_seqlens_{side}")) is not None:
            return offsets.diff()
        given = call.get(f"{side}_lens")
        return torch.full((x.shape[0],), x.shape[1], device=x.device) if given is None else given

    diagonals = lengths("kv", k) - lengths("q", q)
    starts = call["kv_starts"] if "kv_starts" in call else torch.zeros_like(diagonals)

    def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        is_seen = (i + diagonals[b] - starts[b]) // chunk == (j - starts[b]) // chunk
        return torch.where(is_seen, score, -torch.inf)

    return score_mod


def _written(name: str, result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    check_like(name, out, result.shape)
    return out.copy_(result)


def _with_scratch(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return out, lse, lse.new_empty(0), lse.new_empty(0)
