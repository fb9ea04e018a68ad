"""Writes a step's tokens where `place` put them, and later makes them count."""

import triton
import triton.language as tl

from attnfuse_core.bookkeeping import SHORT_STEP
from attnfuse_triton.kernels.blocks import rows_of
from attnfuse_triton.kernels.placement import Cache, Entry, Placed, entry_of, held_page, pages_for
from attnfuse_triton.kernels.quantize import magnitudes, quantized, scale_for
from attnfuse_triton.kernels.records import Tokens, unsealed
from attnfuse_triton.kernels.sequences import Span

TOKENS = tl.constexpr(16)
_COLUMNS = tl.constexpr(128)
_SHORT_STEP = tl.constexpr(SHORT_STEP)


@triton.jit
def _page(
    cache: Cache, placed: Placed, entry: Entry, column: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """The sequence's pages as they will be after the step."""
    is_fresh = column >= entry.kept
    fresh = tl.load(placed.fresh + entry.first_fresh + (column - entry.kept), mask & is_fresh, 0)
    return tl.where(is_fresh, fresh, held_page(cache, entry.row, column, mask & ~is_fresh))


@triton.jit
def _put(
    pool: Tokens,
    x: tl.tensor,
    head: tl.tensor,
    slot: tl.tensor,
    pages: tl.tuple,
    column: tl.tensor,
    is_old: tl.tensor,
    wanted: tl.tensor,
    PAGE: tl.constexpr,
) -> None:
    """Stores x in the first of `pages`, except for old tokens, which come from the second."""
    x = x.to(pool.data.dtype.element_ty)
    if PAGE is not None:
        olds = rows_of(pool, Span(pages[1], 0, 0), head, slot)[:, None]
        x = tl.where(is_old, tl.load(olds + column * pool.step, is_old & wanted), x)
    targets = rows_of(pool, Span(pages[0], 0, 0), head, slot)[:, None]
    tl.store(targets + column * pool.step, x, wanted)


@triton.jit
def _fill(
    pool: Tokens,
    scales: Tokens,
    new: Tokens,
    sources: Span,
    entry: Entry,
    head: tl.tensor,
    position: tl.tensor,
    wanted: tl.tensor,
    pages: tl.tuple,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """Some tokens of one head: old ones that move, then new ones, and then zeros."""
    slot = position if PAGE is None else position % PAGE
    news = rows_of(new, sources, head, position - entry.start)[:, None]
    is_old, wanted = (position < entry.start)[:, None], wanted[:, None]
    is_new = ~is_old & (position < entry.end)[:, None]
    columns = tl.arange(0, _COLUMNS).to(tl.int64)[None, :]
    if scales is not None:
        largest = tl.zeros((TOKENS, 1), tl.int32)
        for first in tl.static_range(0, DIM, _COLUMNS):
            x = tl.load(news + (first + columns) * new.step, is_new & (first + columns < DIM), 0.0)
            largest = tl.maximum(largest, tl.max(magnitudes(x), 1, keep_dims=True))
        scale = scale_for(largest, pool.data.dtype.element_ty)
        _put(scales, scale, head, slot, pages, tl.zeros((1, 1), tl.int64), is_old, wanted, PAGE)
    for first in tl.static_range(0, DIM, _COLUMNS):
        column = first + columns
        x = tl.load(news + column * new.step, is_new & (column < DIM), 0.0)
        if scales is not None:
            x = quantized(x, scale, pool.data.dtype.element_ty)
        _put(pool, x, head, slot, pages, column, is_old, wanted & (column < DIM), PAGE)


@triton.jit
def _write_table(
    cache: Cache,
    placed: Placed,
    entry: Entry,
    row: tl.tensor,
    width: tl.tensor,
    PAGE: tl.constexpr,
) -> None:
    """Past the sequence's end it repeats the last page. Any other might be another's NaN."""
    if PAGE is None:
        tl.store(row, entry.row)
    else:
        last = pages_for(entry.end, PAGE) - 1
        for first in range(0, width, 4 * _COLUMNS):
            column = first + tl.arange(0, 4 * _COLUMNS)
            inside = column < width
            page = _page(cache, placed, entry, tl.minimum(column, last), inside & (last >= 0))
            tl.store(row + column, page, inside)


@triton.jit
def write(
    cache: Cache,
    placed: Placed,
    pools: tl.tuple,
    scales: tl.tuple,
    new: tl.tuple,
    offsets: tl.tensor,
    heads: tl.tensor,
    table: tl.tensor,
    width: tl.tensor,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    CLEARED_TILE: tl.constexpr,
) -> None:
    """The grid is (sequence and head, any number of programs that share its tokens).

    `pools`, `scales` and `new` are pairs, for keys and for values, and scales may be None. With
    `CLEARED_TILE`, zeros follow a sequence to the next multiple of that. `table`, if not None, gets
    the step's page table.
    """
    b, head = tl.program_id(0) // unsealed(heads), tl.program_id(0) % unsealed(heads)
    entry = entry_of(placed, b)
    first, last, room = entry.start, entry.end, unsealed(cache.room)
    if PAGE is not None:
        first = tl.minimum(first, entry.kept * PAGE)
        # Unless it adds a token, the rest of its last page may be another sequence's.
        room = tl.where(entry.end > entry.start, pages_for(entry.end, PAGE) * PAGE, entry.end)
    if CLEARED_TILE is not None:
        last = tl.minimum(pages_for(last, CLEARED_TILE) * CLEARED_TILE, room)
    sources = Span(b, 0, 0) if offsets is None else Span(0, tl.load(offsets + b), 0)

    for begin in range(first + tl.program_id(1) * TOKENS, last, tl.num_programs(1) * TOKENS):
        position = begin + tl.arange(0, TOKENS)
        wanted = position < last
        if PAGE is None:
            pages = (entry.row, entry.row)
        else:
            column = position // PAGE
            old_page = held_page(cache, entry.row, column, position < entry.start)
            pages = (_page(cache, placed, entry, column, wanted), old_page)
        where = (sources, entry, head, position, wanted, pages)
        _fill(pools[0], scales[0], new[0], *where, K_DIM, PAGE)
        _fill(pools[1], scales[1], new[1], *where, V_DIM, PAGE)

    if table is not None:  # noqa: SIM102 (Triton must see the first test alone.)
        if (head == 0) & (tl.program_id(1) == 0):
            row = table + b.to(tl.int64) * unsealed(width)
            _write_table(cache, placed, entry, row, unsealed(width), PAGE)


@triton.jit
def commit(cache: Cache, placed: Placed, PAGE: tl.constexpr) -> None:
    """A program for each sequence. A window drops pages as in attnfuse_ops/cache/window.py."""
    entry = entry_of(placed, tl.program_id(0))
    grows, length = entry.end > entry.start, entry.end.to(tl.int64)
    changed, gone = entry.kept, 0
    if cache.dropped is not None:
        anchor = tl.where(entry.end - entry.start <= _SHORT_STEP, entry.start, entry.end)
        gone = tl.where(grows, tl.maximum(anchor - unsealed(cache.reach), 0) // PAGE, 0)
        gone = gone.to(tl.int32)
        changed = tl.where(gone > 0, gone, changed)
        dropped = tl.load(cache.dropped + entry.row)
        front = dropped - dropped % PAGE
        length += front
        tl.debug_barrier()  # Every thread reads what one of them then writes.
        tl.store(cache.dropped + entry.row, tl.maximum(dropped, front + gone * PAGE), grows)
    tl.store(cache.lengths + entry.row, length, grows)
    if PAGE is not None:
        row = cache.table + entry.row.to(tl.int64) * unsealed(cache.width)
        for first in range(changed, pages_for(entry.end, PAGE), _COLUMNS):
            column = first + tl.arange(0, _COLUMNS)
            held = column < pages_for(entry.end, PAGE)
            page = _page(cache, placed, entry, column, held)
            if cache.dropped is not None:
                tl.debug_barrier()  # The entries move left, over those just read.
            tl.store(row + (column - gone), page, held)
