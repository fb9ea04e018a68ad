"""TE's seven mask types, and the window and diagonal that each implies."""

import warnings
from typing import Any

import torch

from attnfuse_te.inputs import Keywords, one_of

_MASK_TYPES = (
    *("no_mask", "padding", "arbitrary", "causal", "padding_causal"),
    *("causal_bottom_right", "padding_causal_bottom_right"),
)
_UNBOUNDED = -1


def mask_type_of(spelling: Any) -> str:
    if isinstance(spelling, str):
        spelling = spelling.replace(",", "_")
    name = "padding_causal" if spelling == "causal_padding" else spelling
    return one_of("attn_mask_type", name, _MASK_TYPES)


def window_of(
    mask_type: str, given: Any, inherited: tuple[int, int] = (_UNBOUNDED, _UNBOUNDED)
) -> tuple[int, int]:
    """The mask type alone says whether attention is causal, so it overrules the window."""
    window = inherited if given is None else given
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window_size must be a pair (left, right) or None, got {given!r}")
    left, right = window
    if left < _UNBOUNDED or right < _UNBOUNDED:
        raise ValueError(f"window_size must hold counts, or -1 for no bound, got {given!r}")
    if "causal" in mask_type:
        right = 0
    elif left == _UNBOUNDED and right == 0:
        right = _UNBOUNDED
    if given is not None and not torch.compiler.is_compiling() and right != window[1]:
        message = f"attn_mask_type {mask_type!r} turns window_size={given} into {(left, right)}"
        warnings.warn(message, stacklevel=3)
    return left, right


def band(
    mask_type: str, window: tuple[int, int], bottom_right_diagonal: bool | None, cached: bool
) -> Keywords:
    """Which keys each query sees, by its position."""
    causal = "causal" in mask_type
    if causal:  # New tokens come after the cached ones, whatever type served for training.
        bottom_right = cached or mask_type.endswith("bottom_right")
    else:
        bottom_right = bottom_right_diagonal is None or bottom_right_diagonal
    left, right = (None if bound == _UNBOUNDED else bound for bound in window)
    return {
        "causal": causal,
        "window": (left, None if causal else right),
        "align": "bottom_right" if bottom_right else "top_left",
    }
