"""The rotation behind every rotary embedding of this package."""

import torch
from torch import Tensor

from attnfuse_core import lse_dtype, require
from attnfuse_flash.conventions import check_shape
from attnfuse_flash.packing import locate

__all__ = ["apply_rotary"]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotates each token of x by the angles of its position.

    Args:
        x: [B, S, H, D], or [T, H, D] with `cu_seqlens`.
        cos, sin: [positions, pairs]. They rotate the first `2 * pairs` elements of each head, and
            get no gradient.
        seqlen_offsets: The position of each sequence's first token, as an int or a [B] tensor.
        cu_seqlens: [B + 1] offsets of packed sequences.
        max_seqlen: Sizes a kernel's grid in flash-attn. There is no grid here, so it may be None.
        interleaved: Pairs each even element with the next one, as GPT-J does. By default the first
            half is paired with the second, as in GPT-NeoX.
        inplace: Writes the result into x, and returns x.
        conjugate: Rotates the other way, which is what a hand-written backward needs.
    """
    if cu_seqlens is None:
        check_shape("x", x, "batch, seqlen, nheads, headdim")
        sequences = torch.arange(x.shape[0], device=x.device)[:, None]
        positions = torch.arange(x.shape[1], device=x.device)
    else:
        check_shape("x", x, "total, nheads, headdim")
        sequences, positions, _ = locate("cu_seqlens", cu_seqlens, x.shape[0])
    starts = seqlen_offsets[sequences] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
    turned = rotated(x, cos, -sin if conjugate else sin, positions + starts, interleaved)
    return x.copy_(turned) if inplace else turned


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """`positions` broadcasts to x's tokens. It computes in float32 at least."""
    check_shape("cos", cos, "positions, pairs")
    known, pairs = cos.shape
    check_shape("sin", sin, "positions, pairs", positions=known, pairs=pairs)
    require((positions >= 0) & (positions < known), "cos must cover each position", positions)
    dtype = lse_dtype(x.dtype)
    cos, sin = (table.detach()[positions].to(dtype) for table in (cos, sin))
    return rotated_by(x.to(dtype), cos, sin, interleaved).to(x.dtype)


def rotated_by(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`cos` and `sin` have a row for each token. A pair is two neighbours, or one of each half."""
    pairs, cos, sin = cos.shape[-1], cos.unsqueeze(-2), sin.unsqueeze(-2)
    if 2 * pairs > x.shape[-1]:
        raise ValueError(f"cos must turn at most the head dim, {x.shape[-1]}, got {pairs} pairs")
    a, b = split_pairs(x[..., : 2 * pairs], interleaved)
    turned = join_pairs(a * cos - b * sin, a * sin + b * cos, interleaved)
    return torch.cat([turned, x[..., 2 * pairs :]], dim=-1)


def split_pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    pairs = x.shape[-1] // 2
    shape, axis = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    return x.unflatten(-1, shape).unbind(axis)


def join_pairs(a: Tensor, b: Tensor, interleaved: bool) -> Tensor:
    return torch.stack([a, b], dim=-1 if interleaved else -2).flatten(-2)
