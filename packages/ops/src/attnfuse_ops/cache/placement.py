"""Works out where a step's new tokens go. It changes nothing, so a bad step leaves no trace."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnfuse_core import Problem, Tensors
from attnfuse_core.contents import is_readable, require
from attnfuse_core.values import token_counts
from attnfuse_ops.cache import pages, window
from attnfuse_ops.cache.store import Store


class Placement(NamedTuple):
    rows: Tensor | slice | None  # the cache's sequences that the step extends; None for all
    ends: Tensor  # their lengths after it, less the pages that they had dropped before
    # Each new token's page, and its slot there: they index [B, S], or [T] if packed.
    pages: Tensor | slice
    offsets: Tensor | slice
    longest: int | None  # the largest of `ends`, where the host knows it
    # For a cache with centers: which sequences were empty and get tokens. None stands for none.
    begins: Tensor | None
    claim: pages.Claim | None = None
    owners: Tensor | None = None  # each new token's sequence, which only a packed step needs


def place(
    store: Store,
    slots: Tensor | None,
    step: Problem,
    new: Tensors,
    limit: int,
    promised: Sequence[Tensor],
) -> Placement:
    """`step` describes the new tokens alone, and no sequence may grow past `limit`.

    `promised` are the pages that other threads' steps have claimed, but don't hold yet.
    """
    if not step.batch:
        nowhere = store.lengths[:0]
        return Placement(nowhere, nowhere, slice(0), slice(0), 0, None)
    is_even = new.kv_lens is None and new.cu_seqlens_kv is None
    if is_readable(store.lengths) and is_even and not window.may_look_back(store, step, new):
        placement = _place_on_host(store, slots, step, limit)
        if placement is not None:
            return placement
    return _place_anywhere(store, slots, step, new, limit, promised)


def _place_on_host(
    store: Store, slots: Tensor | None, step: Problem, limit: int
) -> Placement | None:
    """The commonest valid steps, in a few of Python's operations rather than dozens of torch's."""
    lengths, added = store.lengths.tolist(), step.kv_len
    rows = list(range(step.batch)) if slots is None else slots.tolist()
    if min(rows) < 0 or max(rows) >= len(lengths) or len(set(rows)) < len(rows):
        return None
    starts = [lengths[row] for row in rows]
    first, last = min(starts), max(starts)
    if first < 0 or last + added > limit:
        return None
    if store.dropped is not None:
        dropped, size = store.dropped.tolist(), store.page_size
        starts = [lengths[row] - dropped[row] // size * size for row in rows]
        first, last = min(starts), max(starts)
        if first < 0 or last >= min(store.reach + store.page_size, store.room):  # It drops a page.
            return None

    index = slice(0, step.batch) if slots is None else slots
    where: tuple[Tensor | slice, Tensor | slice]
    if store.table is None and slots is None and first == last:
        where = index, slice(last, last + added)
    elif added != 1:
        return None
    else:
        homes = rows if store.table is None else pages.open_pages(store, rows, lengths)
        if not homes:
            return None
        if len(homes) == 1:
            offset = last % store.page_size
            where = slice(homes[0], homes[0] + 1), slice(offset, offset + 1)
        else:
            offsets = [start % store.page_size for start in starts]
            page, slot = store.lengths.new_tensor([homes, offsets]).unsqueeze(2).unbind()
            where = page, slot
    is_whole = slots is None and step.batch == len(lengths)
    if store.dropped is not None:
        ends = store.lengths.new_tensor([start + added for start in starts])
    else:
        ends = (store.lengths if is_whole else store.lengths[index]).add(added)
    begins = ends == added if added and not first and store.key_centers is not None else None
    return Placement(None if is_whole else index, ends, where[0], where[1], last + added, begins)


def _place_anywhere(
    store: Store,
    slots: Tensor | None,
    step: Problem,
    new: Tensors,
    limit: int,
    promised: Sequence[Tensor],
) -> Placement:
    """Any step, with no wait for a device. One that fails an assertion there adds nothing."""
    device = store.lengths.device
    rows, valid = rows_of(store, slots, step.batch)
    starts = store.held[rows]
    ends = starts + token_counts(step.kv_len, new.kv_lens, new.cu_seqlens_kv)
    rule = f"the cache is full: a sequence may hold {store.max_len} tokens"
    if limit < store.max_len:
        rule = f"a mask or bias must span the cached keys too: it has room for {limit}"
    has_room, lengths = (starts >= 0) & (starts <= ends), ends
    if store.dropped is not None:
        has_room, lengths = has_room & (ends <= store.room), ends + store.fronts[rows]
    fits = require(has_room & (lengths <= limit), rule, lengths)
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
    longest, least = (int(ends.max()), int(starts.min())) if is_readable(ends) else (None, 0)
    begins = None if least or store.key_centers is None else (starts == 0) & (ends > 0)
    return Placement(rows, ends, *where, longest, begins, claim, owners)


def rows_of(
    store: Store, slots: Tensor | None, batch: int, name: str = "slots"
) -> tuple[Tensor, Tensor | None]:
    """Rows that are safe to index with, and whether they are the slots, if any, that were named."""
    if slots is None:
        return torch.arange(batch, device=store.lengths.device), None
    last = len(store.lengths) - 1
    rows = slots.long().clamp(0, last)
    uses = torch.zeros_like(store.lengths).index_add_(0, rows, torch.ones_like(rows))
    valid = (rows == slots) & (uses[rows] == 1)
    return rows, require(valid, f"{name} must be distinct and lie between 0 and {last}", slots)
