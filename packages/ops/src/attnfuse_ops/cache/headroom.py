"""Keeps a full cache on a GPU from costing the process, as a failed assertion there does.

Only the device knows the lengths, and asking it means a wait. So the host keeps a bound on the room
that is left, and each step spends the most that it could take. When the bound runs out, the host
reads the cache's books, which gives it a new bound, or the error to raise.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import OutOfPagesError, Problem, Tensors
from attnfuse_core.contents import has_values, is_traced, require
from attnfuse_core.store import Store, pages_for
from attnfuse_core.values import token_counts
from attnfuse_ops.cache import pages
from attnfuse_ops.cache.long_step import pages_needed
from attnfuse_ops.cache.torch_append import rows_of, rule_on_length
from attnfuse_ops.runtime.first_use.isolation import waits_allowed


@dataclass
class _Bound:
    longest: float = torch.inf  # No sequence has more tokens.
    free_pages: float = 0
    is_in_a_graph: bool = False  # Replays add tokens that the host never hears of.


_BOUNDS = weakref.WeakKeyDictionary[torch.UntypedStorage, _Bound]()


def check_step(store: Store, slots: Tensor | None, step: Problem, new: Tensors, limit: int) -> None:
    """Raises, with nothing changed, if the new tokens don't fit."""
    if (books := _spend(store, step.batch, step.kv_len, limit)) is None:
        return
    slots, lens, offsets = _on_host(slots, new.kv_lens, new.cu_seqlens_kv)
    rows, _ = rows_of(books, slots, step.batch)
    counts = torch.zeros_like(rows) + token_counts(step.kv_len, lens, offsets)
    lengths = books.lengths[rows] + counts
    require(lengths <= limit, rule_on_length(store, limit), lengths)
    if books.table is not None:
        needed, free = int(pages_needed(books, rows, counts)), int(pages.count_free(books))
        if needed > free:
            raise OutOfPagesError(needed, free)


def check_claim(cut: Store, rows: Tensor, ends: Tensor, most: int, before: Store) -> None:
    """The same for rows that were cut back, and grow again by at most `most`, up to `ends`."""
    if (books := _spend(before, len(rows), most, None)) is not None:
        rows, ends, lengths = _on_host(rows, ends, cut.lengths)
        cut = books._replace(lengths=lengths)
        pages.claim(cut, rows, cut.held[rows], ends, (), before=books)


def forget(store: Store) -> None:
    """Before a change that may take any amount of room."""
    if bound := _BOUNDS.get(store.lengths.untyped_storage()):
        bound.longest, bound.free_pages = torch.inf, 0


def _spend(store: Store, batch: int, tokens: int, limit: int | None) -> Store | None:
    """Takes room for so many tokens in each of `batch` rows. Gives the books if it may be lacking.

    With no `limit`, the rows end no longer than they were.
    """
    if is_traced() or store.lengths.is_meta or not (batch and tokens):
        return None
    bound = _BOUNDS.get(key := store.lengths.untyped_storage()) or _BOUNDS.setdefault(key, _Bound())
    if not has_values(store.lengths):
        bound.is_in_a_graph = True
        return None
    # A row that shares its last page copies that too.
    wanted = batch * pages_for(tokens + store.page_size - 1, store.page_size)
    if store.table is None or store.last_page >= store.table.numel():
        wanted = 0  # The pool has pages for every row in full.

    def fits() -> bool:
        return wanted <= bound.free_pages and (limit is None or bound.longest + tokens <= limit)

    books = None
    if bound.is_in_a_graph or not fits():
        lengths, table, dropped = _on_host(store.lengths, store.table, store.dropped)
        books = store._replace(lengths=lengths, table=table, dropped=dropped)
        bound.longest = int(lengths.max())
        bound.free_pages = int(pages.count_free(books)) if wanted else 0
    is_sure = fits()
    bound.longest += tokens
    bound.free_pages -= wanted
    return None if is_sure else books


def _on_host(*tensors: Tensor | None) -> list[Any]:
    with waits_allowed():
        return [None if x is None else x.cpu() for x in tensors]
