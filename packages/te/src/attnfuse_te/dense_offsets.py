"""Checks that `cu_seqlens` agrees with a call in a dense format.

In a dense format each row is one sequence, and TE often ignores the offsets. Offsets that describe
other sequences raise, since packed documents would otherwise attend to each other.
"""

import torch
from torch import Tensor

from attnfuse_core.contents import require
from attnfuse_te.inputs import Keywords
from attnfuse_te.padding import Offsets, check_offsets

_TO_PACK = "To keep packed sequences apart, pass qkv_format='thd' and a padding attn_mask_type"


def check(
    sides: tuple[Offsets, Offsets],
    batch: int,
    widths: tuple[int, int],
    features: Keywords,
    lengths: Keywords,
) -> None:
    """`widths` are the tokens in a row of each side, and `lengths` those of the call's padding."""
    given = [_checked(side, batch, width) for side, width in zip(sides, widths, strict=True)]
    queries = given[1] if given[0] is None else given[0]
    keys = given[0] if given[1] is None else given[1]
    if queries is None or keys is None:
        return
    if "mask" in features and widths[0] != widths[1] and (given[0] is None or given[1] is None):
        raise ValueError("cu_seqlens_q and cu_seqlens_kv go together in cross attention")
    if "mask" in features:
        _check_mask(features["mask"], (queries, keys), batch, widths)
        return
    for side, offsets, width in zip(sides, given, widths, strict=True):
        if offsets is None:
            continue
        name, counts = f"cu_seqlens_{side.side}", offsets.diff()
        check_count(name, offsets, batch)
        if lengths:
            rule = f"{name} must count the tokens that attention_mask keeps in each row"
            require(counts == lengths[f"{side.side}_lens"], f"{rule}. {_TO_PACK}", offsets)
            continue
        valid = counts == width
        if features["causal"] and widths[0] == widths[1] and queries.shape == keys.shape:
            # The diagonal already hides a row's padding from its real tokens.
            valid = valid | ((counts >= 0) & (counts < width) & (queries.diff() == keys.diff()))
        rule = f"{name} must count whole rows, unless attn_mask_type is a padding type"
        require(valid, f"{rule}. {_TO_PACK}", offsets)


def check_count(name: str, offsets: Tensor, batch: int) -> None:
    if offsets.shape[0] != batch + 1:
        raise ValueError(
            f"{name} must have one sequence for each of a dense format's {batch} rows, "
            f"got {offsets.shape[0] - 1}. {_TO_PACK}"
        )


def check_step(sides: tuple[Offsets, Offsets], batch: int) -> None:
    """`InferenceParams` has offsets for its largest batch, of which the last ones are empty."""
    for side in sides:
        if side.cu_seqlens is not None:
            name = f"cu_seqlens_{side.side}"
            spare = check_offsets(name, side.cu_seqlens).diff()[batch:]
            rule = f"{name} must have no more sequences than a dense format has rows"
            require(spare == 0, f"{rule}. {_TO_PACK}", side.cu_seqlens)


def _checked(side: Offsets, batch: int, width: int) -> Tensor | None:
    """The side's `cu_seqlens`. Its padded offsets must equal them, or be each row's start."""
    name = f"cu_seqlens_{side.side}"
    tight = None if side.cu_seqlens is None else check_offsets(name, side.cu_seqlens)
    if side.padded is not None and side.padded is not tight:
        padded = check_offsets(f"{name}_padded", side.padded)
        check_count(f"{name}_padded", padded, batch)
        valid = (padded[:-1] == torch.arange(batch, device=padded.device) * width).all()
        if tight is not None and tight.shape == padded.shape:
            valid = valid | (padded == tight).all()
        require(valid, f"{name}_padded must hold the start of each row. {_TO_PACK}", padded)
    return tight


def _check_mask(
    visible: Tensor, offsets: tuple[Tensor, Tensor], batch: int, widths: tuple[int, int]
) -> None:
    """An arbitrary mask can itself keep apart the sequences that are packed into rows."""
    queries, keys = (
        _sequence_ids(x, batch, width) for x, width in zip(offsets, widths, strict=True)
    )
    queries, keys = queries[:, None, :, None], keys[:, None, None, :]
    rule = "attention_mask must hide from each sequence of cu_seqlens all keys but its own"
    require(~visible | (queries < 0) | (queries == keys), f"{rule}. {_TO_PACK}", offsets[1])


def _sequence_ids(offsets: Tensor, batch: int, width: int) -> Tensor:
    """[B, S]: the sequence of each token, or -1 in the padding."""
    tokens = torch.arange(batch * width, device=offsets.device).view(batch, width)
    if offsets.shape[0] == batch + 1:
        return (tokens // width).where(tokens % width < offsets.diff()[:, None], -1)
    ended = (tokens[..., None] >= offsets[1:]).sum(dim=-1)  # ONNX has no `searchsorted`.
    return ended.where(tokens < offsets[-1], -1)
