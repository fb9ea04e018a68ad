"""The blocks that one of FlexAttention's `BlockMask`s lists, as a `SparseMask`."""

import weakref
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import require
from attnfuse_ops.sparse import intervals
from attnfuse_ops.sparse.mask import SparseMask, with_axes
from attnfuse_ops.sparse.ops import sparse_from_intervals
from attnfuse_ops.sparse.runs import ceil_div

# For each BlockMask: its lists as they were, and the mask that was made of them.
_MADE: weakref.WeakKeyDictionary[Any, tuple[list[Tensor], SparseMask]] = weakref.WeakKeyDictionary()


def listed_blocks(block_mask: Any) -> SparseMask:
    """Partial blocks count as whole ones. Eager code converts a mask once for all its layers."""
    lists = [block_mask.kv_num_blocks, block_mask.kv_indices]
    if block_mask.full_kv_num_blocks is not None:
        lists += [block_mask.full_kv_num_blocks, block_mask.full_kv_indices]
    if torch.compiler.is_compiling():
        return _converted(block_mask, lists)
    before, mask = _MADE.get(block_mask, ([], None))
    if mask is None or len(before) != len(lists) or not all(map(torch.equal, before, lists)):
        with torch.inference_mode(False):  # Or it could not be used in training later.
            mask = _converted(block_mask, lists)
            _MADE[block_mask] = [x.clone() for x in lists], mask
    return mask


def _converted(block_mask: Any, lists: list[Tensor]) -> SparseMask:
    (height, width), (q_len, kv_len) = block_mask.BLOCK_SIZE, block_mask.seq_lengths
    columns = ceil_div(kv_len, width)
    places = []
    for counts, indices in zip(lists[::2], lists[1::2], strict=True):
        is_used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        is_valid = (indices >= 0) & (indices < columns) | ~is_used
        require(is_valid, "block_mask must list only blocks that lie within its keys", indices)
        places.append(indices.long().where(is_used & is_valid, columns))
    listed = with_axes(torch.cat(places, dim=-1), 4)
    seen = listed.new_zeros((*listed.shape[:3], columns + 1), dtype=torch.bool)
    seen = seen.scatter(3, listed, True)[..., :columns]
    found = intervals.of_blocks(seen, height, width, q_len, kv_len)
    return SparseMask(*sparse_from_intervals(found, [*seen.shape[:2], q_len, kv_len]))
