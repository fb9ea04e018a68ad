"""FlexAttention's conventions, in the terms of `attention`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import ScoreMod, UnsupportedError
from attnfuse_ops.calls.functional import attention
from attnfuse_ops.masks.sparse import SparseMask
from attnfuse_ops.masks.sparse.from_flex import as_sparse_mask
from attnfuse_ops.runtime.arguments import check_is_tensor


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """A drop-in for torch's `flex_attention` that trains on a CPU, and needs no compiler there.

    On other devices it is torch's own, compiled, unless it is given a `SparseMask`.

    Args:
        query, key, value: [B, Hq, L, E], [B, Hkv, S, E] and [B, Hkv, S, Ev]. With a mask, key
            and value may have a batch of 1.
        score_mod: `(score, batch, head, q_idx, kv_idx) -> score`.
        block_mask: torch's `BlockMask`, or a `SparseMask`.
        scale: Multiplies query·key. By default 1/sqrt(E).
        enable_gqa: Lets key and value have fewer heads than query.
        return_lse: Returns `(out, lse)`.
        kernel_options: Tunes torch's GPU kernels. As in torch, it means nothing to a CPU.
        return_aux: An `AuxRequest`, for `(out, AuxOutput)`. As in torch, a CPU has no `max_scores`.
    """
    for name, x in (("query", query), ("key", key), ("value", value)):
        check_is_tensor(name, x)
        if x.dim() != 4:
            raise ValueError(f"{name} must have 4 dimensions, got shape {tuple(x.shape)}")
    if not query.is_cpu and not isinstance(block_mask, SparseMask):
        call = score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options
        torchs = _torch_flex().flex_attention if torch.compiler.is_compiling() else _compiled()
        return torchs(query, key, value, *call, return_aux=return_aux)

    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError(
            "query and key must have the same number of heads unless enable_gqa=True, "
            f"got {query.shape[1]} and {key.shape[1]}"
        )
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux exclude each other, got both")
    if return_aux is not None and return_aux.max_scores:
        raise UnsupportedError("attnfuse.flex_attention does not give max_scores")
    if block_mask is not None and key.shape[0] == value.shape[0] == 1:
        key, value = [x.expand(query.shape[0], -1, -1, -1) for x in (key, value)]
    mask = _sparse(block_mask, query, key)

    # As in torch, the output lies in memory like the query.
    layout = "bshd" if 0 < query.stride(1) < query.stride(2) else "bhsd"
    qkv = [x.transpose(1, 2) if layout == "bshd" else x for x in (query, key, value)]
    wants_lse = return_lse or (return_aux is not None and return_aux.lse)
    result = attention(
        *qkv, layout=layout, scale=scale, mask=mask, score_mod=score_mod, return_lse=wants_lse
    )
    out, lse = result if wants_lse else (result, None)
    out = out.transpose(1, 2) if layout == "bshd" else out
    if return_aux is not None:
        return out, _torch_flex().AuxOutput(lse=lse, max_scores=None)
    return (out, lse) if return_lse else out


def _sparse(block_mask: Any, query: Tensor, key: Tensor) -> SparseMask | None:
    if block_mask is None or isinstance(block_mask, SparseMask):
        return block_mask
    flex = _torch_flex()
    if not isinstance(block_mask, flex.BlockMask):
        got = type(block_mask).__name__
        raise TypeError(f"block_mask must be a BlockMask, a SparseMask or None, got {got}")
    mask_mod = None if block_mask.mask_mod is flex.noop_mask else block_mask.mask_mod
    return as_sparse_mask(block_mask, mask_mod, query, key)


def _torch_flex() -> Any:
    """It imports Dynamo, which takes a second."""
    from torch.nn.attention import flex_attention

    return flex_attention


@functools.cache
def _compiled() -> Callable[..., Any]:
    compiled: Callable[..., Any] = torch.compile(_torch_flex().flex_attention, fullgraph=True)
    return compiled
