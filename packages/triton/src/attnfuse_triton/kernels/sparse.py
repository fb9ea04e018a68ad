"""A `SparseMask`: which runs of blocks a walk visits, and what is visible in its edges.

`attnfuse_core.sparse` describes the lists. A program's tile lies within one block, and its walk is
cut into that block's runs. Without a mask there is one run, which compiles to nothing.
"""

import triton
import triton.language as tl

from attnfuse_core import sparse
from attnfuse_triton.kernels.ranges import Walk, within
from attnfuse_triton.kernels.records import KernelInputs, Lists, Sparse, unsealed
from attnfuse_triton.kernels.sequences import Sequence, clamp

_BLOCK = tl.constexpr(sparse.BLOCK)
_GROUP = tl.constexpr(sparse.GROUP)
_FULL = tl.constexpr(sparse.FULL)
# The fields of a query, of a key and of a run. A list takes two: its first run and its end.
_GROUP_LIST, _BIT, _QUERY_BLOCK_LIST = map(tl.constexpr, (0, 2, 3))
_KEY_BLOCK_LIST = tl.constexpr(0)
_BEGIN, _END, _VALUE, _RUN_FIELDS = map(tl.constexpr, (1, 2, 3, 4))


@triton.jit
def _field(
    x: Lists, sequence: Sequence, head: tl.tensor, token: tl.tensor, FIELD: tl.constexpr
) -> tl.tensor:
    place = sequence.index * _wide(x.batch) + head * _wide(x.head) + token * _wide(x.token)
    return tl.load(x.data + place + FIELD * _wide(x.field))


@triton.jit
def _wide(stride: tl.tensor) -> tl.tensor:
    return unsealed(stride).to(tl.int64)


@triton.jit
def _list(
    mask: Sparse,
    x: Lists,
    sequence: Sequence,
    head: tl.tensor,
    token: tl.tensor,
    FIELD: tl.constexpr,
) -> tl.tuple:
    count = unsealed(mask.count).to(tl.int32)
    first = clamp(_field(x, sequence, head, token, FIELD), 0, count)
    return first, clamp(_field(x, sequence, head, token, FIELD + 1), first, count)


@triton.jit
def _run(mask: Sparse, run: tl.tensor) -> tl.tensor:
    return mask.runs + tl.cast(run, tl.int64) * _RUN_FIELDS


@triton.jit
def runs_seen_by(
    call: KernelInputs, sequence: Sequence, head: tl.tensor, query: tl.tensor
) -> tl.tuple:
    """The range of the runs of keys that a real query's block sees."""
    first, end = 0, 1
    if call.sparse is not None:
        mask = call.sparse
        first, end = _list(mask, mask.queries, sequence, head, query, _QUERY_BLOCK_LIST)
    return first, end


@triton.jit
def runs_that_see(
    call: KernelInputs, sequence: Sequence, head: tl.tensor, key: tl.tensor
) -> tl.tuple:
    """The range of the runs of queries that see a real key's block."""
    first, end = 0, 1
    if call.sparse is not None:
        first, end = _list(call.sparse, call.sparse.keys, sequence, head, key, _KEY_BLOCK_LIST)
    return first, end


@triton.jit
def part_of(call: KernelInputs, walk: Walk, run: tl.tensor, TILE: tl.constexpr) -> Walk:
    """The part of a walk that lies in a run. If the run is partial, all of that is edge."""
    if call.sparse is not None:
        tl.static_assert(_BLOCK % TILE == 0)
        fields = _run(call.sparse, run)
        begin = clamp(tl.load(fields + _BEGIN) // TILE, walk.begin, walk.end)
        end = clamp(tl.load(fields + _END) // TILE, begin, walk.end)
        interior_end = tl.where(tl.load(fields + _VALUE) == _FULL, walk.interior_end, 0)
        walk = within(Walk(begin, walk.interior_begin, interior_end, end), begin, end)
    return walk


@triton.jit
def _values_at(mask: Sparse, first: tl.tensor, end: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """For a column of lists and a row of positions: the value of the run there, or 0."""
    low, positions = tl.broadcast(first, positions)
    high = tl.broadcast_to(end, low.shape)
    size = tl.max(end - first)
    while size > 0:  # A binary search for the first run that ends past each position.
        middle = low + (high - low) // 2
        is_open = low < high
        is_before = is_open & (tl.load(_run(mask, middle) + _END, is_open, 0) <= positions)
        low, high = tl.where(is_before, middle + 1, low), tl.where(is_before, high, middle)
        size >>= 1
    found, fields = low < end, _run(mask, low)
    begin, value = tl.load(fields + _BEGIN, found, 0), tl.load(fields + _VALUE, found, 0)
    return tl.where(begin <= positions, value, 0)


@triton.jit
def sees_block(
    mask: Sparse, sequence: Sequence, head: tl.tensor, query: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """Whether a real query's block sees any of a key's block."""
    zero = tl.full((1, 1), 0, tl.int32)
    first, end = _list(mask, mask.queries, sequence, head, query + zero, _QUERY_BLOCK_LIST)
    return tl.max(_values_at(mask, first, end, key + zero)) != 0


@triton.jit
def shown(
    call: KernelInputs,
    sequence: Sequence,
    head: tl.tensor,
    first_row: tl.tensor,
    first_key: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    EDGE: tl.constexpr,
    PACK: tl.constexpr = 1,
) -> tl.tensor:
    """[ROWS, KEYS]: what the mask shows of a tile. Only decode packs heads: it has one group."""
    if call.sparse is None or not EDGE:
        cells = tl.full((1, 1), True, tl.int1)
    else:
        mask, last = call.sparse, sequence.queries.length - 1
        GROUPS: tl.constexpr = ROWS // _GROUP if PACK == 1 and ROWS > _GROUP else 1
        leaders = tl.minimum(first_row // PACK + _GROUP * tl.arange(0, GROUPS)[:, None], last)
        first, end = _list(mask, mask.queries, sequence, head, leaders, _GROUP_LIST)
        words = _values_at(mask, first, end, first_key + tl.arange(0, KEYS)[None, :])
        words = tl.broadcast_to(words[:, None, :], (GROUPS, ROWS // GROUPS, KEYS))
        i = tl.minimum((first_row + tl.arange(0, ROWS)) // PACK, last)
        bits = _field(mask.queries, sequence, head, i, _BIT)
        cells = (words.reshape(ROWS, KEYS) & bits[:, None]) != 0
    return cells
