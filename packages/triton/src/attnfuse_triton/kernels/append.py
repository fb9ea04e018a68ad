"""Writes a step's tokens where `place` put them, and later commits the new lengths."""

import triton
import triton.language as tl

from attnfuse_core.bookkeeping import FIRST_CENTER_TOKEN, SHORT_STEP
from attnfuse_triton.kernels.blocks import rows_of
from attnfuse_triton.kernels.placement import (
    Cache,
    Placed,
    StepEntry,
    entry_of,
    held_page,
    pages_for,
)
from attnfuse_triton.kernels.quantize import (
    better_scale,
    magnitudes,
    quantized,
    scale_for,
    zero_unless_finite,
)
from attnfuse_triton.kernels.records import Tokens, unsealed
from attnfuse_triton.kernels.sequences import Span

TOKENS = tl.constexpr(16)
_COLUMNS = tl.constexpr(128)
_SHORT_STEP = tl.constexpr(SHORT_STEP)
_FIRST_CENTER_TOKEN = tl.constexpr(FIRST_CENTER_TOKEN)


@triton.jit
def _page(
    cache: Cache, placed: Placed, entry: StepEntry, column: tl.tensor, mask: tl.tensor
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
def _begins(entry: StepEntry) -> tl.tensor:
    """Whether the sequence was empty, and gets tokens."""
    return (entry.start == 0) & (entry.end > 0)


@triton.jit
def _sample(
    new: Tokens,
    sources: Span,
    entry: StepEntry,
    head: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    NTH: tl.constexpr,
) -> tl.tensor:
    """One of the three keys that a new center is the median of."""
    row = rows_of(new, sources, head, tl.minimum(entry.end - 1, _FIRST_CENTER_TOKEN + NTH))
    return zero_unless_finite(tl.load(row + column * new.step, mask, 0.0))


@triton.jit
def _center(
    centers: Tokens,
    new: Tokens,
    sources: Span,
    entry: StepEntry,
    head: tl.tensor,
    column: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Some columns of the key center. Each program computes a new one itself, so none waits."""
    begins, inside = _begins(entry), column < DIM
    old = rows_of(centers, Span(entry.row, 0, 0), head, 0) + column * centers.step
    where = (new, sources, entry, head, column, inside & begins)
    a, b, c = _sample(*where, 0), _sample(*where, 1), _sample(*where, 2)
    median = tl.minimum(tl.maximum(c, tl.minimum(a, b)), tl.maximum(a, b))
    return tl.where(begins, median, tl.load(old, inside & ~begins, 0.0))


@triton.jit
def _write_center(
    centers: Tokens,
    of_step: Tokens,
    new: Tokens,
    sources: Span,
    entry: StepEntry,
    b: tl.tensor,
    head: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Writing an empty sequence's center is safe before commit: nothing reads it until then."""
    kept = rows_of(centers, Span(entry.row, 0, 0), head, 0)
    handed_on = rows_of(of_step, Span(b, 0, 0), head, 0)
    for first in tl.static_range(0, DIM, _COLUMNS):
        column = first + tl.arange(0, _COLUMNS).to(tl.int64)
        center = _center(centers, new, sources, entry, head, column, DIM)
        tl.store(kept + column * centers.step, center, (column < DIM) & _begins(entry))
        tl.store(handed_on + column * of_step.step, center, column < DIM)


@triton.jit
def _fill(
    pool: Tokens,
    scales: Tokens,
    centers: Tokens,
    new: Tokens,
    sources: Span,
    entry: StepEntry,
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
        largest, furthest = tl.zeros((TOKENS, 1), tl.int32), tl.zeros((TOKENS, 1), tl.int32)
        for first in tl.static_range(0, DIM, _COLUMNS):
            column = first + columns
            x = tl.load(news + column * new.step, is_new & (column < DIM), 0.0).to(tl.float32)
            largest = tl.maximum(largest, tl.max(magnitudes(x), 1, keep_dims=True))
            if centers is not None:
                x -= _center(centers, new, sources, entry, head, column, DIM)
                furthest = tl.maximum(furthest, tl.max(magnitudes(x), 1, keep_dims=True))
        scale = scale_for(largest, pool.data.dtype.element_ty)
        if centers is not None:
            scale = better_scale(scale, scale_for(furthest, pool.data.dtype.element_ty))
        _put(scales, scale, head, slot, pages, tl.zeros((1, 1), tl.int64), is_old, wanted, PAGE)
    for first in tl.static_range(0, DIM, _COLUMNS):
        column = first + columns
        x = tl.load(news + column * new.step, is_new & (column < DIM), 0.0)
        if centers is not None:
            center = _center(centers, new, sources, entry, head, column, DIM)
            x = x.to(tl.float32) - tl.where(scale < 0, center, 0.0)
        if scales is not None:
            x = quantized(x, scale, pool.data.dtype.element_ty)
        _put(pool, x, head, slot, pages, column, is_old, wanted & (column < DIM), PAGE)


@triton.jit
def _write_table(
    cache: Cache,
    placed: Placed,
    entry: StepEntry,
    row: tl.tensor,
    width: tl.tensor,
    PAGE: tl.constexpr,
) -> None:
    """Past the sequence's end it repeats the last page, since any other page might hold NaN."""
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
    centers: Tokens,
    step_centers: Tokens,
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
    the step's page table, and `step_centers` its sequences' rows of the cache's `centers`.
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
        _fill(pools[0], scales[0], centers, new[0], *where, K_DIM, PAGE)
        _fill(pools[1], scales[1], None, new[1], *where, V_DIM, PAGE)

    if centers is not None:  # noqa: SIM102 (Triton must see the first test alone.)
        if tl.program_id(1) == 0:
            _write_center(centers, step_centers, new[0], sources, entry, b, head, K_DIM)
    if table is not None:  # noqa: SIM102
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
