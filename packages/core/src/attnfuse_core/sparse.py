"""How a sparse mask is laid out in the three tensors that a call takes.

Queries come in groups of 32. For each key, a 32-bit word says which queries of a group see it, and
a *run* is a range of keys that share one word other than 0. A range of keys for each query thus
makes at most two runs for each query, and any mask at most one for each 32 scores.

- `sparse_runs`, [N, 4]: (the first run of its list, begin, end, word). A list's runs are adjacent,
  in order, and don't overlap. One that reaches the end of its axis ends at `OPEN_END`.
- `sparse_queries`, [B, H, Sq, 5]: the (first, end) of the list of each query's group, the query's
  bit in a word, and the (first, end) of its block's list.
- `sparse_keys`, [B, H, 2, Skv]: the (first, end) of the list of each key's block.

The lists of blocks are summaries for kernels with large tiles. A block is 128 queries or 128 keys.
Its runs span whole blocks of the other axis, and hold `PARTIAL` or `FULL` in place of a word.

B, H, Sq and Skv may each be 1, and broadcast. Nobody checks what the tensors hold, so a kernel must
clamp what it indexes with.
"""

import torch
from torch import Tensor

GROUP = 32
BLOCK = 128
PARTIAL, FULL = 1, 2
OPEN_END = 2**30


def place_of(row: Tensor, position: Tensor) -> Tensor:
    """One number that sorts by row, and then by position."""
    return row * (2 * OPEN_END) + position


def shape_of(queries: Tensor, keys: Tensor) -> tuple[int, int, int, int]:
    """The shape of the dense mask that these stand for."""
    return queries.shape[0], queries.shape[1], queries.shape[2], keys.shape[3]


def dense_mask(queries: Tensor, runs: Tensor, kv_len: int) -> Tensor:
    """[..., kv_len] booleans, for any of the rows of `sparse_queries`."""
    return mask_at(queries, runs, torch.arange(kv_len, device=runs.device))


def mask_at(queries: Tensor, runs: Tensor, keys: Tensor) -> Tensor:
    """Some columns of `dense_mask`."""
    first, end, bit = queries[..., None, :3].long().unbind(-1)
    lists, begins, ends, words = runs.long().unbind(-1)
    found = torch.searchsorted(place_of(lists, ends), place_of(first, keys), right=True)
    found = found.clamp(max=runs.shape[0] - 1)
    return (found < end) & (begins[found] <= keys) & (words[found] & bit != 0)
