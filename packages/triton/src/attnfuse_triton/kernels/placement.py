"""Works out where a step's new tokens go in a cache. It changes nothing in the cache.

It follows the rules of attnfuse_ops/cache/pages.py, and hands out the same pages. Any page may be
held by any sequence, so this is one program, with barriers between its passes.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnfuse_triton.kernels.contents import Contents, check_sequences, every, require, tokens_of
from attnfuse_triton.kernels.records import unsealed
from attnfuse_triton.kernels.sequences import clamp

# How many numbers `Placed.entries` has for each sequence: the first fields of a `StepEntry`.
ENTRY_SIZE = tl.constexpr(4)
_BLOCK = tl.constexpr(256)
_ROWS, _COLUMNS = tl.constexpr(16), tl.constexpr(128)
_NOBODY = tl.constexpr(-1)


class Cache(NamedTuple):
    """All of a cache but its keys and values. The counts are sealed."""

    lengths: tl.tensor
    table: tl.tensor | None
    dropped: tl.tensor | None
    rows: int
    room: int  # how many tokens a sequence can hold
    width: int  # of the table
    pool: int  # how many pages it hands out
    page_size: int
    window: int
    reach: int  # how far back it keeps tokens


class Placed(NamedTuple):
    """What `place` leaves for the kernels after it."""

    entries: tl.tensor  # [B, ENTRY_SIZE]
    ends: tl.tensor  # [B]
    fresh: tl.tensor | None  # the free pages that the step takes, lowest first


class StepEntry(NamedTuple):
    """One sequence of the step. Its start and end leave out the pages that it had dropped."""

    row: tl.tensor
    start: tl.tensor
    kept: tl.tensor  # how many of its pages stay. It has fresh ones after those.
    first_fresh: tl.tensor  # where they begin in `Placed.fresh`
    end: tl.tensor


@triton.jit
def entry_of(placed: Placed, b: tl.tensor) -> StepEntry:
    at = placed.entries + ENTRY_SIZE * b.to(tl.int64)
    end = tl.load(placed.ends + b)
    return StepEntry(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), end)


@triton.jit
def pages_for(tokens: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    return (tokens + (PAGE - 1)) // PAGE


@triton.jit
def held_page(cache: Cache, row: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """It lies in the pool, whatever the table holds."""
    page = tl.load(cache.table + row.to(tl.int64) * unsealed(cache.width) + column, mask, 0)
    return clamp(page, 0, unsealed(cache.pool))


@triton.jit
def _front(cache: Cache, row: tl.tensor, real: tl.tensor) -> tl.tensor:
    """The position at which its first page starts."""
    front = tl.zeros_like(row)
    if cache.dropped is not None:
        dropped = tl.load(cache.dropped + row, real, 0).to(tl.int32)
        front += dropped - dropped % unsealed(cache.page_size)
    return front


@triton.jit
def _length(cache: Cache, row: tl.tensor, real: tl.tensor) -> tl.tensor:
    """How far it reaches into its pages."""
    held = tl.load(cache.lengths + row, real, 0) - _front(cache, row, real)
    return clamp(held, 0, unsealed(cache.room))


@triton.jit
def _row(cache: Cache, slots: tl.tensor, b: tl.tensor, real: tl.tensor) -> tl.tensor:
    row = b.to(tl.int64)
    if slots is not None:
        row = clamp(tl.load(slots + b, real, 0).to(tl.int64), 0, unsealed(cache.rows) - 1)
    return row


@triton.jit
def _sequences(cache: Cache, step: Contents, slots: tl.tensor, first: tl.tensor) -> tl.tuple:
    """A block of the step's sequences: their numbers, which exist, rows, starts and ends."""
    b = first + tl.arange(0, _BLOCK)
    real = b < unsealed(step.batch)
    row = _row(cache, slots, b, real)
    start = _length(cache, row, real)
    return b, real, row, start, start + tokens_of(step.keys, b, real)


@triton.jit
def _check_slots(cache: Cache, step: Contents, slots: tl.tensor, users: tl.tensor) -> tl.tensor:
    """Finds duplicate slots: each sequence writes its index to its slot, then reads it back."""
    for first in range(0, unsealed(step.batch), _BLOCK):
        b, real, row, _start, _end = _sequences(cache, step, slots, first)
        tl.store(users + row, b, real)
    tl.debug_barrier()
    valid = tl.full((), True, tl.int1)
    for first in range(0, unsealed(step.batch), _BLOCK):
        b, real, row, _start, _end = _sequences(cache, step, slots, first)
        own = (tl.load(slots + b, real, 0) == row) & (tl.load(users + row, real, 0) == b)
        valid &= every(own | ~real)
    tl.debug_barrier()
    return require(valid, "slots must be distinct, and name sequences of the cache")


@triton.jit
def _check_room(
    cache: Cache, step: Contents, slots: tl.tensor, limit: tl.tensor, FULL: tl.constexpr
) -> tl.tensor:
    valid, fits = tl.full((), True, tl.int1), tl.full((), True, tl.int1)
    for first in range(0, unsealed(step.batch), _BLOCK):
        b, real, row, start, end = _sequences(cache, step, slots, first)
        valid &= check_sequences(step, b)
        front = _front(cache, row, real)
        is_sound = tl.load(cache.lengths + row, real, 0) == front + start
        fits &= every(is_sound & (end <= unsealed(cache.room)) & (front + end <= limit))
    return valid & require(fits, FULL)


@triton.jit
def _check_window(
    cache: Cache, step: Contents, slots: tl.tensor, BOTTOM_RIGHT: tl.constexpr
) -> tl.tensor:
    """With more queries than new tokens, the first one's window could reach dropped ones."""
    valid = tl.full((), True, tl.int1)
    for first in range(0, unsealed(step.batch), _BLOCK):
        b, real, row, _start, end = _sequences(cache, step, slots, first)
        queries = tokens_of(step.queries, b, real)
        dropped = tl.load(cache.dropped + row, real, 0)
        in_view = (dropped == 0) | (queries == 0)
        if BOTTOM_RIGHT:
            in_view |= _front(cache, row, real) + end - queries - dropped >= unsealed(cache.window)
        valid &= every(in_view)
    return require(valid, "the cache has dropped the tokens that its window would need")


@triton.jit
def _rank(cache: Cache, row: tl.tensor, real: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Orders the sequences that share a page. Only the highest may write to it in place."""
    return (_front(cache, row, real) + length) * unsealed(cache.rows) + row


@triton.jit
def _find_holders(
    cache: Cache, step: Contents, slots: tl.tensor, holders: tl.tensor, PAGE: tl.constexpr
) -> tl.tensor:
    """Records, for each page that the step might write to, the highest rank that holds it.

    Those are its sequences' last pages, and the first n pages of the pool. It returns n.
    """
    reach = tl.full((), 0, tl.int64)
    for first in range(0, unsealed(cache.rows), _BLOCK):
        rows = first + tl.arange(0, _BLOCK)
        reach += tl.sum(pages_for(_length(cache, rows, rows < unsealed(cache.rows)), PAGE))
    for first in range(0, unsealed(step.batch), _BLOCK):
        _b, _real, row, start, end = _sequences(cache, step, slots, first)
        reach += tl.sum(pages_for(end, PAGE) - start // PAGE)
        is_open = start % PAGE != 0
        tl.store(holders + held_page(cache, row, start // PAGE, is_open), _NOBODY, is_open)
    reach = tl.minimum(reach, unsealed(cache.pool))
    for lowest in range(0, reach, _ROWS * _COLUMNS):
        page = lowest + tl.arange(0, _ROWS * _COLUMNS)
        tl.store(holders + page, _NOBODY, page < reach)
    tl.debug_barrier()

    for first in range(0, unsealed(cache.rows), _ROWS):
        holder = first + tl.arange(0, _ROWS)[:, None]
        exists = holder < unsealed(cache.rows)
        length = _length(cache, holder, exists)
        rank = tl.broadcast_to(_rank(cache, holder, exists, length), (_ROWS, _COLUMNS))
        for left in range(0, tl.max(pages_for(length, PAGE)), _COLUMNS):
            column = left + tl.arange(0, _COLUMNS)[None, :]
            held = column < pages_for(length, PAGE)
            tl.atomic_max(holders + held_page(cache, holder, column, held), rank, held, "relaxed")
    tl.debug_barrier()
    return reach


@triton.jit
def _claim_pages(
    cache: Cache,
    step: Contents,
    slots: tl.tensor,
    placed: Placed,
    holders: tl.tensor,
    PAGE: tl.constexpr,
) -> tl.tensor:
    """Fills in `kept`, `first_fresh` and the fresh pages. Returns whether there were enough."""
    reach = _find_holders(cache, step, slots, holders, PAGE)
    wanted = tl.full((), 0, tl.int64)
    for first in range(0, unsealed(step.batch), _BLOCK):
        b, real, row, start, end = _sequences(cache, step, slots, first)
        writes_on = (start % PAGE != 0) & (end > start)
        highest = tl.load(holders + held_page(cache, row, start // PAGE, writes_on), writes_on, 0)
        moves = writes_on & (highest > _rank(cache, row, real, start))
        kept = pages_for(start, PAGE) - moves.to(tl.int64)
        count = pages_for(end, PAGE) - kept
        at = placed.entries + ENTRY_SIZE * b.to(tl.int64)
        tl.store(at + 2, kept, real)
        tl.store(at + 3, wanted + tl.cumsum(count, 0) - count, real)
        wanted += tl.sum(count)

    found, lowest = tl.full((), 0, tl.int64), tl.full((), 0, tl.int64)
    while (found < wanted) & (lowest < reach):
        page = lowest + tl.arange(0, _ROWS * _COLUMNS)
        is_free = tl.load(holders + page, page < reach, 0) == _NOBODY
        index = found + tl.cumsum(is_free.to(tl.int32), 0) - 1
        tl.store(placed.fresh + index, page, is_free & (index < wanted))
        found += tl.sum(is_free.to(tl.int32))
        lowest += _ROWS * _COLUMNS
    tl.debug_barrier()
    return require(found >= wanted, "the cache's pool is out of pages")


@triton.jit
def place(
    cache: Cache,
    step: Contents,
    slots: tl.tensor,
    limit: tl.tensor,
    placed: Placed,
    scratch: tl.tensor,
    FULL: tl.constexpr,
    BOTTOM_RIGHT: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """`scratch` has room for a number for each row and for each page, and may hold anything.

    `FULL` is the rule that the sealed `limit` stands for. `slots` and `PAGE` may be None.
    """
    valid = _check_room(cache, step, slots, unsealed(limit), FULL)
    if slots is not None:
        valid &= _check_slots(cache, step, slots, scratch)
    if cache.dropped is not None:
        valid &= _check_window(cache, step, slots, BOTTOM_RIGHT)
    if PAGE is not None:
        valid &= _claim_pages(cache, step, slots, placed, scratch, PAGE)
    for first in range(0, unsealed(step.batch), _BLOCK):
        b, real, row, start, end = _sequences(cache, step, slots, first)
        at = placed.entries + ENTRY_SIZE * b.to(tl.int64)
        tl.store(at, row, real)
        tl.store(at + 1, start, real)
        tl.store(placed.ends + b, tl.where(valid, end, start), real)
        if PAGE is not None:
            tl.store(at + 2, pages_for(start, PAGE), real & ~valid)
