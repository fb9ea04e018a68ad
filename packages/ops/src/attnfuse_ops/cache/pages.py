"""Hands out pages. There is no free list to keep right: a page is free if no length reaches it.

After a `reorder`, sequences share pages, always at the same place in their tables. The longest
holder of a page may go on writing to it, as the others see nothing past their own lengths. Any
other first moves to a copy.

Nothing here is as large as the pool: the work follows the pages that sequences hold.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnfuse_core.contents import is_readable, require
from attnfuse_ops.cache.store import Store, pages_for

# Rows times slots, past which torch finds open pages sooner than Python does.
_MOST_COMPARISONS = 2**14


class Claim(NamedTuple):
    """The pages that a step needs. Nothing has been written yet."""

    table: Tensor  # the leading columns of the table, for the step's sequences
    fresh: Tensor  # which of those entries are pages that were free
    granted: Tensor  # if False, `table` is as it was
    copies: tuple[Tensor, Tensor] | None = None  # pages to copy, and where to


def claim(
    store: Store,
    table: Tensor,
    rows: Tensor,
    starts: Tensor,
    ends: Tensor,
    promised: Sequence[Tensor],
) -> Claim:
    """Pages for each of `rows` to grow from its start to its end, and none of those `promised`."""
    size, spare = store.page_size, store.last_page
    held, holders = _held(store, table)
    if is_readable(table):
        table = table[:, : pages_for(max(1, *ends.tolist()), size)]
    firsts = torch.arange(0, table.shape[1] * size, size, device=table.device)
    old, starts, ends = table[rows], starts[:, None], ends[:, None]
    taken = torch.cat([held, *promised]) if promised else held
    # The lowest free pages can lie no higher than this.
    reach = min(spare, len(taken) + old.numel())
    is_free = taken.new_ones(reach + 1).index_fill_(0, taken.clamp(0, reach), 0)
    free_so_far = is_free[:reach].cumsum(0)
    free = free_so_far[-1]
    rule = f"the cache's pool is out of pages: a step may take only those of its {spare} left free"

    def grant(wanted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        so_far = wanted.flatten().cumsum(0)
        count = so_far[-1]
        granted = require(count <= free, rule, count)
        fresh = wanted & granted
        lowest = torch.searchsorted(free_so_far, so_far).view_as(old)
        return lowest.where(fresh, old), fresh, granted

    if is_readable(free) and reach - int(free) == len(taken):  # No page is held twice.
        return Claim(*grant((firsts < ends) & (firsts >= starts)))

    column = (starts // size).clamp_(0, table.shape[1] - 1)
    sources = old.gather(1, column)
    outranked = _is_outranked(store, held, holders, sources.flatten(), rows)[:, None]
    moves = outranked & (starts % size != 0) & (ends > starts)
    new, fresh, granted = grant((firsts < ends) & (firsts >= starts.where(~moves, column * size)))
    targets = new.gather(1, column)
    if is_readable(moves):
        return Claim(new, fresh, granted, (sources[moves], targets[moves]))
    targets = targets.where(moves & granted, spare)
    return Claim(new, fresh, granted, (sources.flatten(), targets.flatten()))


def open_pages(store: Store, table: Tensor, rows: list[int], lengths: list[int]) -> list[int]:
    """On the host: the pages in which a few `rows` can each put one more token, or else none."""
    size, pages = store.page_size, []
    if len(rows) * len(lengths) > _MOST_COMPARISONS or any(lengths[x] % size == 0 for x in rows):
        return []
    columns = {c: table.select(1, c).tolist() for c in {lengths[row] // size for row in rows}}
    for row in rows:
        column = columns[lengths[row] // size]
        page, rank = column[row], (lengths[row], row)
        if column.count(page) > 1 and any(
            held == page and (lengths[other], other) > rank for other, held in enumerate(column)
        ):
            return []
        pages.append(page)
    return pages


def count_free(store: Store, table: Tensor) -> Tensor:
    held, spare = _held(store, table)[0], store.last_page
    ordered = torch.cat([held, held.new_full((1,), spare)]).sort().values
    return spare - (ordered.diff() != 0).sum()


def _held(store: Store, table: Tensor) -> tuple[Tensor, Tensor]:
    """Each entry of the table that a length reaches, and its row.

    Where the host can't count those, the others are there too, as the page that is never held.
    """
    (batch, width), size, device = table.shape, store.page_size, table.device
    if is_readable(table):
        counts = (store.lengths + (size - 1)).floor_divide_(size).clamp_(0, width)
        rows = torch.repeat_interleave(counts)
        columns = torch.arange(len(rows), device=device) - (counts.cumsum(0) - counts)[rows]
        return table[rows, columns], rows
    reached = torch.arange(0, width * size, size, device=device) < store.lengths[:, None]
    rows = torch.arange(batch * width, device=device) // width
    return table.where(reached, store.last_page).flatten(), rows


def _is_outranked(
    store: Store, held: Tensor, holders: Tensor, pages: Tensor, rows: Tensor
) -> Tensor:
    """Whether each row's page has a longer holder, or one as long in a later row."""
    batch = len(store.lengths)
    ranks = torch.arange(batch, device=rows.device).add_(store.lengths, alpha=batch)
    ordered = pages.sort().values
    found = torch.searchsorted(ordered, held).clamp_(max=len(ordered) - 1)
    rivals = ranks[holders].where(ordered[found] == held, -1)
    highest = torch.full_like(ordered, -1).scatter_reduce_(0, found, rivals, "amax")
    return highest[torch.searchsorted(ordered, pages)] > ranks[rows]
