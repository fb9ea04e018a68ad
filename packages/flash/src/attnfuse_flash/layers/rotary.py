"""Rotary position embeddings, as `flash_attn.layers.rotary` spells them."""

from typing import Any

import torch
from torch import Tensor

from attnfuse_flash.conventions import check_shape, split_qkv
from attnfuse_flash.ops.triton.rotary import apply_rotary, join_pairs, rotated_by, split_pairs

__all__ = [
    "ApplyRotaryEmb",
    "ApplyRotaryEmbKV_",
    "ApplyRotaryEmbQKV_",
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair (a, b) of x's last axis into (-b, a), which is a quarter of a turn."""
    a, b = split_pairs(x, interleaved)
    return join_pairs(-b, a, interleaved)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """Rotates x, [B, S, H, D], by angles that are given for each token.

    `cos` and `sin` are [S, pairs] or [B, S, pairs]. Unlike `apply_rotary_emb`, this follows torch's
    rules for dtypes, and gives them gradients.
    """
    return rotated_by(x, cos, sin, interleaved)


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

    `cos` and `sin` are [positions, pairs], and a sequence's positions start at its
    `seqlen_offsets`. `ops.triton.rotary.apply_rotary` describes each argument.
    """
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates the queries and keys of qkv in place, and returns qkv.

    qkv is [B, S, 3, H, D], or [B, S, Hq + 2 * Hkv, D] with `num_heads_q`. The keys use `cos_k` and
    `sin_k` if those are given.
    """
    q, k, _ = split_qkv(qkv, num_heads_q)
    apply_rotary_emb(q, cos, sin, interleaved, True, seqlen_offsets)
    cos, sin = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    apply_rotary_emb(k, cos, sin, interleaved, True, seqlen_offsets)
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotates the keys of kv, [B, S, 2, H, D], in place, and returns kv."""
    check_shape("kv", kv, "batch, seqlen, parts, nheads_k, headdim", parts=2)
    apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return kv


class ApplyRotaryEmb:
    """For code that calls flash-attn's autograd function: `apply` is `apply_rotary_emb`."""

    apply = staticmethod(apply_rotary_emb)


class ApplyRotaryEmbQKV_:
    """For code that calls flash-attn's autograd function: `apply` is `apply_rotary_emb_qkv_`."""

    apply = staticmethod(apply_rotary_emb_qkv_)


class ApplyRotaryEmbKV_:
    """For code that calls flash-attn's autograd function: `apply` is `apply_rotary_emb_kv_`."""

    apply = staticmethod(apply_rotary_emb_kv_)


class RotaryEmbedding(torch.nn.Module):
    """Rotates queries and keys in place, with tables of angles that it builds as they are needed.

    Args:
        dim: How many elements of each head to rotate.
        base: Pair i turns by `base ** (-2 * i / dim)` radians for each position.
        interleaved: Pairs neighbouring elements, rather than the two halves of `dim`.
        scale_base: Turns on xPos, which makes scores decay with distance. A usual value is 512.
        device: Where the buffers live.
    """

    # Subclasses, such as ModernBERT's, use flash-attn's private names. So those are kept too.
    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        scale = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", scale, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Returns qkv, or `(q, kv)` if kv is given.

        Args:
            qkv: [B, S, 3, H, D], or [B, S, Hq + 2 * Hkv, D] with `num_heads_q`. With kv, it holds
                only the queries, [B, S, H, D].
            kv: [B, S, 2, Hkv, D].
            seqlen_offset: The position of each sequence's first token, as an int or a [B] tensor.
            max_seqlen: How many positions the tables must cover. A tensor `seqlen_offset` is not
                read to find that out, so it needs this unless the tables are long enough already.
            num_heads_q: How many of the heads of a four-dimensional qkv are queries.
        """
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        elif not isinstance(seqlen_offset, Tensor):
            needed = qkv.shape[1] + seqlen_offset
            self._update_cos_sin_cache(needed, device=qkv.device, dtype=qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("a first call with a tensor seqlen_offset needs max_seqlen, got None")
        of_q = self._cos_cached, self._sin_cached
        of_k = of_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *of_q, *of_k, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, *of_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *of_k, self.interleaved, seqlen_offset)

    def _fractions(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return torch.pow(self.base, self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        if self._has_tables(seqlen, device, dtype):
            return
        # Casting a model to 16 bits rounds this buffer, which would shift the far positions.
        is_exact = self.inv_freq.dtype == torch.float32
        frequencies = self.inv_freq if is_exact else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * frequencies.to(positions.device)
        cos, sin = angles.cos(), angles.sin()
        if self.scale is not None and self.scale_base is not None:
            decay = self.scale.to(positions) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = ((x / decay).to(dtype) for x in (cos, sin))
            cos, sin = cos * decay, sin * decay
        self._cos_cached, self._sin_cached = cos.to(dtype), sin.to(dtype)
        self._seq_len_cached = seqlen

    def _has_tables(self, seqlen: int, device: Any, dtype: Any) -> bool:
        table = self._cos_cached
        if table is None or seqlen > self._seq_len_cached:
            return False
        # A subclass may save the tables for backward, which torch refuses for inference tensors.
        if self.training and not torch.compiler.is_compiling() and table.is_inference():
            return False
        return bool(table.device == device and table.dtype == dtype)
