"""Appends with torch's operators, which works on any device and can be traced."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnfuse_core import Problem, Tensors, as_bhsd, from_bhsd
from attnfuse_core.contents import is_readable, require
from attnfuse_core.store import Store, pages_for
from attnfuse_core.values import token_counts
from attnfuse_ops.cache import pages, window
from attnfuse_ops.cache.storage import encoded, first_centers
from attnfuse_ops.cache.writes import Writes, write_together


class TorchAppend(NamedTuple):
    """An `attnfuse_core.bookkeeping.Append`, which `place` makes."""

    store: Store
    new: Tensors
    layout: str
    rows: Tensor  # the cache's sequences that the step extends
    ends: Tensor
    # Each new token's sequence, its page, and its slot there. They index [B, S], or [T] if packed.
    owners: Tensor
    page_numbers: Tensor
    offsets: Tensor
    claim: pages.Claim | None
    key_centers: Tensor | None
    longest: int | None
    is_even: bool
    can_clear: bool = False

    def page_table(self, span: int) -> Tensor:
        store, claim = self.store, self.claim
        if claim is None:
            return self.rows[:, None]
        missing = pages_for(span, store.page_size) - claim.table.shape[1]
        table = torch.nn.functional.pad(claim.table, (0, missing)) if missing else claim.table
        if is_readable(table) and table.numel():  # A GPU's kernels clamp page numbers.
            lowest, highest = map(int, table.aminmax())
            if lowest < 0 or highest > store.last_page:
                raise ValueError(f"the cache's table must name its own pages, got {table}")
        return table

    def write(self, clear: bool) -> None:
        store, claim, centers = self.store, self.claim, self.key_centers
        if not len(self.rows):
            return
        k, v = self.new.k, self.new.v
        if self.layout != "thd":
            k, v = [from_bhsd(as_bhsd(x, self.layout), "bshd") for x in (k, v)]
        if centers is not None and store.key_centers is not None:
            store.key_centers[self.rows] = centers  # An empty sequence's center does not count yet.
            centers = centers[self.owners]
        for pool, x in zip(store.pools, encoded(store, k, v, centers), strict=True):
            if claim is not None:
                pool[claim.targets] = pool[claim.sources]
            pool[self.page_numbers, :, self.offsets] = x

    def commit(self) -> None:
        store, rows, ends = self.store, self.rows, self.ends
        lengths = ends if store.dropped is None else ends + store.fronts[rows]
        writes: Writes = [(store.lengths, rows, lengths)]
        if self.claim is not None:
            table = self.claim.table
            if store.dropped is not None:
                gone = window.pages_to_drop(store, store.held[rows], ends)
                table = window.shifted(table, gone)
                fronts = store.fronts[rows] + gone * store.page_size
                writes.append((store.dropped, rows, store.dropped[rows].maximum(fronts)))
            writes.append((store.table, (rows, slice(table.shape[1])), table))
        write_together(writes)


def place(
    store: Store,
    slots: Tensor | None,
    step: Problem,
    new: Tensors,
    limit: int,
    promised: Sequence[int],
) -> TorchAppend:
    """`Bookkeeper.place`. It changes nothing, so a bad step leaves no trace.

    `promised` are the pages that other threads' steps have claimed, but don't hold yet.
    """
    if not step.batch:
        nowhere = (store.lengths[:0],) * 5
        centers = None if store.key_centers is None else store.key_centers[:0]
        return TorchAppend(store, new, step.layout, *nowhere, None, centers, 0, True)
    device = store.lengths.device
    rows, valid = rows_of(store, slots, step.batch)
    starts = store.held[rows]
    ends = starts + token_counts(step.kv_len, new.kv_lens, new.cu_seqlens_kv)
    has_room, lengths = (starts >= 0) & (starts <= ends), ends
    if store.dropped is not None:
        has_room, lengths = has_room & (ends <= store.room), ends + store.fronts[rows]
    fits = require(has_room & (lengths <= limit), rule_on_length(store, limit), lengths)
    if window.may_look_back(store, step, new):
        queries = torch.zeros_like(ends) + token_counts(step.q_len, new.q_lens, new.cu_seqlens_q)
        diagonals = ends - queries if step.align == "bottom_right" else torch.full_like(ends, -1)
        fits = fits & window.require_in_view(store, rows, diagonals, queries == 0)
    ends = ends.where(fits if valid is None else fits & valid, starts)
    claim = None
    if store.table is not None:
        claim = pages.claim(store, rows, starts, ends, promised)
        ends = ends.where(claim.granted, starts)

    if new.cu_seqlens_kv is None:
        owners = torch.arange(step.batch, device=device)[:, None]
        within = torch.arange(step.kv_len, device=device)
    else:
        firsts = new.cu_seqlens_kv[:-1].long().contiguous()
        tokens = torch.arange(len(new.k), device=device)
        owners = (torch.searchsorted(firsts, tokens, right=True) - 1).clamp_(min=0)
        within = (tokens - firsts[owners]).clamp_(0, limit)
    positions = starts[owners] + within
    real = (positions < ends[owners]) & fits
    table, homes = (None, rows[owners]) if claim is None else (claim.table, owners)
    where = store.locate(table, homes, positions, real)
    longest, is_even = None, False
    if is_readable(ends):
        shortest, longest = map(int, ends.aminmax())
        is_even = shortest == longest
    centers = None if store.key_centers is None else store.key_centers[rows]
    if centers is not None and 0 not in new.k.shape:
        begins = (starts == 0) & (ends > 0)
        first = first_centers(new, step.layout, ends * begins)
        centers = first.where(begins[:, None, None], centers)
    return TorchAppend(
        store, new, step.layout, rows, ends, owners, *where, claim, centers, longest, is_even
    )


def rule_on_length(store: Store, limit: int) -> str:
    if limit < store.max_len:
        return f"a mask or bias must span the cached keys too: it has room for {limit}"
    return f"the cache is full: a sequence may hold {store.max_len} tokens"


def rows_of(
    store: Store, slots: Tensor | None, batch: int, name: str = "slots"
) -> tuple[Tensor, Tensor | None]:
    """Rows that are safe to index with and, if `slots` are given, whether those are valid."""
    if slots is None:
        return torch.arange(batch, device=store.lengths.device), None
    last = len(store.lengths) - 1
    rows = slots.long().clamp(0, last)
    uses = torch.zeros_like(store.lengths).index_add_(0, rows, torch.ones_like(rows))
    valid = (rows == slots) & (uses[rows] == 1)
    return rows, require(valid, f"{name} must be distinct and lie between 0 and {last}", slots)
