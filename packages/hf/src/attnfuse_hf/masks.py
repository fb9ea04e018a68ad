"""What a model is given when it asks for its mask: a description, wherever one says the same."""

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

    It is no tensor, so a model that would add it to scores of its own fails, and does not quietly
    lose its causality.
    """

    causal: bool
    window: tuple[int | None, int | None] | None = None
    align: str = "bottom_right"
    mask: Tensor | None = None  # [B, 1, 1, Skv], False at padding
    # How far a cache of fixed size is filled: as a number if the host knows it, or else as [B].
    kv_len: int | None = None
    kv_lens: Tensor | None = None
    cu_seqlens: Tensor | None = None  # of packed rows, laid end to end

    # `generate` may describe the mask ahead, and the model then takes this for a finished one.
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
    """transformers' mask interface. What has no description gets eager attention's own mask."""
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
    """A model that needs a tensor forbids skipping. So do packing and fixed caches, for sdpa."""
    return (
        flags.get("allow_is_causal_skip", True)
        or flags.get("allow_is_bidirectional_skip", False)
        or pattern.sequence_ids is not None
        or (q_length == 1 and isinstance(q_offset, Tensor))
    )


def _place(
    pattern: Pattern, batch: int, q_length: int, kv_length: int, diagonal: int | Tensor
) -> Visibility | None:
    """`diagonal` is the key that shares the first query's position."""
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
    if causal and 0 <= end < kv_length:
        return Visibility(causal, window, kv_len=end)
    return Visibility(causal, window, "top_left") if diagonal == 0 else None


def _key_mask(padding: Tensor, kv_length: int, kv_offset: int, causal: bool) -> Tensor | None:
    """None if it is known to hide nothing: more kernels take such a call."""
    padding = padding[:, kv_offset : kv_offset + kv_length]
    # A cache of fixed size has room past the tokens, which causality hides as well.
    room = kv_length - padding.shape[1]
    may_look = not torch.compiler.is_compiling() and (padding.is_cpu or not room)
    if may_look and (causal or not room) and padding.all():
        return None
    return torch.nn.functional.pad(padding, (0, room))[:, None, None]
