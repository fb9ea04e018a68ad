"""`KVCache`: it owns the tensors, and does all to them but append."""

import reprlib
from collections.abc import Sequence

import torch
from torch import Tensor

from attnfuse_core.call import INTEGERS
from attnfuse_core.contents import require
from attnfuse_core.validation import MAX_LENGTH
from attnfuse_ops.cache import pages
from attnfuse_ops.cache.store import Store, check_own_memory, pages_for
from attnfuse_ops.cache.turns import in_turn
from attnfuse_ops.cache.writes import Write, write_together
from attnfuse_ops.torch_private import buffers_of, mark_static_address

Integers = int | Sequence[int] | Tensor


class KVCache(torch.nn.Module):
    """One layer's keys and values. `attention(q, k, v, cache=cache)` appends to it.

    All of its state is in buffers that are only ever changed in place, so compiled code, exported
    modules and CUDA graphs can hold on to it. They stay out of the state dict.

    Threads may share it. A call that is interrupted leaves it as it was, or as it was to be.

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
        store = self._checked_store()
        in_turn(store, lambda: store.lengths.zero_())

    def free(self, slots: Integers) -> None:
        """Empties these sequences. Their pages go back to the pool."""
        store, rows = self._checked_store(), self._integers("slots", slots).flatten()
        valid = self._are_slots("slots", rows)
        named = torch.zeros_like(store.lengths, dtype=torch.bool)
        named.index_fill_(0, rows.clamp(0, self.batch - 1), True)
        in_turn(store, lambda: store.lengths.masked_fill_(named & valid, 0), lambda: rows)

    def rollback(self, tokens: Integers) -> None:
        """Drops the last tokens of each sequence: one count for all, or one for each."""
        store, counts = self._checked_store(), self._integers("tokens", tokens)
        if counts.dim() and counts.shape != (self.batch,):
            got = tuple(counts.shape)
            raise ValueError(f"tokens must be an int or have shape ({self.batch},), got {got}")

        def drop() -> None:
            rule = "tokens must lie between 0 and each sequence's length"
            valid = require((counts >= 0) & (counts <= store.lengths), rule, counts)
            store.lengths.sub_(counts * valid)

        in_turn(store, drop, lambda: counts.expand(self.batch).nonzero())

    def reorder(self, indices: Integers) -> None:
        """Sequence i becomes what sequence `indices[i]` was. Pages are shared, not copied."""
        store, given = self._checked_store(), self._integers("indices", indices)
        given = given if given.dim() else given[None]
        if given.shape != (self.batch,):
            raise ValueError(f"indices must have shape ({self.batch},), got {tuple(given.shape)}")
        rows = torch.arange(self.batch, device=given.device)
        sources = given.where(self._are_slots("indices", given), rows)

        def slots_used() -> Tensor:
            # A page's new holder may outrank a running step that writes to it, in any slot.
            return torch.stack([rows, sources])[:, rows != sources] if store.table is None else rows

        in_turn(store, lambda: write_together(_reordering(store, rows, sources)), slots_used)

    def read(self, slot: int) -> tuple[Tensor, Tensor]:
        """Copies of one sequence's keys and values, [kv_heads, length, D]. It waits for a GPU."""
        store = self._checked_store()
        if not 0 <= slot < self.batch:
            raise ValueError(f"slot must lie between 0 and {self.batch - 1}, got {slot}")
        return in_turn(store, lambda: _copies(store, slot), lambda: torch.as_tensor(slot))

    def free_pages(self) -> Tensor:
        """How many pages no sequence holds, as a 0-dim tensor."""
        store = self._checked_store()
        if (table := store.table) is None:
            raise ValueError("free_pages needs a paged cache, and this one has no page_size")
        return in_turn(store, lambda: pages.count_free(store, table), lambda: table[:0])

    def extra_repr(self) -> str:
        _, heads, _, head_dim = self.keys.shape
        sizes = f"{self.batch}, {self.max_len}, {heads}, {head_dim}"
        paging = f", page_size={self.page_size}, num_pages={self.num_pages}"
        rest = f"v_head_dim={self.values.shape[3]}, dtype={self.keys.dtype}"
        return f"{sizes}, {rest}{paging if self.page_size else ''}"

    def _store(self) -> Store:
        held = buffers_of(self)
        return Store(held["keys"], held["values"], held["lengths"], held["table"], self.max_len)

    def _checked_store(self) -> Store:
        store = self._store()
        store.check_memory()
        return store

    def _allocate(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str | int
    ) -> None:
        with torch.inference_mode(False):  # Or it could be changed in that mode alone.
            buffer = torch.zeros(shape, dtype=dtype, device=device)
        if not torch.compiler.is_compiling():
            mark_static_address(buffer)
        self.register_buffer(name, buffer, persistent=False)

    def _integers(self, name: str, given: Integers) -> Tensor:
        if isinstance(given, Tensor):
            check_own_memory({name: given})
        device = self.lengths.device
        try:
            # A copy from the host would wait for a GPU, and break a CUDA graph.
            if type(given) is int:
                return torch.full((), given, dtype=torch.int64, device=device)
            x = torch.as_tensor(given, device=device)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            if isinstance(given, Tensor):  # Then the fault is the device's.
                raise
            kinds = "an int, or a sequence or tensor of 64-bit ints"
            raise TypeError(f"{name} must be {kinds}, got {reprlib.repr(given)}") from error
        if x.dtype not in INTEGERS and x.numel():
            raise TypeError(f"{name} must hold integers, got {x.dtype}")
        return x.long()

    def _are_slots(self, name: str, x: Tensor) -> Tensor:
        rule = f"{name} must lie between 0 and {self.batch - 1}"
        return require((x >= 0) & (x < self.batch), rule, x)


def _reordering(store: Store, rows: Tensor, sources: Tensor) -> list[Write]:
    """All that is to be written is copied first, so running out of memory changes nothing."""
    lengths = store.lengths[sources]
    writes: list[Write] = [(store.lengths, ..., lengths)]
    if store.table is not None:
        return [*writes, (store.table, ..., store.table[sources])]
    longest = store.max_len
    if not _is_recording(lengths):  # Waiting for a GPU beats copying its whole capacity.
        moved = (sources != rows).nonzero()[:, 0]
        rows, sources, longest = moved, sources[moved], max([0, *lengths[moved].tolist()])
    where = rows, slice(None), slice(longest)
    return writes + [(x, where, x[sources, :, :longest]) for x in (store.keys, store.values)]


def _copies(store: Store, slot: int) -> tuple[Tensor, Tensor]:
    length = int(store.lengths[slot])
    if store.table is None:
        return store.keys[slot, :, :length].clone(), store.values[slot, :, :length].clone()
    held = store.table[slot, : pages_for(length, store.page_size)]
    k, v = (x[held].transpose(0, 1).flatten(1, 2)[:, :length] for x in (store.keys, store.values))
    return k, v


def _check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or isinstance(size, bool):
            raise TypeError(f"{name} must be an int, got {type(size).__name__}")
        if not 1 <= size <= MAX_LENGTH:
            raise ValueError(f"{name} must lie between 1 and {MAX_LENGTH}, got {size}")


def _is_recording(x: Tensor) -> bool:
    return torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())
