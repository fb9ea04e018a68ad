"""Between a padded batch, [B, S, ...], and its tokens laid end to end, [T, ...]."""

from typing import Any

import torch
from torch import Tensor

from attnfuse_flash.conventions import check_shape

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` that `indices` names."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The rows that `indices` names, and `input` itself for a residual connection."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Zeros, with `values` in the rows that `indices` names."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The inverse of `unpad_input`, with zeros in the padding."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.unflatten(0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Keeps the tokens where either mask is not 0.

    Returns them, their indices in the flattened batch, `cu_seqlens`, the longest length, and how
    many of each sequence's tokens `attention_mask` has.
    """
    used = kept = _marks("attention_mask", attention_mask, hidden_states)
    if unused_mask is not None:
        kept = used | _marks("unused_mask", unused_mask, hidden_states)
    return *_packed(hidden_states, kept, kept.sum(dim=1)), used.sum(dim=1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """For rows that hold several sequences each. The mask lists a row's lengths, and then zeros."""
    lengths = attention_mask_in_length
    is_listed = _marks("attention_mask_in_length", lengths, hidden_states)
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(dim=1, keepdim=True)
    return _packed(hidden_states, kept, lengths[is_listed])


def _marks(name: str, mask: Tensor, padded: Tensor) -> Tensor:
    check_shape(name, mask, "batch, seqlen", batch=padded.shape[0], seqlen=padded.shape[1])
    return mask != 0


def _packed(padded: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero()[:, 0]
    lengths = torch.nn.functional.pad(lengths, (1, 0))
    offsets = lengths.cumsum(0, dtype=torch.int32)
    longest: Any = lengths.max().item()  # `int` would stop torch.export, which has only a symbol.
    return index_first_axis(padded.flatten(0, 1), indices), indices, offsets, longest
