"""Attention over padded batches and over packed sequences, as flash-attn 2 spells it.

The diagonal of `causal`, `window_size` and `alibi_slopes` ends at the last key. A negative side of
`window_size` is unbounded, and a `softcap` of 0 is none. With `return_attn_probs`, each function
returns the output, `lse` and an empty tensor, as flash-attn does without dropout.
"""

from typing import Any, NoReturn

from torch import Tensor

from attnfuse_core import UnsupportedError
from attnfuse_flash.conventions import Window, attend, check_shape
from attnfuse_flash.kvcache import flash_attn_with_kvcache as flash_attn_with_kvcache
from attnfuse_flash.kvcache import pool_of
from attnfuse_ops.runtime.arguments import as_type


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q, k and v are [B, S, H, D], and `lse` is [B, H, S]."""
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return _attend(q, k, v, scores, dropout_p, deterministic, return_attn_probs, "bshd")


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is [B, S, 2, H, D]."""
    check_shape("kv", kv, "batch, seqlen, parts, nheads_k, headdim", parts=2)
    k, v = kv.unbind(-3)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [B, S, 3, H, D]."""
    check_shape("qkv", qkv, "batch, seqlen, parts, nheads, headdim", parts=3)
    q, k, v = qkv.unbind(-3)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """q, k and v are [T, H, D], and `lse` is [H, T].

    With a `block_table`, k and v are [blocks, block size, H, D], and there are no gradients.
    """
    call: dict[str, Any] = {"cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": max_seqlen_q}
    if block_table is None:
        call |= {"cu_seqlens_kv": cu_seqlens_k, "max_seqlen_kv": max_seqlen_k}
    else:
        check_shape("block_table", block_table, "batch, blocks")
        check_shape("cu_seqlens_k", cu_seqlens_k, "batch + 1")
        k, v = pool_of("k", k), pool_of("v", v)
        room = block_table.shape[1] * k.shape[2]
        call["max_seqlen_kv"] = min(as_type("max_seqlen_k", max_seqlen_k, int), room)
        call |= {"page_table": block_table, "kv_lens": cu_seqlens_k.diff()}
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return _attend(q, k, v, scores, dropout_p, deterministic, return_attn_probs, "thd", **call)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is [T, 2, H, D]."""
    check_shape("kv", kv, "total_k, parts, nheads_k, headdim", parts=2)
    k, v = kv.unbind(-3)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale,
        causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [T, 3, H, D]."""
    check_shape("qkv", qkv, "total, parts, nheads, headdim", parts=3)
    q, k, v = qkv.unbind(-3)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p, softmax_scale, causal,
        window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scores: tuple[float | None, bool, Window, float, Tensor | None],
    dropout_p: float,
    deterministic: bool,
    return_attn_probs: bool,
    layout: str,
    **more: Any,
) -> Any:
    if return_attn_probs and dropout_p:
        raise UnsupportedError(
            f"return_attn_probs with dropout_p={dropout_p} asks for the dropped weights, "
            "which attnfuse's kernels never store"
        )
    results = attend(
        q, k, v, *scores, return_attn_probs, deterministic, layout=layout, dropout=dropout_p, **more
    )
    return (*results, q.new_empty(0)) if return_attn_probs else results


def _refuse_private_call(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError(
        "attnfuse stands in for flash-attn's public functions, and not for its private "
        "_flash_attn_forward and the like. attnfuse.context_parallel_attention does ring attention."
    )


# Libraries import these for ring attention whether or not they use it, so the names must exist.
_flash_attn_forward = _wrapped_flash_attn_forward = _refuse_private_call
_flash_attn_backward = _wrapped_flash_attn_backward = _refuse_private_call
_flash_attn_varlen_forward = _wrapped_flash_attn_varlen_forward = _refuse_private_call
_flash_attn_varlen_backward = _wrapped_flash_attn_varlen_backward = _refuse_private_call
