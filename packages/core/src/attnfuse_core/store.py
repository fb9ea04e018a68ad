"""A cache's state, as the op and the kernels take it.

It is all in tensors. A count kept in Python would go stale when a compiled graph ran a step.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from attnfuse_core.call import FLOATS, Tensors
from attnfuse_core.layout import bhsd_shape
from attnfuse_core.validation import check_integers

POOLS = ("keys", "values", "key_scales", "value_scales")
BUFFERS = (*POOLS[:2], "lengths", "table", *POOLS[2:], "dropped", "key_centers")

_Count = TypeVar("_Count", int, Tensor)


class Store(NamedTuple):
    """Keys and values lie in pools of shape [pages, Hkv, page size, D].

    A contiguous cache is the same thing with no table: sequence i has page i, which is long enough
    for all of it.

    A step writes every token that it is given, since skipping some would make the host wait for a
    GPU to say which. So the last slot of the last page is scratch space, for padding and for the
    tokens of a refused step. To keep it free, a paged cache has one page more than it hands out,
    and a contiguous one has pages one token longer than `max_len`.
    """

    keys: Tensor
    values: Tensor
    lengths: Tensor  # [batch]
    # [batch, pages a sequence]. An entry counts only as far as the length reaches.
    table: Tensor | None
    max_len: int
    # With 8-bit storage, [pages, Hkv, page size, 1].
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None
    # With a window, [batch]: the tokens that are gone. Whole pages of them have left the front of
    # the table. After `load` from other pages, the first page may start with a gap for the rest.
    dropped: Tensor | None = None
    window: int | None = None
    max_rollback: int = 0
    # With 8-bit storage, [batch, Hkv, D], as `Tensors.k_center`. Older programs have none.
    key_centers: Tensor | None = None

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """Those that `BUFFERS` names."""
        return (*self[:4], self.key_scales, self.value_scales, self.dropped, self.key_centers)

    @property
    def pools(self) -> tuple[Tensor, ...]:
        """Those of `POOLS` that it has."""
        if self.key_scales is None or self.value_scales is None:
            return self.keys, self.values
        return self.keys, self.values, self.key_scales, self.value_scales

    @property
    def fronts(self) -> Tensor:
        """With a window, the position at which each sequence's first page starts."""
        assert self.dropped is not None
        return self.dropped - self.dropped % self.page_size

    @property
    def held(self) -> Tensor:
        """How far each sequence reaches into its pages."""
        return self.lengths if self.dropped is None else self.lengths - self.fronts

    @property
    def gaps(self) -> Tensor:
        """How many of the places that `held` counts, at their start, have no token."""
        if self.dropped is None:
            return torch.zeros_like(self.lengths)
        return self.dropped % self.page_size

    @property
    def room(self) -> int:
        """How many tokens a sequence can hold at once."""
        if self.table is None or self.dropped is None:
            return self.max_len
        return min(self.max_len, self.table.shape[1] * self.page_size)

    @property
    def reach(self) -> int:
        """How far back a window keeps tokens."""
        return (self.window or 0) + self.max_rollback

    @property
    def page_size(self) -> int:
        return self.keys.shape[2]

    @property
    def last_page(self) -> int:
        return self.keys.shape[0] - 1

    def with_pools(self, pools: Sequence[Tensor]) -> "Store":
        named: dict[str, Any] = dict(zip(POOLS, pools, strict=False))
        return self._replace(**named)

    def locate(
        self, table: Tensor | None, rows: Tensor, positions: Tensor, real: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The page and slot of each of these tokens. One that is not `real` gets scratch space."""
        size = self.page_size
        if table is not None:
            rows, positions = table[rows, positions.where(real, 0) // size], positions % size
        return rows.where(real, self.last_page), positions.where(real, size - 1)

    def check_itself(self) -> None:
        """A `KVCache` always passes, but the op can be called with any tensors."""
        keys, values, lengths, table, max_len, key_scales, value_scales, dropped = self[:8]
        valid = keys.dim() == values.dim() == 4 and keys.shape[:3] == values.shape[:3]
        valid = valid and (keys.dtype, keys.device) == (values.dtype, values.device)
        valid = valid and _is_like(lengths, (lengths.numel(),), torch.int64, keys.device)
        if table is None:
            valid = valid and keys.shape[0] == lengths.shape[0] and keys.shape[2] > max_len
        else:
            valid = valid and table.dim() == 2 and table.shape[0] == lengths.shape[0]
            valid = valid and (table.dtype, table.device) == (torch.int64, keys.device)
            valid = valid and table.shape[1] * keys.shape[2] >= (max_len if dropped is None else 1)
        if key_scales is not None or value_scales is not None:
            for x in (key_scales, value_scales):
                valid = valid and _is_like(x, (*keys.shape[:3], 1), torch.float32, keys.device)
        if valid and self.key_centers is not None:
            shape = lengths.shape[0], keys.shape[1], keys.shape[3]
            valid = key_scales is not None
            valid = valid and _is_like(self.key_centers, shape, torch.float32, keys.device)
        if dropped is not None or self.window is not None:
            valid = valid and _is_like(dropped, lengths.shape, torch.int64, keys.device)
            valid = valid and table is not None and self.window is not None
            valid = valid and min(self.window or 0, self.max_rollback) >= 0
        if not valid:
            raise ValueError("the cache's tensors and sizes must be those of one KVCache")

    def check(
        self, new: Tensors, layout: str, narrow: torch.dtype | None, slots: Tensor | None
    ) -> None:
        """Checks a valid call's dtype, device and shapes against the cache's.

        `narrow` is the call's `Options.kv_dtype`.
        """
        k, keys = new.k, self.keys
        if new.k_scale is not None:
            raise TypeError(
                f"with a cache, k and v must have q's dtype, got {k.dtype}. To keep them in that, "
                f"give the cache dtype={new.q.dtype} and storage={k.dtype}"
            )
        if self.key_scales is not None:
            check_dtype(k, k.dtype if k.dtype in FLOATS else torch.float32)
        elif not (narrow == keys.dtype and k.dtype == torch.float32):
            check_dtype(k, keys.dtype)
        if k.device != keys.device:
            raise ValueError(f"k must be on the cache's device, {keys.device}, got {k.device}")
        batch, heads, _, head_dim = bhsd_shape(k, layout)
        got = (heads, head_dim, new.v.shape[-1])
        if got != (expected := (keys.shape[1], keys.shape[3], self.values.shape[3])):
            raise ValueError(
                f"k and v must have the cache's (kv_heads, head_dim, v_head_dim) = {expected}, "
                f"got {got} (layout {layout!r})"
            )
        if new.cu_seqlens_q is not None:
            batch = new.cu_seqlens_q.shape[0] - 1
        if batch > (rows := self.lengths.shape[0]):
            raise ValueError(f"the cache has room for {rows} sequences, got a batch of {batch}")
        if slots is None:
            return
        check_integers("slots", slots)
        if slots.device != keys.device:
            raise ValueError(f"slots must be on q's device, {keys.device}, got {slots.device}")
        if slots.shape != (batch,):
            raise ValueError(f"slots must have shape [B] = {(batch,)}, got {tuple(slots.shape)}")


def check_dtype(k: Tensor, dtype: torch.dtype) -> None:
    if k.dtype != dtype:
        advice = f". To store those in FP8, give it dtype={k.dtype} and storage={dtype}"
        raise TypeError(
            f"k and v must have the cache's dtype, {dtype}, got {k.dtype}"
            + advice * (dtype == torch.float8_e4m3fn)
        )


def _is_like(
    x: Tensor | None, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> bool:
    return x is not None and (x.shape, x.dtype, x.device) == (shape, dtype, device)


def pages_for(tokens: _Count, page_size: int) -> _Count:
    return -(-tokens // page_size)
