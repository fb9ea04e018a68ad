"""`KVCache`: it owns the tensors, and does all to them but append."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnfuse_core.call import INTEGERS
from attnfuse_core.contents import require
from attnfuse_core.validation import MAX_LENGTH
from attnfuse_ops.cache import pages
from attnfuse_ops.cache.store import Store, pages_for
from attnfuse_ops.torch_private import buffers_of, mark_static_address

Integers = int | Sequence[int] | Tensor


class KVCache(torch.nn.Module):
    """One layer's keys and values. `attention(q, k, v, cache=cache)` appends to it.

    All of its state is in buffers that are only ever changed in place, so compiled code, exported
    modules and CUDA graphs can hold on to it. They stay out of the state dict.

    Args:
        batch: How many sequences it holds. Their numbers are called slots.
        max_len: How many tokens each may reach.
        kv_heads, head_dim: Those of k.
        v_head_dim: That of v; by default `head_dim`.
        page_size: Tokens in a page. With it, sequences draw pages from one pool as they grow.
        num_pages: Pages in that pool; by default enough for every sequence to reach `max_len`.

    Attributes:
        lengths: [batch] int64, the tokens that each sequence holds.
    """

    keys: Tensor
    values: Tensor
    lengths: Tensor
    table: Tensor | None

    def __init__(
        self,
        batch: int,
        max_len: int,
        kv_heads: int,
        head_dim: int,
        *,
        v_head_dim: int | None = None,
        dtype: torch.dtype,
        device: torch.device | str | int = "cpu",
        page_size: int | None = None,
        num_pages: int | None = None,
    ) -> None:
        super().__init__()
        v_head_dim = head_dim if v_head_dim is None else v_head_dim
        _check_sizes(batch=batch, max_len=max_len, kv_heads=kv_heads, head_dim=head_dim)
        _check_sizes(v_head_dim=v_head_dim)
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise TypeError(f"dtype must be a floating-point torch.dtype, got {dtype!r}")
        if page_size is not None:
            _check_sizes(page_size=page_size)
            num_pages = batch * pages_for(max_len, page_size) if num_pages is None else num_pages
            _check_sizes(num_pages=num_pages)
            pool = (num_pages + 1, kv_heads, page_size)
        elif num_pages is None:
            pool = (batch, kv_heads, max_len + 1)
        else:
            raise ValueError(f"num_pages={num_pages} needs a page_size, got None")
        self.batch, self.max_len = batch, max_len
        self.page_size, self.num_pages = page_size, num_pages

        self._allocate("keys", (*pool, head_dim), dtype, device)
        self._allocate("values", (*pool, v_head_dim), dtype, device)
        self._allocate("lengths", (batch,), torch.int64, device)
        if page_size is None:
            self.register_buffer("table", None)
        else:
            self._allocate("table", (batch, pages_for(max_len, page_size)), torch.int64, device)

    def reset(self) -> None:
        """Empties every sequence."""
        self.lengths.zero_()

    def free(self, slots: Integers) -> None:
        """Empties these sequences. Their pages go back to the pool."""
        slots = self._integers("slots", slots).flatten()
        valid = self._are_slots("slots", slots)
        named = (torch.arange(self.batch, device=slots.device)[:, None] == slots).any(1)
        self.lengths.masked_fill_(named & valid, 0)

    def rollback(self, tokens: Integers) -> None:
        """Drops the last tokens of each sequence: one count for all, or one for each."""
        tokens = self._integers("tokens", tokens)
        if tokens.dim() and tokens.shape != (self.batch,):
            got = tuple(tokens.shape)
            raise ValueError(f"tokens must be an int or have shape ({self.batch},), got {got}")
        rule = "tokens must lie between 0 and each sequence's length"
        self.lengths.sub_(tokens * require((tokens >= 0) & (tokens <= self.lengths), rule, tokens))

    def reorder(self, indices: Integers) -> None:
        """Sequence i becomes what sequence `indices[i]` was. Pages are shared, not copied."""
        indices = self._integers("indices", indices)
        indices = indices if indices.dim() else indices[None]
        if indices.shape != (self.batch,):
            raise ValueError(f"indices must have shape ({self.batch},), got {tuple(indices.shape)}")
        rows = torch.arange(self.batch, device=indices.device)
        indices = indices.where(self._are_slots("indices", indices), rows)
        lengths = self.lengths[indices]
        if self.table is not None:
            self.table.copy_(self.table[indices])
        else:
            longest = self.max_len
            if not _is_recording(lengths):  # Waiting for a GPU beats copying its whole capacity.
                moved = (indices != rows).nonzero()[:, 0]
                rows, indices, longest = moved, indices[moved], max([0, *lengths[moved].tolist()])
            for pool in (self.keys, self.values):
                pool[rows, :, :longest] = pool[indices, :, :longest]
        self.lengths.copy_(lengths)

    def read(self, slot: int) -> tuple[Tensor, Tensor]:
        """Copies of one sequence's keys and values, [kv_heads, length, D]. It waits for a GPU."""
        if not 0 <= slot < self.batch:
            raise ValueError(f"slot must lie between 0 and {self.batch - 1}, got {slot}")
        length = int(self.lengths[slot])
        if self.table is None:
            return self.keys[slot, :, :length].clone(), self.values[slot, :, :length].clone()
        held = self.table[slot, : pages_for(length, self.keys.shape[2])]
        k, v = (x[held].transpose(0, 1).flatten(1, 2)[:, :length] for x in (self.keys, self.values))
        return k, v

    def free_pages(self) -> Tensor:
        """How many pages no sequence holds, as a 0-dim tensor."""
        if self.table is None:
            raise ValueError("free_pages needs a paged cache, and this one has no page_size")
        return pages.count_free(self._store(), self.table)

    def extra_repr(self) -> str:
        _, heads, _, head_dim = self.keys.shape
        sizes = f"{self.batch}, {self.max_len}, {heads}, {head_dim}"
        paging = f", page_size={self.page_size}, num_pages={self.num_pages}"
        rest = f"v_head_dim={self.values.shape[3]}, dtype={self.keys.dtype}"
        return f"{sizes}, {rest}{paging if self.page_size else ''}"

    def _store(self) -> Store:
        held = buffers_of(self)
        return Store(held["keys"], held["values"], held["lengths"], held["table"], self.max_len)

    def _allocate(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str | int
    ) -> None:
        with torch.inference_mode(False):  # Or it could be changed in that mode alone.
            buffer = torch.zeros(shape, dtype=dtype, device=device)
        if not torch.compiler.is_compiling():
            mark_static_address(buffer)
        self.register_buffer(name, buffer, persistent=False)

    def _integers(self, name: str, given: Integers) -> Tensor:
        if type(given) is int:  # A copy from the host would wait for a GPU, and break a CUDA graph.
            return self.lengths.new_full((), given)
        x = torch.as_tensor(given, device=self.lengths.device)
        if x.dtype not in INTEGERS and x.numel():
            raise TypeError(f"{name} must hold integers, got {x.dtype}")
        return x.long()

    def _are_slots(self, name: str, x: Tensor) -> Tensor:
        rule = f"{name} must lie between 0 and {self.batch - 1}"
        return require((x >= 0) & (x < self.batch), rule, x)


def _check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or isinstance(size, bool):
            raise TypeError(f"{name} must be an int, got {type(size).__name__}")
        if not 1 <= size <= MAX_LENGTH:
            raise ValueError(f"{name} must lie between 1 and {MAX_LENGTH}, got {size}")


def _is_recording(x: Tensor) -> bool:
    return torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())
