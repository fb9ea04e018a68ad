"""The writes that shorten, copy and prune sequences.

Each function changes nothing, and has all of its values at hand when it returns. So running out of
memory or pages leaves no trace. After a failed assertion on a device, its writes change nothing.
"""

import torch
from torch import Tensor

from attnfuse_core.contents import has_values, require
from attnfuse_core.store import Store
from attnfuse_ops.cache import headroom, pages
from attnfuse_ops.cache.window import require_in_view
from attnfuse_ops.cache.writes import Writes


def can_end_at(store: Store, rows: Tensor, lengths: Tensor, rule: str, got: Tensor) -> Tensor:
    """Requires that these sequences could be cut to these lengths, and then go on."""
    valid = require((lengths >= 0) & (lengths <= store.lengths[rows]), rule, got)
    if store.dropped is None:
        return valid
    return valid & require_in_view(store, rows, lengths - store.fronts[rows], lengths == 0)


def shortening(store: Store, lengths: Tensor) -> Writes:
    """Cuts each sequence of the cache to its entry of `lengths`."""
    writes: Writes = [(store.lengths, ..., lengths)]
    if store.dropped is not None:
        writes.append((store.dropped, ..., store.dropped * (lengths > 0)))
    return writes


def copying(store: Store, rows: Tensor, sources: Tensor, lengths: Tensor) -> Writes:
    """Each of `rows` becomes that many leading tokens of its source."""
    writes: Writes = [(store.lengths, rows, lengths)]
    if store.dropped is not None:
        writes.append((store.dropped, rows, store.dropped[sources] * (lengths > 0)))
    if store.key_centers is not None:
        writes.append((store.key_centers, rows, store.key_centers[sources]))
    if store.table is not None:
        return [*writes, (store.table, rows, store.table[sources])]
    longest = store.max_len
    if has_values(lengths):  # Waiting for a GPU beats copying its whole capacity.
        moved = (sources != rows).nonzero()[:, 0]
        rows, sources, longest = rows[moved], sources[moved], max([0, *lengths[moved].tolist()])
    where = rows, slice(None), slice(longest)
    return writes + [(x, where, x[sources, :, :longest]) for x in store.pools]


def pruning(store: Store, rows: Tensor, path: Tensor, tokens: Tensor, valid: Tensor) -> Writes:
    """Of each sequence's last `tokens`, those that its row of `path` names stay, in that order."""
    held, lengths = store.held[rows], store.lengths[rows]
    counts, places = (path >= 0).sum(1), torch.arange(path.shape[1], device=path.device)
    named = (path >= -1) & (path < tokens[:, None]) & ((path >= 0) == (places < counts[:, None]))
    rule = "path must name at most `tokens` indices below `tokens`, followed only by -1"
    valid = valid & require(named.all(1) & (counts <= tokens), rule, path)
    rule = "tokens must lie between 0 and what each sequence holds, less any that were dropped"
    valid = valid & require(tokens <= held - store.gaps[rows], rule, tokens)
    valid = valid & can_end_at(store, rows, lengths - tokens + counts, rule, tokens)
    tokens, counts = tokens * valid, counts * valid
    starts, owners = held - tokens, rows[:, None]

    writes: Writes = []
    table, homes = None, owners
    if store.table is not None:
        cut = store._replace(lengths=store.lengths.index_copy(0, rows, lengths - tokens))
        if not rows.is_cpu:
            headroom.check_claim(cut, rows, starts + counts, path.shape[1], store)
        claim = pages.claim(cut, rows, starts, starts + counts, (), before=store)
        tokens, counts = tokens * claim.granted, counts * claim.granted
        table, homes = claim.table, torch.arange(len(rows), device=rows.device)[:, None]
        writes.append((store.table, (rows, slice(table.shape[1])), table))
        writes += [(pool, claim.targets, pool[claim.sources]) for pool in store.pools]
    real = places < counts[:, None]
    old_pages, old_slots = store.locate(store.table, owners, starts[:, None] + path, real)
    new_pages, new_slots = store.locate(table, homes, starts[:, None] + places, real)
    where = new_pages, slice(None), new_slots
    writes += [(pool, where, pool[old_pages, :, old_slots]) for pool in store.pools]
    return [*writes, (store.lengths, rows, lengths - tokens + counts)]
