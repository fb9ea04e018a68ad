"""Continuous batching: `generate_batch` and its kin, on transformers' own pages.

transformers admits a fixed list of implementations, and copies each request's keys out of its pages
at every layer of every step. It has no hook for either, so its functions are wrapped.
They act only on a model that runs on "attnfuse".
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from transformers.generation import continuous_batching
from transformers.generation.continuous_batching import (
    ContinuousBatchingManager,
    ContinuousMixin,
    PagedAttentionCache,
)

from attnfuse_core import UnsupportedError
from attnfuse_hf.models import NAME
from attnfuse_hf.pages import PagedStep, Pages
from attnfuse_hf.torch_private import implementation_of
from attnfuse_hf.versions import installed

OLDEST = (5, 27)


@functools.cache
def join_continuous_batching() -> None:
    # Should a later transformers drop the method, all else must go on working.
    if installed() >= OLDEST and hasattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn"):
        _accept_our_implementation()
        _ask_for_cuda_graphs()
        _read_pages_in_place()
    else:
        _refuse()


def _accept_our_implementation() -> None:
    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @functools.wraps(switch)
    def switch_to_cb_friendly_attn(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if implementation_of(model.config.get_text_config()) != NAME:
            switch(self, model, *args, **kwargs)

    setattr(ContinuousBatchingManager, switch.__name__, switch_to_cb_friendly_attn)


def _ask_for_cuda_graphs() -> None:
    """transformers captures graphs by default only where it knows that attention needs no mask."""
    from transformers.generation.continuous_batching import initialization

    is_flash = initialization.is_flash_attention_requested

    @functools.wraps(is_flash)
    def needs_no_mask(config: Any, **which: Any) -> bool:
        # With a version, it asks whether it may call that flash-attn's own functions.
        return (not which and implementation_of(config) == NAME) or is_flash(config, **which)

    setattr(initialization, is_flash.__name__, needs_no_mask)


def _refuse() -> None:
    start = ContinuousMixin.init_continuous_batching

    @functools.wraps(start)
    def init_continuous_batching(self: Any, *args: Any, **kwargs: Any) -> Any:
        if implementation_of(self.config.get_text_config()) == NAME:
            raise UnsupportedError(
                f"attn_implementation='attnfuse' batches continuously as transformers {OLDEST[0]}."
                f"{OLDEST[1]} does, and found {'.'.join(map(str, installed()))}, which differs. "
                "Install that version, or use `generate`"
            )
        return start(self, *args, **kwargs)

    setattr(ContinuousMixin, start.__name__, init_continuous_batching)


def _read_pages_in_place() -> None:
    write_and_copy = PagedAttentionCache.update

    # Never compiled, like the original.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @functools.wraps(write_and_copy, updated=())
    def update(
        self: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        """The model hands `kwargs` on to its attention."""
        if implementation_of(self.config) != NAME:
            return write_and_copy(self, key_states, value_states, layer_idx, kwargs)
        allocator = self.layer_to_allocator[layer_idx]
        pages = _find_pages(allocator, layer_idx, kwargs)
        if pages is not None:  # With nothing to read, it only writes.
            kwargs["read_index"] = [rows[:0] for rows in kwargs["read_index"]]
        states = write_and_copy(self, key_states, value_states, layer_idx, kwargs)
        kwargs["paged_step"] = PagedStep(_window_of(allocator), pages, *states)
        return states

    setattr(PagedAttentionCache, write_and_copy.__name__, update)


def _window_of(allocator: Any) -> int | None:
    return getattr(allocator, "sliding_window", None)


def _find_pages(allocator: Any, layer: int, step: dict[str, Any]) -> Pages | None:
    """Each request's pages after the new keys are written. None if they can't be read in place.

    transformers lists the pool row of every key, request after request, so every `size`th entry
    gives a page. A layer with a window keeps a ring buffer. A single query sees all of it, so page
    order does not matter. Several queries need old keys that the new ones overwrite, and so need a
    copy.
    """
    kinds, window = continuous_batching.cache_allocators, _window_of(allocator)
    rows = step["read_index"][allocator.index]
    if (
        rows.numel() == 0  # All keys are new.
        or isinstance(allocator, kinds.MLACacheAllocator)  # The model expands these into keys.
        or (window is not None and step["max_length_q"] > 1)
    ):
        return None
    # A ring must be a whole number of pages, so they may have to be cut smaller.
    size = math.gcd(allocator.tokens_per_page, window or 0)
    offsets = step["cu_seq_lens_k"][allocator.layer_type]
    firsts = torch.arange(0, step["max_length_k"][allocator.layer_type], size, device=rows.device)
    table = rows[(offsets[:-1, None] + firsts).clamp_(max=len(rows) - 1)]
    if window is not None:  # A ring's list has a placeholder for the new key.
        written = step["write_index"][allocator.index][: len(table), None]
        table = table.where(table != allocator.sentinel_index, written)
    pools = kinds.FullAttentionCacheAllocator.get_cache_for_block_table(allocator, layer)
    keys, values = (x.view(-1, size, *x.shape[2:]).transpose(1, 2) for x in pools)
    return Pages(keys, values, table // size, offsets.diff())
