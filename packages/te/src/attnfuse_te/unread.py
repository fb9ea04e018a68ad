"""Warns of offsets that a dense format leaves unread. TE takes them too, so they can't raise."""

import functools
import warnings

from attnfuse_ops.torch_private import run_while_tracing
from attnfuse_te.padding import Offsets

_TO_PACK = "To keep packed sequences apart, pass qkv_format='thd' and a padding attn_mask_type."


def without_padding(queries: Offsets, keys: Offsets, layout: str, mask_type: str) -> None:
    if names := _lengths(queries, keys) + _starts(queries, keys):
        _warn(
            f"{', '.join(names)} unread with qkv_format={layout!r} and "
            f"attn_mask_type={mask_type!r}, so each row is one whole sequence. {_TO_PACK} For "
            "right-padded rows, pass attn_mask_type='padding' or 'padding_causal'."
        )


def beside_lengths(queries: Offsets, keys: Offsets, layout: str) -> None:
    if names := _starts(queries, keys):
        _warn(f"{', '.join(names)} unread with qkv_format={layout!r}. {_TO_PACK}")


def beside_a_mask(queries: Offsets, keys: Offsets, layout: str) -> None:
    if names := _lengths(queries, keys) + _starts(queries, keys):
        _warn(
            f"{', '.join(names)} unread with qkv_format={layout!r} and an attention_mask, which "
            f"alone marks the padding. Pass only one of them. {_TO_PACK}"
        )


def _lengths(*sides: Offsets) -> list[str]:
    return [f"cu_seqlens_{x.side}" for x in sides if x.cu_seqlens is not None]


def _starts(*sides: Offsets) -> list[str]:
    return [f"cu_seqlens_{x.side}_padded" for x in sides if x.padded is not None]


@run_while_tracing
def _warn(what: str) -> None:
    warn_once(f"DotProductAttention leaves {what}")


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=1)
