"""Lazy [B, H, max_len, D] keys and values, for caches that store them some other way.

A quantized or windowed cache has no such tensors. The model gets lazy stand-ins, and if it passes
them on untouched, our attention reads the cache in place.
"""

from typing import Any

import torch
from torch import Tensor

from attnfuse_core import UnsupportedError
from attnfuse_hf.lazy_mask import Visibility
from attnfuse_hf.lazy_tensor import LazyTensor
from attnfuse_ops.cache import KVCache


class CacheView:
    """What the `queries` of a cache's latest step can see.

    A long step pushes out of a window some keys that its first queries need. `copies` then has the
    last keys and values, in the form that `KVCache._last` gives.
    """

    def __init__(
        self, cache: KVCache, queries: int, copies: tuple[Tensor, Tensor] | None = None
    ) -> None:
        self.cache, self.copies = cache, copies
        self.count = cache.max_len
        if cache.window is not None:
            self.count = min(cache.window + queries, cache.max_len)

    def keywords(self, mask: Tensor | None, bias: Tensor | None) -> dict[str, Any]:
        """For `attention`, in the layout "bshd". The mask and the bias span `max_len` keys."""
        cache = self.cache
        if self.copies is None:  # The step has been appended, so this one adds nothing.
            k, v = (
                x.new_empty((cache.batch, 0, x.shape[1], x.shape[3]), dtype=cache.dtype)
                for x in (cache.keys, cache.values)
            )
            return {"k": k, "v": v, "cache": cache, "mask": mask, "bias": bias}
        k, v = (self._from_the_start(x).transpose(1, 2) for x in self.copies)
        mask, bias = (
            x if x is None or x.shape[-1] == 1 else x[..., self._positions()] for x in (mask, bias)
        )
        kv_lens = cache.lengths.clamp(max=self.count)
        return {"k": k, "v": v, "kv_lens": kv_lens, "mask": mask, "bias": bias}

    def full_length(self, side: int) -> Tensor:
        """Keys or values, each at its position. Positions that no query can see hold any number."""
        last = self._from_the_start((self.copies or self.cache._last(self.count))[side])
        if self.count == self.cache.max_len:
            return last
        room = last.new_zeros(*last.shape[:2], self.cache.max_len, last.shape[3])
        return room.index_copy_(2, self._positions(), last)

    def _from_the_start(self, last: Tensor) -> Tensor:
        """Left-aligns the tokens, which come right-aligned while there are fewer than `count`."""
        gap = last.shape[2] - self.cache.lengths[0].clamp(max=self.count)
        rows = torch.arange(self.count, device=last.device) + gap
        return last.index_select(2, rows.clamp(max=last.shape[2] - 1))

    def _positions(self) -> Tensor:
        first = (self.cache.lengths[0] - self.count).clamp(min=0)
        return torch.arange(self.count, device=first.device) + first


class LazyStates(LazyTensor):
    """Stands for the keys, which are side 0, or for the values."""

    def __init__(self, held: CacheView, side: int) -> None:
        cache = held.cache
        _, heads, _, head_dim = (cache.keys, cache.values)[side].shape
        sizes = cache.batch, heads, cache.max_len, head_dim
        super().__init__(lambda: held.full_length(side), sizes, cache.dtype, cache.keys.device)
        self.held, self.side = held, side


def cache_view_behind(key: object, value: object, seen: Visibility) -> CacheView | None:
    """What attention may read in place of a layer's keys and values. None if it needs tensors."""
    if not (isinstance(key, LazyStates) and isinstance(value, LazyStates)):
        return None
    are_a_pair = key.held is value.held and (key.side, value.side) == (0, 1)
    if not are_a_pair or key.is_touched() or value.is_touched():
        return None
    kept, needed = key.held.cache.window, seen.window[0] if seen.window else None
    if kept is None or (needed is not None and needed <= kept):
        return key.held
    if seen.causal:
        raise UnsupportedError(
            f"this layer looks further back than its configuration's sliding_window of {kept + 1}, "
            "which is all that TransformersCache keeps. Give it a max_rollback of its max_len"
        )
    return None  # The window is in a mask.
