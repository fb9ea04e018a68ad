"""Copies keys and values out of a cache, in the dtype that they came in."""

import torch
from torch import Tensor

from attnfuse_core.store import Store, pages_for
from attnfuse_ops.cache.storage import decoded


def sequence(store: Store, slot: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    first, end = int(store.gaps[slot]), int(store.held[slot])
    if store.table is None:
        stored = [x[slot, :, :end].clone() for x in store.pools]
    else:
        held = store.table[slot, : pages_for(end, store.page_size)]
        stored = [x[held].transpose(0, 1).flatten(1, 2)[:, first:end] for x in store.pools]
    centers = None if store.key_centers is None else store.key_centers[slot, :, None]
    return decoded(stored, centers, dtype)


def last_tokens(store: Store, count: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    rows = torch.arange(len(store.lengths), device=store.lengths.device)
    positions = store.held[:, None] + torch.arange(-count, 0, device=rows.device)
    real = positions >= store.gaps[:, None]
    page, slot = store.locate(store.table, rows[:, None], positions, real)
    centers = None if store.key_centers is None else store.key_centers[:, None]
    k, v = decoded([pool[page, :, slot] for pool in store.pools], centers, dtype)
    k, v = (x.where(real[:, :, None, None], 0).transpose(1, 2) for x in (k, v))
    return k, v
