"""A step that adds more tokens than a cache with a window has room for.

It runs on a roomier copy of the step's sequences. What their windows then hold is copied back.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnfuse_core import Problem, Tensors
from attnfuse_core.bookkeeping import SHORT_STEP, Append
from attnfuse_core.contents import is_readable, require
from attnfuse_core.store import Store, pages_for
from attnfuse_ops.cache import pages, window
from attnfuse_ops.cache.torch_append import rows_of
from attnfuse_ops.cache.writes import Writes, write_together


class CopyBack(NamedTuple):
    store: Store
    rows: Tensor
    copy: Store
    claim: pages.Claim
    changed: Tensor  # which entries of the claim's table name pages that the step wrote to
    grows: Tensor

    def commit(self) -> None:
        """Writes the copy's new pages and lengths to the cache. The copy must have committed."""
        store, rows, copy, claim, changed, grows = self
        assert store.table is not None and store.dropped is not None
        assert copy.table is not None and copy.dropped is not None
        columns = slice(claim.table.shape[1])
        sources, targets = copy.table[:, columns], claim.table
        if is_readable(changed):
            sources, targets = sources[changed], targets[changed]
        else:
            targets = targets.where(changed, store.last_page)
        writes: Writes = [
            (pool, targets, x[sources]) for pool, x in zip(store.pools, copy.pools, strict=True)
        ]
        table = claim.table.where(grows[:, None], store.table[rows, columns])
        for ours, theirs in ((store.lengths, copy.lengths), (store.dropped, copy.dropped)):
            writes.append((ours, rows, theirs.where(grows, ours[rows])))
        if store.key_centers is not None:
            writes.append((store.key_centers, rows, copy.key_centers))
        write_together([*writes, (store.table, (rows, columns), table)])


def place(
    store: Store,
    slots: Tensor | None,
    step: Problem,
    new: Tensors,
    promised: Sequence[int],
    append_to: Callable[[Store], Append],
) -> tuple[Append, CopyBack]:
    """Places the step in a copy, and plans the copy back. The cache is not changed yet."""
    rows, valid = rows_of(store, slots, step.batch)
    tokens = step.batch * step.kv_len if new.cu_seqlens_kv is None else new.k.shape[0]
    copy = _larger_copy(store, rows, step.kv_len, tokens)
    append, starts = append_to(copy), copy.held
    ends = append.ends.long() if valid is None else append.ends.where(valid, starts)
    after, starts, ends = _after_dropping(
        store, rows, starts, ends, window.pages_to_drop(store, starts, ends)
    )
    claim = pages.claim(after, rows, starts, ends, promised, before=store)

    grows, size = (append.ends > copy.held) & claim.granted, store.page_size
    grows = grows if valid is None else grows & valid
    firsts = torch.arange(claim.table.shape[1], device=rows.device) * size
    changed = (firsts + size > starts[:, None]) & (firsts < ends[:, None]) & grows[:, None]
    return append, CopyBack(store, rows, copy, claim, changed, grows)


def pages_needed(store: Store, rows: Tensor, counts: Tensor) -> Tensor:
    """How many pages must be free for a step, long or short, that adds these counts of tokens."""
    rule = f"tokens must be at least 0, and take no sequence past {store.max_len}"
    fits = require((counts >= 0) & (counts <= store.max_len - store.lengths[rows]), rule, counts)
    starts = store.held[rows]
    ends = starts + counts * fits
    if store.dropped is None:
        return pages.count_wanted(store, rows, starts, ends)
    # A long step can take again the pages that it drops.
    gone = window.pages_to_drop(store, starts, ends) * (counts.max() > SHORT_STEP)
    after, starts, ends = _after_dropping(store, rows, starts, ends, gone)
    given_back = pages.count_free(after) - pages.count_free(store)
    return (pages.count_wanted(after, rows, starts, ends) - given_back).clamp_(min=0)


def _after_dropping(
    store: Store, rows: Tensor, starts: Tensor, ends: Tensor, gone: Tensor
) -> tuple[Store, Tensor, Tensor]:
    """The cache, and a step's starts and ends, as if `gone` pages had been dropped before it."""
    assert store.table is not None and store.dropped is not None
    tokens = gone * store.page_size
    starts, dropped = (starts - tokens).clamp_(min=0), store.fronts[rows] + tokens
    after = store._replace(
        table=store.table.index_copy(0, rows, window.shifted(store.table[rows], gone)),
        dropped=store.dropped.index_copy(0, rows, dropped),
        lengths=store.lengths.index_copy(0, rows, dropped + starts),
    )
    return after, starts, ends - tokens


def _larger_copy(store: Store, rows: Tensor, longest: int, tokens: int) -> Store:
    """A copy of these sequences with room for `tokens` more, at most `longest` of them in one."""
    assert store.table is not None and store.dropped is not None
    size, held = store.page_size, store.table[rows]
    if is_readable(held):
        held = held[:, : pages_for(max(1, *store.held[rows].tolist()), size)]
    blank = held.new_full((pages_for(tokens, size) + len(rows) + 1,), store.last_page)
    copied = torch.cat([held.flatten().clamp(0, store.last_page), blank])
    table = torch.arange(held.numel(), device=rows.device).view_as(held)
    return store.with_pools([pool[copied] for pool in store.pools])._replace(
        lengths=store.lengths[rows],
        dropped=store.dropped[rows],
        key_centers=None if store.key_centers is None else store.key_centers[rows],
        table=torch.nn.functional.pad(table, (0, pages_for(longest, size))),
    )
