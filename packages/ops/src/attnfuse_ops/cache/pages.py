"""Hands out pages. There is no free list to keep right: a page is free if no length reaches it.

After a `fork` or a `reorder`, sequences share pages, always for the same tokens. The longest holder
of a page may go on writing to it, as the others see nothing past their own lengths. Any other first
moves to a copy.

Starts and ends count the tokens that a sequence holds, which leaves out any that it dropped.
Nothing here is as large as the pool: the work follows the pages that sequences hold.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnfuse_core import OutOfPagesError
from attnfuse_core.contents import is_readable, require
from attnfuse_core.runs import each_in
from attnfuse_core.store import Store, pages_for


class Claim(NamedTuple):
    """The pages that a step needs. Nothing has been written yet."""

    table: Tensor  # the leading columns of the table, for the step's sequences
    fresh: Tensor  # which of those entries are pages that were free
    granted: Tensor  # if False, `table` is as it was
    sources: Tensor  # pages to copy
    targets: Tensor  # and where to


def claim(
    store: Store,
    rows: Tensor,
    starts: Tensor,
    ends: Tensor,
    promised: Sequence[int],
    before: Store | None = None,
) -> Claim:
    """Pages for each of `rows` to grow from its start to its end, and none of those `promised`.

    `before` is the cache as it is, if `store` is what it would be after giving pages back.
    """
    size, spare, table = store.page_size, store.last_page, _table(store)
    held, holders = _held(store)
    if is_readable(table):
        table = table[:, : pages_for(max(1, *ends.tolist()), size)]
    firsts = torch.arange(0, table.shape[1] * size, size, device=table.device)
    old, starts, ends = table[rows], starts[:, None], ends[:, None]
    taken = torch.cat([held, held.new_tensor(promised)]) if promised else held
    free_so_far = _free_so_far(store, taken, old.numel())
    free = free_so_far[-1]

    column = (starts // size).clamp_(0, table.shape[1] - 1)
    sources = old.gather(1, column)
    moves = _must_copy(store, held, holders, sources.flatten(), rows, starts[:, 0], ends[:, 0])[
        :, None
    ]
    wanted = (firsts < ends) & (firsts >= starts.where(~moves, column * size))
    so_far = wanted.flatten().cumsum(0)
    if is_readable(free) and so_far[-1] > free:
        raise _out_of_pages(store, before, int(so_far[-1]), int(free))
    granted = require(so_far[-1] <= free, "the cache's pool is out of pages", free)
    fresh = wanted & granted
    new = torch.searchsorted(free_so_far, so_far).view_as(old).where(fresh, old)

    targets = new.gather(1, column)
    if is_readable(moves):
        return Claim(new, fresh, granted, sources[moves], targets[moves])
    targets = targets.where(moves & granted, spare)
    return Claim(new, fresh, granted, sources.flatten(), targets.flatten())


def take(store: Store, count: int, before: Store) -> Tensor:
    """That many free pages, as in `claim`. It waits for a GPU."""
    free_so_far = _free_so_far(store, _held(store)[0], max(count, 1))
    if count > (free := int(free_so_far[-1])):
        raise _out_of_pages(store, before, count, free)
    return torch.searchsorted(free_so_far, torch.arange(1, count + 1, device=free_so_far.device))


def count_free(store: Store) -> Tensor:
    held, spare = _held(store)[0], store.last_page
    ordered = torch.cat([held, held.new_full((1,), spare)]).sort().values
    return spare - (ordered.diff() != 0).sum()


def count_wanted(store: Store, rows: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """How many fresh pages `claim` would hand out."""
    size, table = store.page_size, _table(store)
    last_pages = table[rows, (starts // size).clamp_(0, table.shape[1] - 1)]
    moves = _must_copy(store, *_held(store), last_pages, rows, starts, ends)
    return (pages_for(ends, size) - pages_for(starts, size) + moves).sum()


def _table(store: Store) -> Tensor:
    assert store.table is not None, "only a cache with pages hands them out"
    return store.table


def _held(store: Store) -> tuple[Tensor, Tensor]:
    """Each entry of the table that a length reaches, and its row.

    Where the host can't count those, it lists every entry, with the scratch page for the others.
    """
    table = _table(store)
    (batch, width), size, device = table.shape, store.page_size, table.device
    if is_readable(table):
        rows, columns = each_in(0, (store.held + (size - 1)).floor_divide_(size).clamp_(0, width))
        return table[rows, columns], rows
    reached = torch.arange(0, width * size, size, device=device) < store.held[:, None]
    rows = torch.arange(batch * width, device=device) // width
    return table.where(reached, store.last_page).flatten(), rows


def _free_so_far(store: Store, taken: Tensor, most: int) -> Tensor:
    """A running count of the free pages, far enough to find `most` of them."""
    reach = min(store.last_page, len(taken) + most)
    is_free = taken.new_ones(reach + 1).index_fill_(0, taken.clamp(0, reach), 0)
    return is_free[:reach].cumsum(0)


def _out_of_pages(store: Store, before: Store | None, wanted: int, free: int) -> OutOfPagesError:
    given_back = 0 if before is None else int(count_free(store) - count_free(before))
    return OutOfPagesError(wanted - given_back, free - given_back)


def _must_copy(
    store: Store,
    held: Tensor,
    holders: Tensor,
    pages: Tensor,
    rows: Tensor,
    starts: Tensor,
    ends: Tensor,
) -> Tensor:
    """Whether each row must copy its last page before writing to it, as a longer sequence has it.

    Between sequences of one length, the later slot keeps the page.
    """
    batch = len(store.lengths)
    ranks = torch.arange(batch, device=rows.device).add_(store.lengths, alpha=batch)
    ordered = pages.sort().values
    found = torch.searchsorted(ordered, held).clamp_(max=len(ordered) - 1)
    rivals = ranks[holders].where(ordered[found] == held, -1)
    highest = torch.full_like(ordered, -1).scatter_reduce_(0, found, rivals, "amax")
    outranked = highest[torch.searchsorted(ordered, pages)] > ranks[rows]
    return outranked & (starts % store.page_size != 0) & (ends > starts)
