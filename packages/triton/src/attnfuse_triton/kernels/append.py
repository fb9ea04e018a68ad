"""Writes a step's tokens where `place` put them, and later makes them count."""

import triton
import triton.language as tl

from attnfuse_triton.kernels.blocks import rows_of
from attnfuse_triton.kernels.placement import Cache, Entry, Placed, entry_of, held_page, pages_for
from attnfuse_triton.kernels.records import Tokens, unsealed
from attnfuse_triton.kernels.sequences import Span

TOKENS = tl.constexpr(16)
_COLUMNS = tl.constexpr(128)


@triton.jit
def _page(
    cache: Cache, placed: Placed, entry: Entry, column: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """The sequence's pages as they will be after the step."""
    is_fresh = column >= entry.kept
    fresh = tl.load(placed.fresh + entry.first_fresh + (column - entry.kept), mask & is_fresh, 0)
    return tl.where(is_fresh, fresh, held_page(cache, entry.row, column, mask & ~is_fresh))


@triton.jit
def _fill(
    pool: Tokens,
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
    targets = rows_of(pool, Span(pages[0], 0, 0), head, slot)[:, None]
    news = rows_of(new, sources, head, position - entry.start)[:, None]
    is_old = (position < entry.start)[:, None]
    is_new = ~is_old & (position < entry.end)[:, None]
    for first in tl.static_range(0, DIM, _COLUMNS):
        column = first + tl.arange(0, _COLUMNS).to(tl.int64)[None, :]
        x = tl.load(news + column * new.step, is_new & (column < DIM), 0.0)
        if PAGE is not None:
            olds = rows_of(pool, Span(pages[1], 0, 0), head, slot)[:, None]
            old = tl.load(olds + column * pool.step, is_old & (column < DIM), 0.0)
            x = tl.where(is_old, old, x)
        tl.store(targets + column * pool.step, x, wanted[:, None] & (column < DIM))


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

    `pools` and `new` are pairs, for keys and for values. With `CLEARED_TILE`, zeros follow
    a sequence to the next multiple of that. `table`, if not None, gets the step's page table.
    """
    b, head = tl.program_id(0) // unsealed(heads), tl.program_id(0) % unsealed(heads)
    entry = entry_of(placed, b)
    first, last, room = entry.start, entry.end, unsealed(cache.max_len)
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
        _fill(pools[0], new[0], sources, entry, head, position, wanted, pages, K_DIM, PAGE)
        _fill(pools[1], new[1], sources, entry, head, position, wanted, pages, V_DIM, PAGE)

    if table is not None:  # noqa: SIM102 (Triton must see the first test alone.)
        if (head == 0) & (tl.program_id(1) == 0):
            row = table + b.to(tl.int64) * unsealed(width)
            _write_table(cache, placed, entry, row, unsealed(width), PAGE)


@triton.jit
def commit(cache: Cache, placed: Placed, PAGE: tl.constexpr) -> None:
    """A program for each sequence."""
    entry = entry_of(placed, tl.program_id(0))
    tl.store(cache.lengths + entry.row, entry.end, entry.end > entry.start)
    if PAGE is not None:
        row = cache.table + entry.row.to(tl.int64) * unsealed(cache.width)
        for first in range(entry.kept, pages_for(entry.end, PAGE), _COLUMNS):
            column = first + tl.arange(0, _COLUMNS)
            held = column < pages_for(entry.end, PAGE)
            tl.store(row + column, _page(cache, placed, entry, column, held), held)
