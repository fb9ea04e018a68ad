"""Attention over padded batches and over packed sequences, as flash-attn 2 spells it.

The diagonal of `causal`, `window_size` and `alibi_slopes` ends at the last key. A negative side of
`window_size` is unbounded, and a `softcap` of 0 is none. With `return_attn_probs`, each function
returns the output, `lse` and an empty tensor, as flash-attn does without dropout.
"""

from typing import Any

from torch import Tensor

from attnfuse_core import UnsupportedError
from attnfuse_flash import packing, passes
from attnfuse_flash.conventions import Scores, Window, attend, check_shape
from attnfuse_flash.kvcache import flash_attn_with_kvcache as flash_attn_with_kvcache
from attnfuse_flash.packing import Batch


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
    """Attention over a batch of sequences of one length.

    Args:
        q, k, v: [B, S, H, D]. k and v may have fewer heads than q, and another length.
        dropout_p: The probability of dropping each attention weight. Pass 0 in evaluation.
        softmax_scale: Multiplies q·k. By default 1/sqrt(D).
        causal: Hides the keys past each query's diagonal, which ends at the last key.
        window_size: (left, right): how many keys before and after its diagonal a query sees. A
            negative side is unbounded.
        softcap: If positive, caps the scores to `softcap * tanh(score / softcap)`.
        alibi_slopes: [H] or [B, H] slopes of a penalty on the distance from the diagonal.
        deterministic: Uses only kernels whose gradients are the same in every run.
        return_attn_probs: Also returns `lse`, [B, H, S], and an empty tensor in place of the
            weights. It can't be used with dropout.

    Returns:
        The output, [B, S, H, D]. A query that sees no key gives zeros, and an `lse` of +inf.
    """
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return _attend(q, k, v, scores, dropout_p, deterministic, return_attn_probs, packing.padded())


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
    """`flash_attn_func`, with the keys and values stacked in kv, [B, S, 2, H, D]."""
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
    """`flash_attn_func`, with all three inputs stacked in qkv, [B, S, 3, H, D]."""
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
    """Attention over sequences of different lengths, packed end to end.

    The arguments that are not listed here are those of `flash_attn_func`.

    Args:
        q, k, v: [T, H, D], where T counts the tokens of all sequences.
        cu_seqlens_q, cu_seqlens_k: [B + 1] offsets at which the sequences start and the last ends.
        max_seqlen_q, max_seqlen_k: Bounds on the longest sequence.
        block_table: [B, blocks] the blocks of each sequence in a paged cache. k and v are then
            [blocks, block size, H, D], and there are no gradients.

    Returns:
        The output, [T, H, D]. With `return_attn_probs`, `lse` is [H, T].
    """
    offsets, longest = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    batch = packing.packed(q, k, offsets, longest, block_table=block_table)
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return _attend(q, k, v, scores, dropout_p, deterministic, return_attn_probs, batch)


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
    """`flash_attn_varlen_func`, with the keys and values stacked in kv, [T, 2, H, D]."""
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
    """`flash_attn_varlen_func`, with all three inputs stacked in qkv, [T, 3, H, D]."""
    check_shape("qkv", qkv, "total, parts, nheads, headdim", parts=3)
    q, k, v = qkv.unbind(-3)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p, softmax_scale, causal,
        window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the output, `lse`, an empty tensor and `rng_state`, outside autograd."""
    _check_weights("return_softmax", return_softmax, dropout_p)
    scores = softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    return passes.forward(q, k, v, packing.padded(), scores, dropout_p)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For packed sequences. Unused tokens give zeros, with or without `zero_tensors`."""
    _check_weights("return_softmax", return_softmax, dropout_p)
    offsets, longest = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    batch = packing.packed(q, k, offsets, longest, None, seqused_k, leftpad_k, block_table)
    scores = softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    return passes.forward(q, k, v, batch, scores, dropout_p)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Writes dq, dk and dv. `out` and `softmax_lse` may cover more keys than these."""
    scores = softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    tensors = (dout, out, softmax_lse), (q, k, v), (dq, dk, dv)
    return passes.backward(*tensors, packing.padded(), scores, deterministic, dropout_p, rng_state)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """For packed sequences. Unused tokens get zeros, with or without `zero_tensors`."""
    batch = packing.packed(q, k, (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k))
    scores = softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    tensors = (dout, out, softmax_lse), (q, k, v), (dq, dk, dv)
    return passes.backward(*tensors, batch, scores, deterministic, dropout_p, rng_state)


# In flash-attn these are the forms that compile. Here the functions themselves do.
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scores: Scores,
    dropout_p: float,
    deterministic: bool,
    return_attn_probs: bool,
    batch: Batch,
) -> Any:
    _check_weights("return_attn_probs", return_attn_probs, dropout_p)
    k, v, call = batch.keys("k", k), batch.keys("v", v), batch.call
    results = attend(q, k, v, *scores, return_attn_probs, deterministic, dropout=dropout_p, **call)
    return (*results, q.new_empty(0)) if return_attn_probs else results


def _check_weights(name: str, is_asked: bool, dropout_p: float) -> None:
    if is_asked and dropout_p:
        raise UnsupportedError(
            f"{name} with dropout_p={dropout_p} asks for the dropped weights, "
            "which attnfuse's kernels never store"
        )
