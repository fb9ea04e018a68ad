"""`KVCache`: it owns the tensors, and checks the arguments of all that is done to them."""

import copy
import operator
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Parameter

from attnfuse_core import UnsupportedError
from attnfuse_core.call import INTEGERS, QUANTIZED
from attnfuse_core.contents import is_traced, require
from attnfuse_core.store import BUFFERS, Store, pages_for
from attnfuse_core.validation import MAX_LENGTH
from attnfuse_ops.cache import edits, headroom, pages, reading, saving
from attnfuse_ops.cache.long_step import pages_needed
from attnfuse_ops.cache.storage import can_store, check_storage
from attnfuse_ops.cache.torch_append import rows_of
from attnfuse_ops.cache.turns import in_turn
from attnfuse_ops.cache.window import default_page_size, most_tokens
from attnfuse_ops.cache.writes import Writes, write_together
from attnfuse_ops.runtime.plans import check_memory
from attnfuse_ops.torch_private import (
    ConvertingModule,
    buffers_of,
    mark_static_address,
    state_with_buffers,
)

Integers = int | Sequence[int] | Tensor
Device = torch.device | str | int

_LABELS = [f"the cache's {name}" for name in BUFFERS]


class KVCache(ConvertingModule):
    """One layer's keys and values. `attention(q, k, v, cache=cache)` appends to it.

    All of its state is in buffers that are only ever changed in place, so compiled code, exported
    modules and CUDA graphs can hold on to it. They stay out of a model's state dict.

    Threads may share it, and a call that is interrupted happens completely or not at all. Methods
    take slots, indices and counts as ints, sequences or tensors.

    Args:
        batch: How many sequences it holds. Their numbers are called slots.
        max_len: How many tokens each may reach.
        kv_heads, head_dim: The number of heads and the head dim of k.
        v_head_dim: The head dim of v; by default `head_dim`.
        dtype: The dtype of q, k and v.
        page_size: Tokens in a page. With it, sequences draw pages from one pool as they grow.
        num_pages: Pages in that pool; by default enough for every sequence to reach `max_len`.
        storage: A narrower dtype in which to keep keys and values: int8 or float8_e4m3fn, or under
            float32 also bfloat16 or float16.
        window: The left bound of the widest window that calls will pass. Older tokens are
            dropped, so memory does not grow with `max_len`.
        max_rollback: How many more tokens a window keeps, so that a sequence can go back that far.

    Attributes:
        lengths: [batch] int64, the tokens that each sequence has been given.
        dropped: With a window, [batch] int64: how many of those it no longer holds.
    """

    keys: Tensor
    values: Tensor
    lengths: Tensor
    table: Tensor | None
    key_scales: Tensor | None
    value_scales: Tensor | None
    dropped: Tensor | None
    key_centers: Tensor | None
    # A cache that was pickled before it had these finds them here.
    window: int | None = None
    max_rollback: int = 0
    _dtype: torch.dtype | None = None  # if it was given a storage
    _storage: torch.dtype | None = None  # that storage, once a cast may have set it aside

    def __init__(
        self,
        batch: int,
        max_len: int,
        kv_heads: int,
        head_dim: int,
        *,
        v_head_dim: int | None = None,
        dtype: torch.dtype,
        device: Device = "cpu",
        page_size: int | None = None,
        num_pages: int | None = None,
        storage: torch.dtype | None = None,
        window: int | None = None,
        max_rollback: int = 0,
    ) -> None:
        super().__init__()
        v_head_dim = head_dim if v_head_dim is None else v_head_dim
        _check_sizes(1, batch=batch, max_len=max_len, kv_heads=kv_heads, head_dim=head_dim)
        _check_sizes(1, v_head_dim=v_head_dim)
        _check_sizes(0, window=0 if window is None else window, max_rollback=max_rollback)
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise TypeError(f"dtype must be a floating-point torch.dtype, got {dtype!r}")
        if storage is not None and storage != dtype:
            check_storage(dtype, storage)
            self._dtype = dtype
        if page_size is not None:
            _check_sizes(1, page_size=page_size)
        elif num_pages is not None:
            raise ValueError(f"num_pages={num_pages} needs a page_size, got None")
        if window is None and max_rollback:
            raise ValueError(f"max_rollback={max_rollback} needs a window, got None")

        size, room = page_size, max_len
        if window is not None:
            size = page_size or default_page_size(window)
            room = min(max_len, most_tokens(window + max_rollback, size))
        if size is None:
            pool = (batch, kv_heads, max_len + 1)
        else:
            num_pages = batch * pages_for(room, size) if num_pages is None else num_pages
            _check_sizes(1, num_pages=num_pages)
            pool = (num_pages + 1, kv_heads, size)
        self.batch, self.max_len = batch, max_len
        self.page_size, self.num_pages = page_size, page_size and num_pages
        self.window, self.max_rollback = window, max_rollback

        for name in BUFFERS:
            self.register_buffer(name, None, persistent=False)
        self._allocate("keys", (*pool, head_dim), storage or dtype, device)
        self._allocate("values", (*pool, v_head_dim), storage or dtype, device)
        self._allocate("lengths", (batch,), torch.int64, device)
        if size is not None:
            self._allocate("table", (batch, pages_for(room, size)), torch.int64, device)
        if window is not None:
            self._allocate("dropped", (batch,), torch.int64, device)
        if self._dtype is not None and storage in QUANTIZED:
            self._allocate("key_scales", (*pool, 1), torch.float32, device)
            self._allocate("value_scales", (*pool, 1), torch.float32, device)
            self._allocate_centers()

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of q, k and v, whatever the storage."""
        return self.keys.dtype if self._dtype is None else self._dtype

    def reset(self) -> None:
        """Empties every sequence."""
        store = self._checked_store()
        _change(store, lambda: edits.shortening(store, torch.zeros_like(store.lengths)))

    def free(self, slots: Integers) -> None:
        """Empties these sequences. Their pages go back to the pool."""
        store, rows = self._checked_store(), self._integers("slots", slots).flatten()
        valid = self._are_slots("slots", rows)
        named = torch.zeros_like(store.lengths).index_fill_(0, rows.clamp(0, self.batch - 1), 1)
        stays = (named == 0) | ~valid
        _change(store, lambda: edits.shortening(store, store.lengths * stays), lambda: rows)

    def rollback(self, tokens: Integers) -> None:
        """Drops the last tokens of each sequence: one count for all, or one for each."""
        store, counts = self._checked_store(), self._counts("tokens", tokens, self.batch)

        def writes() -> Writes:
            rule = "tokens must lie between 0 and each sequence's length"
            rows, _ = self._rows(None)
            valid = edits.can_end_at(store, rows, store.lengths - counts, rule, counts)
            return edits.shortening(store, store.lengths - counts * valid)

        _change(store, writes, counts.nonzero)

    def reorder(self, indices: Integers) -> None:
        """Sequence i becomes what sequence `indices[i]` was. Pages are shared, not copied."""
        given = torch.atleast_1d(self._integers("indices", indices))
        if given.shape != (self.batch,):
            raise ValueError(f"indices must have shape ({self.batch},), got {tuple(given.shape)}")
        rows = torch.arange(self.batch, device=given.device)
        self._copy(rows, given.where(self._are_slots("indices", given), rows), None)

    def fork(self, source: Integers, target: Integers, tokens: Integers | None = None) -> None:
        """Slot `target` becomes the first `tokens` of slot `source`, by default all of them.

        With pages, the two share them until one writes. There may be several targets, with one
        source and count for all, or one for each.
        """
        rows, valid = self._rows(target, name="target")
        sources = self._counts("source", source, len(rows))
        valid = valid & self._are_slots("source", sources)
        counts = None if tokens is None else self._counts("tokens", tokens, len(rows))
        self._copy(rows, sources.where(valid, rows), counts, valid)

    def accept(self, path: Integers, tokens: Integers, slots: Integers | None = None) -> None:
        """Keeps only some of each sequence's last `tokens`, such as a path of a speculative tree.

        `path` holds the indices of the kept ones, in their new order: [n] for all `slots`, or
        [B, n] with -1 after the end of a shorter path.
        """
        store, kept = self._checked_store(), torch.atleast_1d(self._integers("path", path))
        rows, valid = self._rows(slots, len(kept) if kept.dim() == 2 else None)
        if kept.dim() > 1 and kept.shape[:-1] != rows.shape:
            raise ValueError(
                f"path must have shape [n] or [{len(rows)}, n], got {tuple(kept.shape)}"
            )
        kept, counts = kept.expand(len(rows), -1), self._counts("tokens", tokens, len(rows))
        if len(rows):
            uses = (lambda: rows) if store.table is None else None
            _change(store, lambda: edits.pruning(store, rows, kept, counts, valid), uses)

    def read(self, slot: int) -> tuple[Tensor, Tensor]:
        """Copies of the keys and values that one sequence holds, [kv_heads, tokens, D].

        It waits for a GPU.
        """
        store = self._untraced_store("read")
        if not 0 <= slot < self.batch:
            raise ValueError(f"slot must lie between 0 and {self.batch - 1}, got {slot}")
        uses = torch.as_tensor(slot)
        return in_turn(store, lambda: reading.sequence(store, slot, self.dtype), lambda: uses)

    def free_pages(self) -> Tensor:
        """How many pages no sequence holds, as a 0-dim tensor."""
        store = self._paged_store("free_pages")
        return in_turn(store, lambda: pages.count_free(store), lambda: store.lengths[:0])

    def pages_needed(self, tokens: Integers, slots: Integers | None = None) -> Tensor:
        """How many pages must be free for a step that adds `tokens`, as a 0-dim tensor."""
        store, given = self._paged_store("pages_needed"), self._integers("tokens", tokens)
        rows, _ = self._rows(slots, len(given) if given.dim() else None)
        counts = self._counts("tokens", given, len(rows))
        if not len(rows):
            return counts.sum()
        return in_turn(store, lambda: pages_needed(store, rows, counts), lambda: rows)

    def save(self, slots: Integers | None = None) -> dict[str, Tensor]:
        """Copies these sequences, or all, into a versioned dict of tensors. It waits for a GPU.

        The dict holds only the tokens in use, exactly as they are stored, and shared pages once.
        A pickle of the cache holds the same.
        """
        store, (rows, _) = self._untraced_store("save"), self._rows(slots)
        return in_turn(store, lambda: saving.saved(store, rows), lambda: rows)

    def load(self, saved: Mapping[str, Tensor], slots: Integers | None = None) -> None:
        """Puts what `save` returned in these slots. By default it replaces the whole cache.

        The two caches must agree in heads, head dims and storage. All else may differ, if the
        tokens fit and none that this cache's window needs was dropped. Shared pages stay shared.
        """
        store = self._untraced_store("load")
        state = saving.checked(store, saved)
        rows, _ = self._rows(slots, count := len(state["lengths"]))
        if len(rows) != count:
            raise ValueError(f"slots must name {count} sequences, as were saved, got {len(rows)}")
        emptied = self._rows(None)[0] if slots is None else rows
        uses = (lambda: emptied) if store.table is None else None

        def writes() -> Writes:
            headroom.forget(store)
            return saving.loading(store, state, rows, emptied)

        _change(store, writes, uses)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The same as `save()`. The state dict of a model that holds the cache leaves it out."""
        is_for_a_model = bool(args) or kwargs.get("destination") is not None
        state = super().state_dict(*args, **kwargs)
        if not is_for_a_model:
            state |= {kwargs.get("prefix", "") + name: x for name, x in self.save().items()}
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """The same as `load`. An empty dict, as earlier releases saved, changes nothing."""
        if state_dict:
            if assign:
                raise ValueError("a cache's buffers change only in place, got assign=True")
            self.load(state_dict)
        return super().load_state_dict({}, strict)

    def extra_repr(self) -> str:
        _, heads, _, head_dim = self.keys.shape
        options = {"v_head_dim": self.values.shape[3], "dtype": self.dtype}
        options |= {"page_size": self.page_size, "num_pages": self.num_pages}
        options |= {"storage": self._dtype and self.keys.dtype, "window": self.window}
        options |= {"max_rollback": self.max_rollback or None}
        given = [f"{name}={x}" for name, x in options.items() if x is not None]
        return ", ".join([f"{self.batch}, {self.max_len}, {heads}, {head_dim}", *given])

    def _whole_state(self) -> dict[str, Any]:
        return super().__getstate__()  # type: ignore[no-untyped-call]

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the tokens in use, and only the shapes of the buffers."""
        state = self._whole_state()
        keys = self.keys
        if type(keys) is not Tensor or keys.is_meta or (keys.is_cpu and keys.is_shared()):
            return state
        store = self._checked_store()
        held = zip(BUFFERS, store.tensors, strict=True)
        shapes = {name: x.to("meta") for name, x in held if x is not None}
        saved = saving.saved(store, self._rows(None)[0])
        return state_with_buffers(state, shapes) | {"_saved": saved}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for name in BUFFERS:
            if name not in buffers_of(self):
                self.register_buffer(name, None, persistent=False)
        if self.key_scales is not None and self.key_centers is None:  # An older pickle
            self._allocate_centers()
        if (saved := vars(self).pop("_saved", None)) is not None:
            for name, x in zip(BUFFERS, self._store().tensors, strict=True):
                if x is not None:
                    self._allocate(name, x.shape, x.dtype, saved["lengths"].device)
            self.load(saved)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__setstate__(self._whole_state())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self._whole_state(), memo))
        return twin

    def _converter(self, convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """A new dtype is that of q, k and v. The storage stays wherever it can go with that."""
        dtype = stored = convert(self.keys.new_empty(0, dtype=self.dtype)).dtype
        if not dtype.is_floating_point:
            raise TypeError(f"a cache's dtype must be a floating-point one, got {dtype}")
        if self._dtype is not None:
            self._dtype, self._storage = dtype, self._storage or self.keys.dtype
            if self.key_scales is not None or can_store(dtype, self._storage):
                stored = self._storage
        tokens = self.keys, self.values

        def move(x: Tensor) -> Tensor:
            wanted = stored if any(x is pool for pool in tokens) else x.dtype
            trial = convert(x.new_empty(0))
            with torch.inference_mode(False):  # As in `_allocate`
                moved = convert(x) if trial.dtype == wanted else x.to(trial.device, wanted)
                if x.is_meta:  # `to_empty` would leave any number in the lengths.
                    moved.zero_()
            mark_static_address(moved)
            return moved

        return move

    def _last(self, count: int) -> tuple[Tensor, Tensor]:
        """Every sequence's last tokens, [batch, kv_heads, count, D]. Any that it lacks are 0."""
        store = self._checked_store()
        return in_turn(store, lambda: reading.last_tokens(store, count, self.dtype))

    def _copy(
        self, rows: Tensor, sources: Tensor, counts: Tensor | None, valid: Tensor | bool = True
    ) -> None:
        store = self._checked_store()

        def writes() -> Writes:
            if counts is None:
                return edits.copying(store, rows, sources, store.lengths[sources])
            rule = "tokens must lie between 0 and the length of source"
            fits = edits.can_end_at(store, sources, counts, rule, counts) & valid
            lengths = counts.where(fits, store.lengths[rows])
            return edits.copying(store, rows, sources.where(fits, rows), lengths)

        def slots_used() -> Tensor:
            return torch.stack([rows, sources])[:, (rows != sources) | (counts is not None)]

        # With pages it waits for every slot: a running step may write to a page that this shares.
        _change(store, writes, slots_used if store.table is None else None)

    def _store(self) -> Store:
        held, settings = buffers_of(self), (self.max_len, self.window, self.max_rollback, None)
        return store_of([held[name] for name in BUFFERS], settings)[0]

    def _checked_store(self) -> Store:
        store = self._store()
        check_store_memory(store)
        return store

    def _untraced_store(self, method: str) -> Store:
        """Dynamo leaves such a method out of its graph. Other tracers would keep today's sizes."""
        if not torch.compiler.is_dynamo_compiling() and is_traced():
            raise UnsupportedError(
                f"KVCache.{method} can't be traced, as its sizes depend on the tokens held: "
                "call it outside the traced code"
            )
        return self._checked_store()

    def _paged_store(self, method: str) -> Store:
        store = self._checked_store()
        if self.page_size is None:
            raise ValueError(f"{method} needs a paged cache, and this one has no page_size")
        return store

    def _allocate(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, device: Device
    ) -> None:
        with torch.inference_mode(False):  # An inference tensor is read-only outside that mode.
            buffer = torch.zeros(shape, dtype=dtype, device=device)
        if not torch.compiler.is_compiling():
            mark_static_address(buffer)
        self.register_buffer(name, buffer, persistent=False)

    def _allocate_centers(self) -> None:
        _, heads, _, head_dim = self.keys.shape
        shape = self.batch, heads, head_dim
        self._allocate("key_centers", shape, torch.float32, self.keys.device)

    def _integers(self, name: str, given: Integers) -> Tensor:
        if isinstance(given, Tensor):
            _check_own_memory({name: given})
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

    def _counts(self, name: str, given: Integers, rows: int) -> Tensor:
        """One number for each of that many rows."""
        x = self._integers(name, given)
        if x.dim() and x.shape != (rows,):
            raise ValueError(f"{name} must be an int or have shape ({rows},), got {tuple(x.shape)}")
        return x.expand(rows)

    def _rows(
        self, slots: Integers | None, first: int | None = None, name: str = "slots"
    ) -> tuple[Tensor, Tensor]:
        """Distinct slots, by default the `first` or all, and whether they are those asked for."""
        if first is not None and first > self.batch:
            raise ValueError(f"the cache has room for {self.batch} sequences, got {first}")
        given = None if slots is None else self._integers(name, slots).flatten()
        rows, valid = rows_of(self._store(), given, self.batch if first is None else first, name)
        return rows, rows.new_ones((), dtype=torch.bool) if valid is None else valid

    def _are_slots(self, name: str, x: Tensor) -> Tensor:
        rule = f"{name} must lie between 0 and {self.batch - 1}"
        return require((x >= 0) & (x < self.batch), rule, x)


# A cache's state is `tensors_in(get_buffers(cache))` and `settings_of(cache)`. These run no Python.
tensors_in = operator.itemgetter(*BUFFERS)
settings_of = operator.attrgetter("max_len", "window", "max_rollback", "_dtype")


def store_of(tensors: Sequence[Any], settings: Sequence[Any]) -> tuple[Store, torch.dtype | None]:
    """That state as a store, and the cache's dtype if it stores another."""
    max_len, window, max_rollback, dtype = settings
    fields: Any = *tensors[:4], max_len, *tensors[4:7], window, max_rollback, tensors[7]
    return Store(*fields), dtype


def check_store_memory(store: Store, slots: Tensor | None = None) -> None:
    _check_own_memory(dict(zip(_LABELS, store.tensors, strict=True)) | {"slots": slots})


def _check_own_memory(named: dict[str, Any]) -> None:
    """torch's own ops crash on some tensors whose storage was freed, as our kernels would."""
    if not torch.compiler.is_dynamo_compiling():
        # A subclass, such as a traced tensor, need have no memory of its own.
        check_memory({name: x for name, x in named.items() if type(x) in (Tensor, Parameter)})


def _change(
    store: Store, writes: Callable[[], Writes], uses: Callable[[], Tensor] | None = None
) -> None:
    in_turn(store, lambda: write_together(writes()), uses)


def _check_sizes(least: int, **sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or isinstance(size, bool):
            raise TypeError(f"{name} must be an int, got {type(size).__name__}")
        if not least <= size <= MAX_LENGTH:
            raise ValueError(f"{name} must lie between {least} and {MAX_LENGTH}, got {size}")
