"""Turns ranges, block lists and dense masks into intervals for `sparse_from_intervals`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import require
from attnfuse_core.runs import Runs, added, ceil_div, each_in
from attnfuse_core.sparse import BLOCK, FULL, GROUP, PARTIAL

# How many booleans of a dense mask exist at once, unless one group of queries has more.
_CHUNK = 2**22
_TILES = 128  # How many tiles of partial blocks `mask_mod` is evaluated on at once.


def of_ranges(starts: Tensor, ends: Tensor) -> Tensor:
    """Both are [B, H, Sq]."""
    batch, heads, q_len = starts.shape
    planes = torch.arange(batch * heads, device=starts.device).view(batch, heads, 1)
    rows, words = _of_queries(planes, torch.arange(q_len, device=starts.device), 1, q_len)
    return _stacked(rows, starts.long(), ends.long(), words)


def of_blocks(
    listed: Sequence[tuple[Tensor, Tensor]],
    block_size: Sequence[int],
    shape: Sequence[int],
    in_tiles: Callable[..., Tensor] | None,
) -> Tensor:
    """From FlexAttention's counts and indices of partial blocks, and perhaps of full ones.

    `in_tiles` is `over_tiles(mask_mod)`. It is evaluated only in partial blocks.
    """
    (height, width), (_, heads, q_len, kv_len) = block_size, shape
    rows = max(ceil_div(q_len, height), 1)

    def kind(partial: Tensor, full: Tensor | None = None) -> Tensor:
        kinds = (partial > 0) * (FULL if in_tiles is None else PARTIAL)
        return kinds if full is None else kinds.where(full == 0, FULL)

    blocks = added(*[_listed_runs(*pair, block_size, shape) for pair in listed], join=kind)
    # Each run of blocks is cut into pieces, one for each group of queries that it has a part in.
    top = blocks.row % rows * height
    bottom = (top + height).clamp(max=q_len)
    run, group = each_in(top // GROUP, (bottom + GROUP - 1) // GROUP)
    first, stop = top[run].maximum(group * GROUP), bottom[run].minimum(group * GROUP + GROUP)
    plane, begin = blocks.row[run] // rows, blocks.begin[run] * width
    end = (blocks.end[run] * width).clamp(max=kv_len)
    row, word = _of_queries(plane, first, stop - first, q_len)
    pieces, is_full = Runs(row, begin, end, word), blocks.value[run] == FULL
    found = [torch.stack(pieces.kept(is_full))]
    if in_tiles is not None:
        places = torch.stack([plane // max(heads, 1), plane % max(heads, 1), first, stop - 1])
        tile = max(min(width, kv_len, BLOCK), 1)
        found += _of_partial(pieces.kept(~is_full), places[:, ~is_full], tile, in_tiles)
    return torch.cat(found, dim=1)


def over_tiles(mask_mod: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function take [T] batches and heads, [T, m] queries and [T, n] keys: T grids."""
    along_keys = torch.vmap(mask_mod, (None, None, None, 0))
    return torch.vmap(torch.vmap(along_keys, (None, None, 0, None)))


def _listed_runs(
    counts: Tensor, indices: Tensor, block_size: Sequence[int], shape: Sequence[int]
) -> Runs:
    """A run for each block. Its row counts rows of blocks, head after head."""
    batch, heads, q_len, kv_len = shape
    rows, columns = ceil_div(q_len, block_size[0]), ceil_div(kv_len, block_size[1])
    is_used = torch.arange(indices.shape[3], device=indices.device) < counts
    is_used, indices = (x[:, :, :rows].expand(batch, heads, -1, -1) for x in (is_used, indices))
    b, h, row, place = is_used.nonzero().unbind(1)
    column = indices[b, h, row, place].long()
    is_valid = (column >= 0) & (column < columns) | (kv_len == 0)
    require(is_valid, "block_mask must list only blocks that lie within its keys", column)
    return Runs((b * heads + h) * rows + row, column, column + 1, torch.ones_like(column))


def _of_partial(
    pieces: Runs, places: Tensor, width: int, in_tiles: Callable[..., Tensor]
) -> Iterator[Tensor]:
    """`places` has each piece's batch, head, and first and last query. A tile is `width` keys."""
    counts = (pieces.end - pieces.begin + width - 1) // width
    owners, numbers = each_in(0, counts)
    queries, keys = (torch.arange(n, device=counts.device) for n in (GROUP, width))
    for start in range(0, len(owners), _TILES):
        owner, number = owners[start : start + _TILES], numbers[start : start + _TILES]
        row, begin, end, word = (x[owner] for x in pieces)
        b, h, first, last = places[:, owner, None]
        begin = begin + number * width
        end = end.minimum(begin + width)
        # Where a tile overhangs its piece, it repeats the nearest query or key.
        i = (first - first % GROUP + queries).clamp(first, last)
        j = (begin[:, None] + keys).minimum(end[:, None] - 1)
        words = _words(in_tiles(b[:, 0], h[:, 0], i, j)[None])[0, :, 0] & word[:, None]
        changes = _changes(words)
        tile, key = changes.nonzero().unbind(1)
        yield _stacked(row[tile], begin[tile] + key, end[tile], changes[tile, key])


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


def _of_queries(
    planes: Tensor, first: Tensor, count: int | Tensor, q_len: int
) -> tuple[Tensor, Tensor]:
    """The row index and bit mask of the `count` queries from `first`, which lie in one group."""
    # The last query's bit is repeated to fill its group, so a partial group is no special case.
    stop = torch.where(first + count < q_len, first % GROUP + count, GROUP)
    # Given `arange(n) // GROUP`, Inductor's CPU loop stops at the last whole group.
    group = first >> (GROUP.bit_length() - 1)
    return planes * ceil_div(q_len, GROUP) + group, (1 << stop) - (1 << first % GROUP)


def _changes(x: Tensor) -> Tensor:
    """Differences along the keys. Each one then acts as an interval from its key to the end."""
    return x.diff(prepend=x.new_zeros(*x.shape[:-1], 1))


def _stacked(*fields: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*fields)).flatten(1)


def _words(mask: Tensor) -> Tensor:
    """Packs each group's queries into the bits of a word, through bytes to save memory."""
    if torch.compiler.is_compiling():  # Inductor fuses this, and miscompiles sums of bytes.
        places = torch.arange(GROUP, device=mask.device)[:, None]
        return (mask.unflatten(2, (-1, GROUP)).long() << places).sum(dim=3)
    powers = 2 ** torch.arange(8, device=mask.device)[:, None]
    bits = mask.unflatten(2, (-1, GROUP // 8, 8)) * powers.byte()
    return (bits.sum(dim=4, dtype=torch.uint8) * powers[: GROUP // 8] ** 8).sum(dim=3)
