"""Hands out pages. There is no free list to keep right: a page is free if no length reaches it.

After a `reorder`, sequences share pages, always at the same place in their tables. The longest
holder of a page may go on writing to it, as the others see nothing past their own lengths. Any
other first moves to a copy.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from attnfuse_core.contents import is_readable, require
from attnfuse_ops.cache.store import Store, pages_for


class Claim(NamedTuple):
    """The pages that a step needs. Nothing has been written yet."""

    table: Tensor  # the leading columns of the table, for the step's sequences
    sources: Tensor  # pages to copy...
    targets: Tensor  # ...and where to
    granted: Tensor  # if False, `table` is as it was


def claim(store: Store, table: Tensor, rows: Tensor, starts: Tensor, ends: Tensor) -> Claim:
    """Pages for each of `rows` to grow from its start to its end."""
    size, spare = store.page_size, store.last_page
    if is_readable(table):
        longest = max(1, *store.lengths.tolist(), *ends.tolist())
        table = table[:, : pages_for(longest, size)]
    firsts = torch.arange(0, table.shape[1] * size, size, device=table.device)
    ranks, owners = _ownership(store, table)
    old, starts, ends = table[rows], starts[:, None], ends[:, None]

    written = (firsts < ends) & (firsts + size > starts) & (ends > starts)
    wanted = written & ((firsts >= starts) | (owners[old] != ranks[rows, None]))
    free_so_far = (owners[:spare] < 0).cumsum(0)
    count = wanted.sum()
    rule = f"the cache's pool is out of pages: a step may take only those of its {spare} left free"
    granted = require(count <= free_so_far[-1], rule, count)
    fresh = torch.searchsorted(free_so_far, wanted.flatten().cumsum(0)).view_as(old)
    new = fresh.where(wanted & granted, old)

    column = (starts // size).clamp(0, table.shape[1] - 1)
    sources, targets = old.gather(1, column), new.gather(1, column)
    moves = (sources != targets) & (starts % size != 0)
    if is_readable(moves):
        return Claim(new, sources[moves], targets[moves], granted)
    return Claim(new, sources.flatten(), targets.where(moves, spare).flatten(), granted)


def open_pages(store: Store, table: Tensor, rows: list[int], lengths: list[int]) -> list[int]:
    """On the host: the pages in which `rows` can each put one more token. Empty if one has none."""
    size, pages = store.page_size, []
    if any(lengths[row] % size == 0 for row in rows):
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
    _, owners = _ownership(store, table)
    return (owners[: store.last_page] < 0).sum()


def _ownership(store: Store, table: Tensor) -> tuple[Tensor, Tensor]:
    """Each sequence's rank, by length and then by row, and each page's highest holder's, or -1."""
    (batch, width), size, lengths = table.shape, store.page_size, store.lengths
    ranks = lengths * batch + torch.arange(batch, device=table.device)
    held = torch.arange(0, width * size, size, device=table.device) < lengths[:, None]
    owners = ranks.new_full((store.last_page + 1,), -1)
    owners.scatter_reduce_(0, table.flatten(), ranks[:, None].where(held, -1).flatten(), "amax")
    return ranks, owners
