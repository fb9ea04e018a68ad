"""Works out where a step's new tokens go. It changes nothing, so a bad step leaves no trace."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnfuse_core import Problem, Tensors
from attnfuse_core.contents import is_readable, require
from attnfuse_ops.cache import pages
from attnfuse_ops.cache.store import Store


class Placement(NamedTuple):
    rows: Tensor | slice | None  # the cache's sequences that the step extends; None for all
    ends: Tensor  # their lengths after it
    # Each new token's page, and its slot there: they index [B, S], or [T] if packed.
    pages: Tensor | slice
    offsets: Tensor | slice
    longest: int | None  # the largest of `ends`, where the host knows it
    claim: pages.Claim | None = None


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
        return Placement(nowhere, nowhere, slice(0), slice(0), 0)
    if is_readable(store.lengths) and new.kv_lens is None and new.cu_seqlens_kv is None:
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

    index = slice(0, step.batch) if slots is None else slots
    where: tuple[Tensor | slice, Tensor | slice]
    if store.table is None and slots is None and first == last:
        where = index, slice(last, last + added)
    elif added != 1:
        return None
    else:
        homes = rows if store.table is None else pages.open_pages(store, store.table, rows, lengths)
        if not homes:
            return None
        if len(homes) == 1:
            offset = last % store.page_size
            where = slice(homes[0], homes[0] + 1), slice(offset, offset + 1)
        else:
            offsets = [start % store.page_size for start in starts]
            page, slot = store.lengths.new_tensor([homes, offsets]).unsqueeze(2).unbind()
            where = page, slot
    if slots is None and step.batch == len(lengths):
        return Placement(None, store.lengths.add(added), where[0], where[1], last + added)
    return Placement(index, store.lengths[index] + added, where[0], where[1], last + added)


def _place_anywhere(
    store: Store,
    slots: Tensor | None,
    step: Problem,
    new: Tensors,
    limit: int,
    promised: Sequence[Tensor],
) -> Placement:
    """Any step, with no wait for a device. One that fails an assertion there adds nothing."""
    device, size = store.lengths.device, store.page_size
    sequences = torch.arange(step.batch, device=device)
    rows, valid = (sequences, None) if slots is None else _checked_rows(store, slots)
    starts = store.lengths[rows]
    ends = starts + _added(step, new)
    rule = f"the cache is full: a sequence may hold {store.max_len} tokens"
    if limit < store.max_len:
        rule = f"a mask or bias must span the cached keys too: it has room for {limit}"
    fits = require((starts >= 0) & (starts <= ends) & (ends <= limit), rule, ends)
    ends = ends.where(fits if valid is None else fits & valid, starts)
    claim = None
    if store.table is not None:
        claim = pages.claim(store, store.table, rows, starts, ends, promised)
        ends = ends.where(claim.granted, starts)

    if new.cu_seqlens_kv is None:
        owners, within = sequences[:, None], torch.arange(step.kv_len, device=device)
    else:
        firsts = new.cu_seqlens_kv[:-1].long().contiguous()
        tokens = torch.arange(len(new.k), device=device)
        owners = (torch.searchsorted(firsts, tokens, right=True) - 1).clamp_(min=0)
        within = (tokens - firsts[owners]).clamp_(0, limit)
    positions = starts[owners] + within
    real = (positions < ends[owners]) & fits
    if claim is None:
        homes = rows[owners]
    else:
        homes, positions = claim.table[owners, positions.where(real, 0) // size], positions % size
    where = homes.where(real, store.last_page), positions.where(real, size - 1)
    return Placement(rows, ends, *where, int(ends.max()) if is_readable(ends) else None, claim)


def _added(step: Problem, new: Tensors) -> Tensor | int:
    if new.kv_lens is not None:
        return new.kv_lens
    return step.kv_len if new.cu_seqlens_kv is None else new.cu_seqlens_kv.diff()


def _checked_rows(store: Store, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Rows that are safe to index with, and whether they are the slots that were asked for."""
    last = len(store.lengths) - 1
    rows = slots.long().clamp(0, last)
    uses = torch.zeros_like(store.lengths).index_add_(0, rows, torch.ones_like(rows))
    valid = (rows == slots) & (uses[rows] == 1)
    return rows, require(valid, f"slots must be distinct and lie between 0 and {last}", slots)
