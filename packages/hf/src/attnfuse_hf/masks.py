"""Answers a transformers model's request for its attention mask.

A model builds its mask once for a pass, and hands it to every layer's attention. Where `attention`
has arguments for the pattern, such as `causal` and `window`, the model gets a `LazyMask` that
holds them. That saves a [B, 1, Sq, Skv] tensor, and lets kernels skip the hidden keys.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from attnfuse_core.contents import has_values
from attnfuse_hf.lazy_mask import LazyMask, Visibility
from attnfuse_hf.packing import sequence_offsets
from attnfuse_hf.patterns import Pattern, read_pattern

# These models assume a boolean mask, so they would invert eager attention's additive one.
_NEED_BOOLEANS = ("nemotron_asr_streaming_encoder",)


def describe_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | LazyMask | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **rest: Any,
) -> LazyMask | Tensor | None:
    """transformers' mask interface: a `LazyMask` if possible, or else eager attention's mask."""
    if isinstance(attention_mask, LazyMask):  # `generate` built it, and passed it to the model.
        return attention_mask
    if isinstance(q_offset, Tensor):
        # A static cache advances it in place, before a lazy mask is built.
        q_offset = q_offset.clone()
    sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
    # The padding grows at each step. As wide as the cache, it lets one graph build every mask.
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    request: tuple[Any, ...] = (*sizes, mask_function, padding)
    flags = {**rest, "dtype": dtype, "device": device}
    if getattr(rest.get("config"), "model_type", None) in _NEED_BOOLEANS:
        return masking_utils.sdpa_mask(*request, **flags)

    pattern, visibility = read_pattern(mask_function), None
    if pattern is not None and _may_describe(pattern, q_length, q_offset, rest):
        visibility = _place(pattern, batch_size, q_length, kv_length, q_offset - kv_offset)
    if visibility is None:
        return masking_utils.eager_mask(*request, **flags)
    if attention_mask is not None:
        visibility.mask = _key_mask(attention_mask, kv_length, kv_offset, visibility.causal)
    flags["allow_is_bidirectional_skip"] = False
    return LazyMask(
        visibility,
        lambda: masking_utils.eager_mask(*request, **flags),
        (batch_size, 1, q_length, kv_length),
        dtype,
        torch.device(device),
    )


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
    # On a GPU, looking waits for the device, which a cache of fixed size is meant to avoid.
    may_look = has_values(padding) and (padding.is_cpu or not room)
    if may_look and (causal or not room) and padding.all():
        return None
    return torch.nn.functional.pad(padding, (0, room))[:, None, None]
