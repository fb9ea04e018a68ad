"""Rotary position embeddings."""

import torch
from torch import Tensor

from attnfuse_core import lse_dtype, require
from attnfuse_flash.conventions import check_shape

__all__ = ["apply_rotary_emb", "apply_rotary_emb_func"]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates x, [B, S, H, D] or with `cu_seqlens` [T, H, D], by each token's position.

    A sequence's positions start at its `seqlen_offsets`. `max_seqlen` only sizes a grid in
    flash-attn, and there is none here.
    """
    if cu_seqlens is None:
        check_shape("x", x, "batch, seqlen, nheads, headdim")
        sequences = torch.arange(x.shape[0], device=x.device)[:, None]
        positions = torch.arange(x.shape[1], device=x.device)
    else:
        check_shape("x", x, "total, nheads, headdim")
        check_shape("cu_seqlens", cu_seqlens, "batch + 1")
        tokens = torch.arange(x.shape[0], device=x.device)
        # Counts the sequences that have ended at each token. ONNX has no `searchsorted`.
        ends = cu_seqlens[1:-1].long()
        ending = tokens.new_zeros(x.shape[0] + 1).scatter_add(0, ends, torch.ones_like(ends))
        sequences = ending.cumsum(0)[:-1]
        positions = (tokens - cu_seqlens[sequences]).where(tokens < cu_seqlens[-1], 0)
    starts = seqlen_offsets[sequences] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
    turned = rotated(x, cos, sin, positions + starts, interleaved)
    return x.copy_(turned) if inplace else turned


apply_rotary_emb_func = apply_rotary_emb


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """`positions` broadcasts to x's tokens. A pair is two neighbours, or one from each half."""
    check_shape("cos", cos, "positions, pairs")
    known, pairs = cos.shape
    check_shape("sin", sin, "positions, pairs", positions=known, pairs=pairs)
    if 2 * pairs > x.shape[-1]:
        raise ValueError(f"cos must turn at most the head dim, {x.shape[-1]}, got {pairs} pairs")
    require((positions >= 0) & (positions < known), "cos must cover each position", positions)

    dtype = lse_dtype(x.dtype)
    cos, sin = (table.detach()[positions].unsqueeze(-2).to(dtype) for table in (cos, sin))
    shape, axis = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    a, b = x[..., : 2 * pairs].to(dtype).unflatten(-1, shape).unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=axis).flatten(-2).to(x.dtype)
    return torch.cat([turned, x[..., 2 * pairs :]], dim=-1)
