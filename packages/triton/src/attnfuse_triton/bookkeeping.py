"""An `attnfuse_core.bookkeeping.Bookkeeper`: one launch checks a call, and three append."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfuse_core import Problem, Tensors
from attnfuse_core.problem import PADDING_TILE
from attnfuse_core.runs import ceil_div
from attnfuse_core.store import Store
from attnfuse_core.values import look_back
from attnfuse_triton import direct
from attnfuse_triton.arguments import tokens
from attnfuse_triton.direct import Launch
from attnfuse_triton.kernels import append, contents, placement
from attnfuse_triton.kernels.contents import Contents
from attnfuse_triton.kernels.placement import Cache, Placed
from attnfuse_triton.kernels.records import SideLayout, sealed
from attnfuse_triton.tape import Tape

# `debug` keeps a kernel's assertions. It would also check every integer sum for overflow.
_ASSERTING = {"debug": True, "sanitize_overflow": False}
_CHECKED_ROWS, _CHECKED_COLUMNS = 16, 128
_MAX_WRITERS = 256  # programs for one head of one sequence


class _Sizes(NamedTuple):
    """All that the checks need to know of a call, besides its `_indices`."""

    batch: int
    q_len: int
    q_tokens: int
    kv_len: int
    kv_tokens: int

    @classmethod
    def of(cls, problem: Problem, tensors: Tensors) -> "_Sizes":
        q, k = tensors[:2]
        return cls(problem.batch, problem.q_len, q.shape[0], problem.kv_len, k.shape[0])

    def contents(self, *indices: Any) -> Contents:
        q_lens, q_offsets, kv_lens, kv_offsets, descale = indices
        batch, q_len, q_tokens, kv_len, kv_tokens = map(sealed, self)
        queries = SideLayout(q_len, q_tokens, q_lens, q_offsets)
        return Contents(batch, queries, SideLayout(kv_len, kv_tokens, kv_lens, kv_offsets), descale)


def _indices(x: Tensors) -> list[Tensor | None]:
    return _dense(x.q_lens, x.cu_seqlens_q, x.kv_lens, x.cu_seqlens_kv, x.descale)


def _dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else x.contiguous() for x in tensors]


def check_contents(problem: Problem, tensors: Tensors) -> None:
    constants = _Sizes.of(problem, tensors), problem.page_size or 0, look_back(problem)
    operands = _dense(tensors.page_table) + _indices(tensors)
    direct.run(problem.device, _plan_check, constants, operands)


def _plan_check(
    constants: tuple[_Sizes, int, int | None], table: Any, *indices: Any
) -> list[Launch]:
    sizes, page_size, left = constants
    paging = map(sealed, (0 if table is None else table.shape[1], sizes.kv_tokens, page_size))
    window = None if left is None or table is None else sealed(left)
    arguments = (sizes.contents(*indices), table, *paging, window, _CHECKED_ROWS, _CHECKED_COLUMNS)
    grid = (ceil_div(sizes.batch, _CHECKED_ROWS) or 1,)
    return [Launch(contents.check_contents, grid, arguments, _ASSERTING)]


class _CacheSizes(NamedTuple):
    """The sizes of a cache that its tensors' shapes don't give."""

    max_len: int
    page_size: int | None
    pool: int
    window: int
    max_rollback: int

    def cache(self, lengths: Any, table: Any, dropped: Any) -> Cache:
        width = 0 if table is None else table.shape[1]
        room = self.max_len if self.page_size is None else min(self.max_len, width * self.page_size)
        reach = min(self.window + self.max_rollback, room)
        counts = lengths.shape[0], room, width, self.pool, self.page_size or 0, self.window, reach
        return Cache(lengths, table, dropped, *map(sealed, counts))


class KernelAppend:
    """An `attnfuse_core.bookkeeping.Append`."""

    longest, is_even = None, False

    def __init__(
        self, cache: Store, slots: Tensor | None, step: Problem, new: Tensors, limit: int
    ) -> None:
        self._cache, self._step, self._new = cache, step, new
        lengths, table, (pages, _, page_size, _) = cache.lengths, cache.table, cache.keys.shape
        if not all(x is None or x.is_contiguous() for x in (lengths, table, cache.dropped)):
            raise ValueError("the cache's lengths and table must be contiguous")
        size, window = None if table is None else page_size, cache.window or 0
        self._room = _CacheSizes(cache.max_len, size, pages - 1, window, cache.max_rollback)
        self._table: Tensor | None = None
        # A sequence that has queries but adds no token may share its last page with a longer one,
        # so the rest of that page can't be cleared.
        self.can_clear = table is None or (
            new.q_lens is new.kv_lens and new.cu_seqlens_q is new.cu_seqlens_kv and step.kv_len > 0
        )

        self.ends = self._integers(step.batch)
        self.key_centers = None
        if (centers := cache.key_centers) is not None:
            self.key_centers = centers.new_empty(step.batch, *centers.shape[1:])
        fresh = scratch = None
        if table is not None:
            fresh = self._integers(min(step.batch * (ceil_div(step.kv_len, page_size) + 1), pages))
        if table is not None or slots is not None:
            scratch = lengths.new_empty(max(len(lengths), pages))
        entries = self._integers(step.batch * placement.ENTRY_SIZE.value)
        self._state = [lengths, table, cache.dropped, entries, self.ends, fresh]
        self._indices = _indices(new)
        operands = [*self._state, scratch, *_dense(slots), *self._indices]
        constants = self._room, _Sizes.of(step, new), limit, step.align
        direct.run(step.device, _plan_place, constants, operands)

    def page_table(self, span: int) -> Tensor:
        size = self._room.page_size
        self._table = self._integers(self._step.batch, 1 if size is None else ceil_div(span, size))
        return self._table

    def write(self, clear: bool) -> None:
        cache, step, new = self._cache, self._step, self._new
        data = [*map(_fp8_as_bytes, (cache.keys, cache.values, new.k, new.v))]
        constants = self._room, step.layout, step.kv_len, clear
        operands = [*self._state, self._table, self._indices[3], *data]
        operands += [cache.key_scales, cache.value_scales, cache.key_centers, self.key_centers]
        direct.run(step.device, _plan_write, constants, operands)

    def commit(self) -> None:
        direct.run(self._step.device, _plan_commit, self._room, self._state)

    def _integers(self, *shape: int) -> Tensor:
        return self._cache.lengths.new_empty(shape, dtype=torch.int32)


place = KernelAppend
new_tape = Tape


def _fp8_as_bytes(x: Tensor) -> Tensor:
    """Triton knows some FP8 dtypes only on some GPUs."""
    return x.view(torch.uint8) if x.itemsize == 1 and x.is_floating_point() else x


def _state(room: _CacheSizes, operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """The operands, with the leading ones in their two records."""
    lengths, table, dropped, entries, ends, fresh, *others = operands
    return room.cache(lengths, table, dropped), Placed(entries, ends, fresh), *others


def _plan_place(constants: tuple[_CacheSizes, _Sizes, int, str], *operands: Any) -> list[Launch]:
    room, sizes, limit, align = constants
    cache, placed, scratch, slots, *indices = _state(room, operands)
    full = "the cache is full: a sequence may hold max_len tokens"
    if limit < room.max_len:
        full = "a mask or bias must span the cached keys too"
    step = sizes.contents(*indices)
    rules = full, align == "bottom_right", room.page_size
    arguments = (cache, step, slots, sealed(limit), placed, scratch, *rules)
    return [
        Launch(placement.place, (min(sizes.batch, 1),), arguments, _ASSERTING | {"num_warps": 8})
    ]


def _plan_write(constants: tuple[_CacheSizes, str, int, bool], *operands: Any) -> list[Launch]:
    room, layout, longest, clear = constants
    cache, placed, table, offsets, keys, values, k, v, *others = _state(room, operands)
    scales, centers = others[:2], others[2:]
    heads, width = keys.shape[1], 0 if table is None else table.shape[1]
    arguments = (
        *(cache, placed),
        (tokens(keys, "bhsd"), tokens(values, "bhsd")),
        tuple(None if x is None else tokens(x, "bhsd") for x in scales),
        *(None if x is None else tokens(x, "bhd") for x in centers),
        (tokens(k, layout), tokens(v, layout)),
        *(offsets, sealed(heads), table, sealed(width)),
        *(keys.shape[3], values.shape[3], room.page_size, PADDING_TILE if clear else None),
    )
    writers = min(ceil_div(longest, append.TOKENS.value), _MAX_WRITERS) or 1
    return [Launch(append.write, (placed.ends.shape[0] * heads, writers), arguments, {})]


def _plan_commit(room: _CacheSizes, *operands: Any) -> list[Launch]:
    cache, placed = _state(room, operands)
    return [Launch(append.commit, (placed.ends.shape[0],), (cache, placed, room.page_size), {})]
