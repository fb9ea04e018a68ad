"""Answers a transformers model's request for its attention mask.

A model builds its mask once for a pass, and hands it to every layer's attention. Where `attention`
has arguments for the pattern, such as `causal` and `window`, the model gets a `Visibility` that
holds them. That saves a [B, 1, Sq, Skv] tensor, and lets kernels skip the hidden keys.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils

from attnfuse_core import UnsupportedError
from attnfuse_hf.packing import sequence_offsets
from attnfuse_hf.patterns import Pattern, read_pattern


@dataclass
class Visibility:
    """Which keys each query sees, in `attention`'s terms.

    A model that computes attention by itself will try to add this to its scores, and gets an error.
    Given None, the usual way to say "just causal", it would silently see future tokens.
    """

    causal: bool
    window: tuple[int | None, int | None] | None = None
    align: str = "bottom_right"
    mask: Tensor | None = None  # [B, 1, 1, Skv], False at padding
    # How many keys a cache of fixed size holds so far; the rest of it is unused. This is `kv_len`
    # if the cache counts in a Python int, and `kv_lens`, [B], if it counts in a tensor.
    kv_len: int | None = None
    kv_lens: Tensor | None = None
    cu_seqlens: Tensor | None = None  # where each sequence starts, if a row packs several

    # `generate` may build the mask first, and pass it to the model as `attention_mask`. The model
    # would take one of 2 dimensions for padding. This one it passes back to `describe_mask`.
    ndim = 4

    @classmethod
    def __torch_function__(cls, *call: Any, **keywords: Any) -> NoReturn:
        raise UnsupportedError(
            "this model computes with its attention mask, which attn_implementation='attnfuse' "
            "does not build. Load it as 'eager', and use torch.compile(model, backend='attnfuse')"
        )


def describe_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Visibility | None = None,
    **rest: Any,
) -> Visibility | Tensor | None:
    """transformers' mask interface: a `Visibility` if possible, or else eager attention's mask."""
    if isinstance(attention_mask, Visibility):
        return attention_mask
    pattern = read_pattern(mask_function)
    if pattern is not None and _may_describe(pattern, q_length, q_offset, rest):
        visibility = _place(pattern, batch_size, q_length, kv_length, q_offset - kv_offset)
        if visibility is not None:
            if attention_mask is not None:
                visibility.mask = _key_mask(attention_mask, kv_length, kv_offset, pattern.causal)
            return visibility
    sizes: tuple[int, int, int, Any, int] = (batch_size, q_length, kv_length, q_offset, kv_offset)
    return masking_utils.eager_mask(*sizes, mask_function, attention_mask, **rest)


def _may_describe(
    pattern: Pattern, q_length: int, q_offset: int | Tensor, flags: dict[str, Any]
) -> bool:
    """Whether the model can do without a real tensor.

    A model that computes with its mask says so by turning off the `allow_is_*_skip` flags. But
    transformers also turns them off for packed rows, and for decoding with a cache of fixed size,
    only because SDPA's `is_causal` can't express those. A `Visibility` can.
    """
    return (
        flags.get("allow_is_causal_skip", True)
        or flags.get("allow_is_bidirectional_skip", False)
        or pattern.sequence_ids is not None
        or (q_length == 1 and isinstance(q_offset, Tensor))
    )


def _place(
    pattern: Pattern, batch: int, q_length: int, kv_length: int, diagonal: int | Tensor
) -> Visibility | None:
    """Lines the pattern up with the keys. None if `attention` can't put its diagonal there.

    `diagonal` is the index of the key that has the first query's position. `attention` can line the
    last query up with the last key, which is its default, or the first with the first.
    """
    causal, window, sequence_ids = pattern
    if sequence_ids is not None:
        if q_length != kv_length:
            return None
        return Visibility(causal, window, cu_seqlens=sequence_offsets(sequence_ids))
    if not causal and window is None:
        return Visibility(causal)
    if isinstance(diagonal, Tensor):
        kv_lens = (diagonal + q_length).expand(batch).contiguous()
        return Visibility(causal, window, kv_lens=kv_lens) if causal else None
    end = diagonal + q_length
    if end == kv_length:
        return Visibility(causal, window)
    if causal and 0 <= end < kv_length:  # No query sees the later keys, so they can be cut off.
        return Visibility(causal, window, kv_len=end)
    return Visibility(causal, window, "top_left") if diagonal == 0 else None


def _key_mask(padding: Tensor, kv_length: int, kv_offset: int, causal: bool) -> Tensor | None:
    """The padding as a [B, 1, 1, Skv] mask. None if it hides nothing: more kernels take that."""
    padding = padding[:, kv_offset : kv_offset + kv_length]
    # The unused end of a cache of fixed size. The mask must hide it, unless causality does.
    room = kv_length - padding.shape[1]
    # To look at the values would break a traced graph. On a GPU it would also wait for the device,
    # which a cache of fixed size is meant to avoid.
    may_look = not torch.compiler.is_compiling() and (padding.is_cpu or not room)
    if may_look and (causal or not room) and padding.all():
        return None
    return torch.nn.functional.pad(padding, (0, room))[:, None, None]
