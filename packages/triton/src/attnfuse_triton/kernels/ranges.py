"""Which tiles a program visits, and which of those need masks.

A program owns a run of queries and walks over tiles of keys, or the other way round. Tiles that the
band or the length cuts through are edges. Those between them, the interior, are wholly visible.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnfuse_triton.kernels.records import KernelInputs
from attnfuse_triton.kernels.sequences import Sequence, clamp


class Walk(NamedTuple):
    """Tile numbers, in rising order. Each end is exclusive."""

    begin: tl.tensor
    interior_begin: tl.tensor
    interior_end: tl.tensor
    end: tl.tensor


@triton.jit
def _walk(
    first: tl.tensor,
    last: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    length: tl.tensor,
    TILE: tl.constexpr,
) -> Walk:
    """For diagonals `first` to `last`, each of which sees `before` back and `after` ahead."""
    some_begin, all_begin, all_end, some_end = 0, 0, length, length
    if before is not None:
        some_begin = clamp(first - before, 0, length)
        all_begin = clamp(last - before, 0, length)
    if after is not None:
        all_end = clamp(first + after + 1, 0, length)
        some_end = clamp(last + after + 1, 0, length)
    begin = some_begin // TILE
    end = tl.where(some_begin < some_end, (some_end + (TILE - 1)) // TILE, begin)
    return within(Walk(begin, (all_begin + (TILE - 1)) // TILE, all_end // TILE, end), begin, end)


@triton.jit
def within(walk: Walk, begin: tl.tensor, end: tl.tensor) -> Walk:
    """The walk with other ends, and what then remains of its interior."""
    interior_begin = clamp(walk.interior_begin, begin, end)
    return Walk(begin, interior_begin, clamp(walk.interior_end, interior_begin, end), end)


@triton.jit
def keys_seen_by(
    call: KernelInputs, sequence: Sequence, first: tl.tensor, last: tl.tensor, TILE: tl.constexpr
) -> Walk:
    """The tiles of keys that queries `first` to `last` see."""
    last = tl.minimum(last, sequence.queries.length - 1) + sequence.diagonal
    first += sequence.diagonal
    return _walk(first, last, call.left, call.right, sequence.keys.length, TILE)


@triton.jit
def queries_that_see(
    call: KernelInputs, sequence: Sequence, first: tl.tensor, last: tl.tensor, TILE: tl.constexpr
) -> Walk:
    """The tiles of queries that see keys `first` to `last`."""
    last = tl.minimum(last, sequence.keys.length - 1) - sequence.diagonal
    first -= sequence.diagonal
    return _walk(first, last, call.right, call.left, sequence.queries.length, TILE)


@triton.jit
def _reaches(
    diagonal: tl.tensor, other: tl.tensor, before: tl.tensor, after: tl.tensor, length: tl.tensor
) -> tl.tensor:
    end = length if after is None else tl.minimum(diagonal + after + 1, length)
    return other < end if before is None else (other < end) & (other >= diagonal - before)


@triton.jit
def visible(call: KernelInputs, sequence: Sequence, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """The mask of an edge. Its rows are the owned side, whose padding the program must discard."""
    if i.shape[1] == 1:
        mask = _reaches(i + sequence.diagonal, j, call.left, call.right, sequence.keys.length)
    else:
        mask = _reaches(j - sequence.diagonal, i, call.right, call.left, sequence.queries.length)
    return mask


@triton.jit
def share_of(walk: Walk, share: tl.tensor, shares: tl.tensor) -> Walk:
    """One of several equal runs of a walk."""
    size = (walk.end - walk.begin + shares - 1) // shares
    begin = tl.minimum(walk.begin + share * size, walk.end)
    return within(walk, begin, tl.minimum(begin + size, walk.end))


@triton.jit
def steps(walk: Walk, EDGE: tl.constexpr) -> tl.tensor:
    """How many tiles the edges have, or the interior."""
    interior = walk.interior_end - walk.interior_begin
    return walk.end - walk.begin - interior if EDGE else interior


@triton.jit
def tile_at(walk: Walk, step: tl.tensor, EDGE: tl.constexpr) -> tl.tensor:
    """Both edges count as one run, so that a kernel has two loops rather than three."""
    if EDGE:
        tile = walk.begin + step
        tile += tl.where(tile < walk.interior_begin, 0, walk.interior_end - walk.interior_begin)
    else:
        tile = walk.interior_begin + step
    return tile
