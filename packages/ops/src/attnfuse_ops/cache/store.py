"""A cache's state, as the op takes it.

It is all in tensors. A count kept in Python would go stale when a compiled graph ran a step.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from attnfuse_core import Tensors
from attnfuse_core.call import INTEGERS
from attnfuse_core.layout import bhsd_shape
from attnfuse_ops.plans import check_memory

_LABELS = [f"the cache's {name}" for name in ("keys", "values", "lengths", "table")]


class Store(NamedTuple):
    """Keys and values lie in pools of shape [pages, Hkv, page size, D].

    A contiguous cache is the same thing with no table: sequence i has page i, which is long enough
    for all of it.

    A step writes every token that it is given, since skipping some would make the host wait for a
    GPU to say which. So the last slot of the last page is a dustbin, for padding and for the tokens
    of a refused step. To keep it free, a paged cache has one page more than it hands out, and a
    contiguous one has pages one token longer than `max_len`.
    """

    keys: Tensor
    values: Tensor
    lengths: Tensor  # [batch]
    # [batch, pages a sequence]. An entry counts only as far as the length reaches.
    table: Tensor | None
    max_len: int

    @property
    def page_size(self) -> int:
        return self.keys.shape[2]

    @property
    def last_page(self) -> int:
        return self.keys.shape[0] - 1

    def check_memory(self, **others: Tensor | None) -> None:
        check_own_memory(dict(zip(_LABELS, self[:-1], strict=True)) | others)

    def check_itself(self) -> None:
        """A `KVCache` always passes, but the op can be called with any tensors."""
        keys, values, lengths, table, max_len = self
        valid = keys.dim() == values.dim() == 4 and keys.shape[:3] == values.shape[:3]
        valid = valid and (keys.dtype, keys.device) == (values.dtype, values.device)
        valid = valid and lengths.dim() == 1 and lengths.dtype == torch.int64
        if table is None:
            valid = valid and keys.shape[0] == lengths.shape[0] and keys.shape[2] > max_len
        else:
            valid = valid and table.dim() == 2 and table.shape[0] == lengths.shape[0]
            valid = (
                valid and table.dtype == torch.int64 and table.shape[1] * keys.shape[2] >= max_len
            )
        if not valid:
            raise ValueError(
                "keys, values, lengths, table and max_len must be those of one KVCache"
            )

    def check(self, new: Tensors, layout: str, slots: Tensor | None) -> None:
        """Checks a valid call's dtype, device and shapes against the cache's."""
        k, keys = new.k, self.keys
        if k.dtype != keys.dtype:
            raise TypeError(f"k and v must have the cache's dtype, {keys.dtype}, got {k.dtype}")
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
        if slots.dtype not in INTEGERS:
            raise TypeError(f"slots must have dtype torch.int32 or torch.int64, got {slots.dtype}")
        if slots.device != keys.device:
            raise ValueError(f"slots must be on q's device, {keys.device}, got {slots.device}")
        if slots.shape != (batch,):
            raise ValueError(f"slots must have shape [B] = {(batch,)}, got {tuple(slots.shape)}")


def check_own_memory(named: dict[str, Any]) -> None:
    """torch's own ops crash on some tensors whose storage was freed, as our kernels would."""
    if not torch.compiler.is_dynamo_compiling():
        # A subclass, such as a traced tensor, need have no memory of its own.
        check_memory({name: x for name, x in named.items() if type(x) in (Tensor, Parameter)})


def block(pool: Tensor, pages: slice, slots: slice) -> Tensor:
    """`pool[pages, :, slots]` for slices within bounds, in a third of the time."""
    if torch.compiler.is_compiling():  # Dynamo can't trace a storage's offset.
        return pool[pages, :, slots]
    (_, heads, _, dim), strides = pool.shape, pool.stride()
    start = pool.storage_offset() + pages.start * strides[0] + slots.start * strides[2]
    shape = (pages.stop - pages.start, heads, slots.stop - slots.start, dim)
    return pool.as_strided(shape, strides, start)


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)
