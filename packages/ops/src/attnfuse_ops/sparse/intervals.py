"""Each way to state a mask, as the intervals that `sparse_from_intervals` takes."""

from collections.abc import Callable

import torch
from torch import Tensor

from attnfuse_core.sparse import GROUP
from attnfuse_ops.sparse.runs import ceil_div

# How many booleans of a dense mask exist at once, unless one group of queries has more.
_CHUNK = 2**22


def of_ranges(starts: Tensor, ends: Tensor, q_len: int, each: int = 1) -> Tensor:
    """Both are [B, H, units, ranges]. A unit is `each` queries, which must divide a group."""
    batch, heads, units, _ = starts.shape
    first = torch.arange(units, device=starts.device)[:, None] * each
    # The last query fills the rest of its group, which then needs no care.
    stop = torch.where(first + each < q_len, first % GROUP + each, GROUP)
    words = 2**stop - 2 ** (first % GROUP)
    planes = torch.arange(batch * heads, device=starts.device).view(batch, heads, 1, 1)
    rows = planes * ceil_div(q_len, GROUP) + first // GROUP
    return torch.stack(torch.broadcast_tensors(rows, starts.long(), ends.long(), words)).flatten(1)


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
        # A change of the word holds from its key to the end.
        changes = words.diff(prepend=words.new_zeros(len(words), 1))
        row, key = changes.nonzero().unbind(1)
        rows = row // count * groups + first + row % count
        found.append(torch.stack([rows, key, torch.full_like(key, kv_len), changes[row, key]]))
    return torch.cat(found, dim=1)


def _words(mask: Tensor) -> Tensor:
    """Packs the queries of each group. It goes by way of bytes, to keep what it holds small."""
    powers = 2 ** torch.arange(8, device=mask.device)[:, None]
    bits = mask.unflatten(2, (-1, GROUP // 8, 8)) * powers.byte()
    return (bits.sum(dim=4, dtype=torch.uint8) * powers[: GROUP // 8] ** 8).sum(dim=3)
