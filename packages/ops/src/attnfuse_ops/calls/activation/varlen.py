"""`torch.nn.attention.varlen` on a CPU. It calls torch's FlashAttention ops, which have no kernel
there. These are ours, with the same conventions.
"""

import math
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import Options, Tensors
from attnfuse_ops.calls.activation import state
from attnfuse_ops.calls.activation.torch_private import never_traced, sdp_flags
from attnfuse_ops.library import autograd
from attnfuse_ops.library.route import attend


@never_traced
def forward(*arguments: Any, **keywords: Any) -> tuple[Tensor, ...]:
    """`_flash_attention_forward`. Its last three results serve only dropout."""
    out, lse = _attend(*arguments, **keywords)
    seed, offset = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return _with_strides_of(arguments[0], out), lse, seed, offset, out.new_empty(0)


@never_traced
def forward_into(out: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    """`_flash_attention_forward_no_dropout_inplace`."""
    result, lse = _attend(*arguments, **keywords)
    if (out.shape, out.dtype) != (result.shape, result.dtype):
        raise RuntimeError(
            f"out must be {result.dtype} of shape {tuple(result.shape)}, "
            f"got {out.dtype} of shape {tuple(out.shape)}"
        )
    out.copy_(result)
    return lse


@never_traced
def backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    *_: Tensor,
    **keywords: Any,
) -> tuple[Tensor, ...]:
    """`_flash_attention_backward`."""
    call = query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, dropout_p, is_causal
    tensors, options = _translated(*call, **keywords)
    deterministic = torch.are_deterministic_algorithms_enabled()
    options = options._replace(gradients="q,k,v", deterministic=deterministic)
    lse = lse.masked_fill(lse == math.inf, -math.inf)
    inputs = grad_out, None, out.contiguous(), lse, *tensors.flattened()
    return tuple(map(_with_strides_of, call[:3], autograd.backward(None, inputs, options)))


def _attend(*arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
    # This leaves a note on torch's autograd node, which keeps our kernels in for its backward.
    is_on, _ = state.for_call(arguments[:3], 0.0, sdp_flags())
    if not is_on:
        raise NotImplementedError("varlen_attn runs on a CPU only while attnfuse is active")
    out, lse = attend(*_translated(*arguments, **keywords))
    # FlashAttention's is +inf for a query that sees no key.
    return out, lse.masked_fill_(lse == -math.inf, math.inf)


def _translated(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor | None,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensors, Options]:
    if cu_seq_q is None or dropout_p or return_debug_mask:
        raise NotImplementedError(
            "On a CPU, attnfuse serves torch's FlashAttention ops only as varlen_attn calls them: "
            "on packed sequences, without dropout"
        )
    is_paged = block_table is not None
    if is_paged:
        key, value = key.transpose(1, 2), value.transpose(1, 2)
    tensors = Tensors(
        query, key, value, [], alibi=alibi_slopes, kv_lens=seqused_k, page_table=block_table,
        cu_seqlens_q=cu_seq_q, cu_seqlens_kv=None if is_paged else cu_seq_k,
    )  # fmt: skip
    return tensors, Options(
        layout="thd",
        scale=scale,
        causal=is_causal,
        window_left=_bound(window_size_left),
        window_right=None if is_causal else _bound(window_size_right),
        max_seqlen_q=max_q,
        # Beside `seqused_k`, `max_k` bounds the keys in use and not the steps of the offsets.
        max_seqlen_kv=max_k if seqused_k is None else None,
        return_lse=True,
        batch_invariant=num_splits == 1,
    )


def _bound(window_size: int | None) -> int | None:
    return None if window_size is None or window_size < 0 else window_size


def _with_strides_of(given: Tensor, result: Tensor) -> Tensor:
    """torch tells compilers that each result is laid out as `empty_like` of its input."""
    if given.is_contiguous() or given.shape != result.shape:
        return result
    expected = torch.empty_like(given)
    return result if expected.stride() == result.stride() else expected.copy_(result)
