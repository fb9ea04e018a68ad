"""Asserts what a call's lengths, offsets, pages and scales must hold, in one launch.

The rules are those of attnfuse_core/values.py. Triton keeps assertions only with `debug=True`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnfuse_triton.kernels.records import SideLayout, unsealed
from attnfuse_triton.kernels.sequences import clamp

_LARGEST_FLOAT = tl.constexpr(3.4028234663852886e38)


class Contents(NamedTuple):
    batch: int  # sealed
    queries: SideLayout
    keys: SideLayout
    descale: tl.tensor | None


@triton.jit
def every(holds: tl.tensor) -> tl.tensor:
    return tl.min(holds.to(tl.int32)) != 0


@triton.jit
def require(holds: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    """Asserts a scalar, so that a failure prints one line, and not one for each element."""
    tl.device_assert(holds, RULE)
    return holds


@triton.jit
def tokens_of(side: SideLayout, b: tl.tensor, real: tl.tensor) -> tl.tensor:
    """The token counts of sequences b, clamped in case the lengths or offsets are invalid."""
    count = tl.where(real, unsealed(side.longest), 0).to(tl.int64)
    if side.offsets is not None:
        start = clamp(tl.load(side.offsets + b, real, 0).to(tl.int64), 0, unsealed(side.tokens))
        end = clamp(tl.load(side.offsets + b + 1, real, 0), start, unsealed(side.tokens))
        count = tl.minimum(end - start, count)
    if side.lens is not None:
        count = clamp(tl.load(side.lens + b, real, 0), 0, count)
    return count


@triton.jit
def _check_side(
    side: SideLayout, batch: tl.tensor, b: tl.tensor, OFFSETS: tl.constexpr, LENS: tl.constexpr
) -> tl.tensor:
    real, room = b < batch, unsealed(side.longest)
    valid = tl.full((), True, tl.int1)
    if side.offsets is not None:
        start = tl.load(side.offsets + b, real, 0).to(tl.int64)
        end = tl.load(side.offsets + b + 1, real, 0).to(tl.int64)
        inside = (tl.load(side.offsets) == 0) & (
            tl.load(side.offsets + batch) <= unsealed(side.tokens)
        )
        valid = require(inside & every((start <= end) & (end - start <= room)), OFFSETS)
        room = end - start
    if side.lens is not None:
        lens = tl.load(side.lens + b, real, 0)
        valid &= require(every((lens >= 0) & (lens <= room)), LENS)
    return valid


@triton.jit
def check_sequences(call: Contents, b: tl.tensor) -> tl.tensor:
    """Checks the lengths, offsets and scales of sequences b. Some of b may be past the batch."""
    valid = _check_side(
        call.queries,
        unsealed(call.batch),
        b,
        "cu_seqlens_q must start at 0, rise by 0 to max_seqlen_q, and end within the tokens",
        "q_lens must lie between 0 and the room of each sequence",
    )
    valid &= _check_side(
        call.keys,
        unsealed(call.batch),
        b,
        "cu_seqlens_kv must start at 0, rise by 0 to max_seqlen_kv, and end within the tokens",
        "kv_lens must lie between 0 and the room of each sequence",
    )
    if call.descale is not None:
        which = tl.arange(0, 4)
        scales = tl.load(call.descale + which, which < 3, 1.0)
        holds = every((scales > 0) & (scales <= _LARGEST_FLOAT))
        valid &= require(holds, "descale must hold positive, finite scales")
    return valid


@triton.jit
def check_contents(
    call: Contents,
    table: tl.tensor,
    width: tl.tensor,
    pool: tl.tensor,
    page_size: tl.tensor,
    left: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes `ROWS` sequences. The table may be None, and its sizes are sealed.

    `left` is the problem's `look_back`, and is sealed too.
    """
    b = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    check_sequences(call, b)
    if table is not None:
        width, page_size = unsealed(width), unsealed(page_size)
        lens = tl.load(call.keys.lens + b, b < unsealed(call.batch), 0).to(tl.int64)
        held = tl.minimum((lens + page_size - 1) // page_size, width)
        behind = tl.zeros_like(held)
        if left is not None:
            queries = tokens_of(call.queries, b, b < unsealed(call.batch))
            behind = (lens - queries - unsealed(left)) // page_size
        named = tl.full((ROWS, COLUMNS), True, tl.int1)
        for first in range(0, tl.max(held), COLUMNS):
            column = first + tl.arange(0, COLUMNS)[None, :]
            reached = column < held[:, None]
            pages = tl.load(table + b[:, None] * width + column, reached, 0)
            least = tl.where(column < behind[:, None], -1, 0)
            named &= ~reached | ((pages >= least) & (pages < unsealed(pool)))
        require(every(named), "page_table must name pages of the pool as far as kv_lens reach")
