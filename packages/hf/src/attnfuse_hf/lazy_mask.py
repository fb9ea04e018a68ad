"""The mask that a model holds: a description for attention, and a tensor for anything else."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnfuse_hf.lazy_tensor import LazyTensor


@dataclass
class Visibility:
    """Which keys each query sees, in `attention`'s terms."""

    causal: bool
    window: tuple[int | None, int | None] | None = None
    align: str = "bottom_right"
    mask: Tensor | None = None  # [B, 1, 1, Skv], False at padding
    # How many keys a cache of fixed size holds so far; the rest of it is unused. This is `kv_len`
    # if the cache counts in a Python int, and `kv_lens`, [B], if it counts in a tensor.
    kv_len: int | None = None
    kv_lens: Tensor | None = None
    cu_seqlens: Tensor | None = None  # where each sequence starts, if a row packs several


class LazyMask(LazyTensor):
    """Stands for eager attention's additive [B, 1, Sq, Skv] mask."""

    def __init__(
        self,
        visibility: Visibility,
        build: Callable[[], Tensor],
        sizes: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        source: "LazyMask | None" = None,
    ) -> None:
        super().__init__(build, sizes, dtype, device)
        self.visibility, self.source = visibility, source

    def is_touched(self) -> bool:
        return self.built is not None or (self.source is not None and self.source.is_touched())

    def _moved(self, device: torch.device) -> "LazyMask":
        return self._derive(lambda: self.tensor().to(device), self.sizes, device)

    def __getitem__(self, index: Any) -> LazyTensor | Tensor:
        """Layers that share keys may run on the last queries alone, which needs no square."""
        start = _first_query(index)
        seen = self.visibility
        keeps_its_diagonal = seen.align == "bottom_right" and seen.cu_seqlens is None
        if start is None or self.is_touched() or not keeps_its_diagonal:
            return super().__getitem__(index)
        batch, heads, queries, keys = self.sizes
        queries = min(-start, queries) if start < 0 else max(queries - start, 0)
        return self._derive(
            lambda: self.tensor()[index], (batch, heads, queries, keys), self.device
        )

    def _derive(
        self, build: Callable[[], Tensor], sizes: tuple[int, ...], device: torch.device
    ) -> "LazyMask":
        return LazyMask(self.visibility, build, sizes, self.dtype, device, source=self)


def _first_query(index: Any) -> int | None:
    """The n of `[:, :, n:]` or `[:, :, n:, :]`. None for any other index."""
    if not isinstance(index, tuple) or len(index) not in (3, 4):
        return None
    for axis, part in enumerate(index):
        if not isinstance(part, slice) or part.stop is not None or part.step is not None:
            return None
        if part.start is not None and (axis != 2 or not isinstance(part.start, int)):
            return None
    return index[2].start or 0
