"""Sequences as a dict of tensors, which holds each token in use once.

Version 2 has these entries. Those that are not tokens are int64.

- `version` and `page_size`: scalars.
- `lengths` and `dropped`: [sequences]. A sequence holds its tokens from `dropped` to its length.
- `keys` and `values`: [tokens, Hkv, D], as the cache stored them. With 8 bits there are also
  `key_scales` and `value_scales`: [tokens, Hkv, 1], and `key_centers`: [sequences, Hkv, D].
- `starts`: for each page that each sequence reaches, in order, where it begins among those.
  Sequences that shared a page have the same number. Pages start at multiples of `page_size`, so a
  sequence's first page may start with rows that stand for dropped tokens.

In version 1, `dropped` is always a multiple of `page_size`, and there are no centers.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from attnfuse_core.bookkeeping import SHORT_STEP
from attnfuse_core.contents import require
from attnfuse_core.runs import each_in
from attnfuse_core.store import POOLS, Store, pages_for
from attnfuse_ops.cache import edits, pages
from attnfuse_ops.cache.writes import Writes

VERSION = 2
_DIMS = {"version": 0, "page_size": 0, "lengths": 1, "dropped": 1, "starts": 1}


def saved(store: Store, rows: Tensor) -> dict[str, Tensor]:
    lengths, held, size = store.lengths[rows], store.held[rows], store.page_size
    owners, columns = each_in(0, pages_for(held, size))
    homes = rows[owners] if store.table is None else store.table[rows[owners], columns]
    distinct, which = homes.unique(return_inverse=True)
    fills = _largest_of_each(which, (held[owners] - columns * size).clamp_(max=size), len(distinct))
    page, slot = each_in(0, fills)
    centers = {} if store.key_centers is None else {"key_centers": store.key_centers[rows]}
    return centers | {
        "version": lengths.new_tensor(VERSION),
        "page_size": lengths.new_tensor(size),
        "lengths": lengths,
        "dropped": lengths - held + store.gaps[rows],
        "starts": (fills.cumsum(0) - fills)[which],
        **{name: x[distinct[page], :, slot] for name, x in zip(POOLS, store.pools, strict=False)},
    }


def checked(store: Store, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`given` on the cache's device, if it is whole and its tokens are of the cache's kind."""
    if not isinstance(given, Mapping) or not all(isinstance(x, Tensor) for x in given.values()):
        raise TypeError(f"saved must be a dict of tensors from KVCache.save, got {type(given)}")
    version: object = given["version"].tolist() if "version" in given else None
    if version not in range(1, VERSION + 1):
        raise ValueError(f"this release loads saved caches up to version {VERSION}, got {version}")
    kinds: dict[str, tuple[object, ...]] = {
        name: (x.dtype, x.shape[1], x.shape[3]) for name, x in zip(POOLS, store.pools, strict=False)
    }
    if store.key_centers is not None and version != 1:
        kinds["key_centers"] = (store.key_centers.dtype, *store.key_centers.shape[1:])
    got = {name: (x.dtype, *x.shape[1:]) for name, x in given.items() if name not in _DIMS}
    if got != kinds:
        raise ValueError(
            f"saved tokens must have the cache's (storage, heads, D), {kinds}, got {got}"
        )
    for name, dims in _DIMS.items():
        if name not in given or (given[name].dtype, given[name].dim()) != (torch.int64, dims):
            raise ValueError(f"the saved cache is damaged: {name} must be {dims}-dim int64")
    state = {name: x.detach().to(store.lengths.device) for name, x in given.items()}
    lengths, dropped, size = state["lengths"], state["dropped"], int(state["page_size"])
    _expect(size > 0 and lengths.shape == dropped.shape)
    _expect(((dropped >= 0) & (dropped <= lengths)).all())
    _expect(len({len(state[name]) for name in POOLS if name in state}) == 1)
    _expect(len(state.get("key_centers", lengths)) == len(lengths))
    _expect(_pages_reached(state).sum() == len(state["starts"]))
    rule = f"the cache is full: a sequence may hold {store.max_len} tokens"
    require((lengths <= store.max_len).cpu(), rule, lengths)
    return state


def loading(store: Store, state: dict[str, Tensor], rows: Tensor, emptied: Tensor) -> Writes:
    """`rows` become the sequences of a `checked` state, and the rest of `emptied` become empty."""
    lengths, size, saved_size = state["lengths"], store.page_size, int(state["page_size"])
    dropped, saved_pages = _dropped(store, lengths, state["dropped"]), _pages_reached(state)
    origins = saved_pages.cumsum(0) - saved_pages - state["dropped"] // saved_size
    starts = torch.nn.functional.pad(state["starts"], (0, 1))  # A window of 0 may hold no token.

    def saved_start(owners: Tensor, positions: Tensor) -> Tensor:
        return starts[origins[owners] + positions // saved_size]

    # Each page that a sequence will reach, and the positions of the tokens in it.
    owners, columns = each_in(0, pages_for(lengths, size) - dropped // size)
    fronts = (dropped[owners] // size + columns) * size
    firsts, ends = fronts.maximum(dropped[owners]), (fronts + size).minimum(lengths[owners])
    # Sequences that shared a saved page agree in all before it too. So they share each page that
    # ends there, and the holder of the most tokens fills it.
    names = entries = torch.arange(count := len(owners), device=owners.device)
    if store.table is not None:
        names = saved_start(owners, ends - 1) * (store.max_len + 1) + firsts
    distinct, which = names.unique(return_inverse=True)
    ranks = (ends - fronts) * count + entries
    fillers = _largest_of_each(which, ranks, len(distinct)) % max(count, 1)
    page, nth = each_in(0, (ends - firsts)[fillers])
    positions = firsts[fillers][page] + nth
    tokens = saved_start(owners[fillers][page], positions) + positions % saved_size
    _expect(((tokens >= 0) & (tokens < len(state["keys"]))).all())

    writes = edits.shortening(store, rest := store.lengths.index_fill(0, emptied, 0))
    writes.append((store.lengths, rows, lengths))
    if store.dropped is not None:
        writes.append((store.dropped, rows, dropped))
    if store.key_centers is not None:
        writes.append((store.key_centers, rows, state.get("key_centers", 0)))
    if store.table is None:
        homes = rows[owners[fillers]]
    else:
        homes = pages.take(store._replace(lengths=rest), len(distinct), before=store)
        writes.append((store.table, (rows[owners], columns), homes[which]))
    # No query sees a gap, but a kernel's tile may reach into it, and must not find NaN there.
    gap_page, gap_slot = each_in(0, (firsts - fronts)[fillers])
    for name, pool in zip(POOLS, store.pools, strict=False):
        writes.append((pool, (homes[page], slice(None), positions % size), state[name][tokens]))
        writes.append((pool, (homes[gap_page], slice(None), gap_slot), pool.new_zeros(())))
    return writes


def _pages_reached(state: dict[str, Tensor]) -> Tensor:
    size = int(state["page_size"])
    return pages_for(state["lengths"], size) - state["dropped"] // size


def _dropped(store: Store, lengths: Tensor, missing: Tensor) -> Tensor:
    """How many tokens this cache drops of sequences that lack their first `missing`."""
    dropped, size = missing, store.page_size
    complete = missing == 0
    if store.window is not None:
        dropped = missing.maximum((lengths - store.reach - SHORT_STEP) // size * size)
        complete = (dropped == 0) | (lengths - dropped >= store.window)
    rule = f"a cache with window={store.window} needs tokens that the saved one had dropped"
    require(complete.cpu(), rule, missing)
    return dropped


def _largest_of_each(groups: Tensor, values: Tensor, count: int) -> Tensor:
    return values.new_zeros(count).scatter_reduce_(0, groups, values, "amax")


def _expect(holds: bool | Tensor) -> None:
    if not holds:
        raise ValueError("the saved cache is damaged: its lengths, starts and tokens do not agree")
