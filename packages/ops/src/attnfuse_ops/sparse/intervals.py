"""Each way to state a mask, as the intervals that `sparse_from_intervals` takes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from attnfuse_core.sparse import GROUP
from attnfuse_ops.sparse.runs import ceil_div

# How many booleans of a dense mask exist at once, unless one group of queries has more.
_CHUNK = 2**22


def of_ranges(starts: Tensor, ends: Tensor) -> Tensor:
    """Both are [B, H, Sq]."""
    batch, heads, q_len = starts.shape
    planes = torch.arange(batch * heads, device=starts.device).view(batch, heads, 1)
    rows, words = _of_queries(planes, torch.arange(q_len, device=starts.device), 1, q_len)
    return _stacked(rows, starts.long(), ends.long(), words)


def of_blocks(seen: Tensor, height: int, width: int, q_len: int, kv_len: int) -> Tensor:
    """`seen` has a boolean for each block of `height` queries and `width` keys, in four axes."""
    changes = _changes(seen.flatten(0, 1).long())
    plane, row, column = changes.nonzero()[..., None].unbind(1)
    each = math.gcd(height, GROUP)
    first = row * height + torch.arange(0, min(height, q_len), each, device=seen.device)
    rows, words = _of_queries(plane, first.clamp(max=q_len - 1), each, q_len)
    words = words * changes[plane, row, column] * (first < q_len)
    return _stacked(rows, column * width, torch.full_like(column, kv_len), words)


def of_dense(
    rows_at: Callable[[Tensor], Tensor], shape: tuple[int, ...], device: torch.device
) -> Tensor:
    """`rows_at(queries)` gives the mask for some queries, as [B, H, len(queries), Skv]."""
    batch, heads, q_len, kv_len = shape
    groups = ceil_div(q_len, GROUP)
    step = max(_CHUNK // max(batch * heads * GROUP * kv_len, 1), 1)
    found = [torch.empty(4, 0, dtype=torch.int64, device=device)]
    for first in range(0, groups if batch * heads * kv_len else 0, step):
        count = min(step, groups - first)
        queries = torch.arange(first * GROUP, (first + count) * GROUP, device=device)
        words = _words(rows_at(queries.clamp(max=q_len - 1))).flatten(0, 2)
        changes = _changes(words)
        row, key = changes.nonzero().unbind(1)
        rows = row // count * groups + first + row % count
        found.append(_stacked(rows, key, torch.full_like(key, kv_len), changes[row, key]))
    return torch.cat(found, dim=1)


def _of_queries(planes: Tensor, first: Tensor, count: int, q_len: int) -> tuple[Tensor, Tensor]:
    """The row and the word of `count` queries of one group, from each of `first` on."""
    # The last query fills the rest of its group, which then needs no care.
    stop = torch.where(first + count < q_len, first % GROUP + count, GROUP)
    # Given `arange(n) // GROUP`, Inductor's CPU loop stops at the last whole group.
    group = first >> (GROUP.bit_length() - 1)
    return planes * ceil_div(q_len, GROUP) + group, (1 << stop) - (1 << first % GROUP)


def _changes(x: Tensor) -> Tensor:
    """Along the keys. Each change is then an interval from its key to the end."""
    return x.diff(prepend=x.new_zeros(*x.shape[:-1], 1))


def _stacked(*fields: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*fields)).flatten(1)


def _words(mask: Tensor) -> Tensor:
    """Packs the queries of each group. It goes by way of bytes, to keep what it holds small."""
    if torch.compiler.is_compiling():  # Inductor holds no terms, and gets sums of bytes wrong.
        places = torch.arange(GROUP, device=mask.device)[:, None]
        return (mask.unflatten(2, (-1, GROUP)).long() << places).sum(dim=3)
    powers = 2 ** torch.arange(8, device=mask.device)[:, None]
    bits = mask.unflatten(2, (-1, GROUP // 8, 8)) * powers.byte()
    return (bits.sum(dim=4, dtype=torch.uint8) * powers[: GROUP // 8] ** 8).sum(dim=3)
