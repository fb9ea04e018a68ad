"""The gradient of a bias, or of ALiBi's slopes, whatever its broadcast.

Think of the tiles of scores as a grid of [sequences, heads, query tiles, key tiles]. A program owns
one place along the axes that the term has, and sums over those that it broadcasts. So it needs no
atomics, and no buffer the size of the scores.
"""

import triton
import triton.language as tl

from attnfuse_triton.kernels import backward, blocks, dropout, ranges, scores, sparse
from attnfuse_triton.kernels.arithmetic import narrow
from attnfuse_triton.kernels.records import KernelInputs, Statistics, Tokens, unsealed
from attnfuse_triton.kernels.scores import Cells
from attnfuse_triton.kernels.sequences import find_sequence


@triton.jit
def _unravel(flat: tl.tensor, extents: tl.tuple) -> tl.tuple:
    place = ()
    for axis in tl.static_range(3, -1, -1):
        extent = unsealed(extents[axis])
        place = (tl.cast(flat % extent, tl.int32),) + place  # noqa: RUF005  (Triton has no starred tuples)
        flat //= extent
    return place


@triton.jit
def grad_term(
    call: KernelInputs,
    grad_out: Tokens,
    statistics: Statistics,
    shares: tl.tensor,
    owned: tl.tuple,
    summed: tl.tuple,
    VARIANT: tl.constexpr,
    BIAS: tl.constexpr,
    HAS_QUERIES: tl.constexpr,
    HAS_KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One tile of one of `shares`: contiguous tensors, shaped like the term, that add up to it.

    `owned` and `summed` are the sealed extents of the grid. On each axis one of them is 1. The term
    is bias number `BIAS`, or the slopes if that is None.
    """
    own = _unravel(tl.program_id(0), owned)
    count = tl.cast(1, tl.int64)
    for axis in tl.static_range(4):
        count *= unsealed(summed[axis])

    total = tl.full((ROWS, KEYS), 0, tl.float32)
    for step in range(tl.program_id(1), count, tl.num_programs(1)):
        other = _unravel(step, summed)
        sequence = find_sequence(call, own[0] + other[0], VARIANT)
        head = own[1] + other[1]
        first_row = (own[2] + other[2]) * ROWS
        tile = own[3] + other[3]
        walk = ranges.keys_seen_by(call, sequence, first_row, first_row + ROWS - 1, KEYS)
        is_seen = (first_row < sequence.queries.length) & (walk.begin <= tile) & (tile < walk.end)
        if call.sparse is not None:  # noqa: SIM102  (Only this test is a compile-time one.)
            if is_seen:
                is_seen = sparse.sees_block(call.sparse, sequence, head, first_row, tile * KEYS)
        if is_seen:
            i = first_row + tl.arange(0, ROWS)
            q = blocks.load_tokens(call.q, sequence.queries, head, i, VARIANT.head_dim)
            grad = blocks.load_tokens(grad_out, sequence.queries, head, i, VARIANT.v_head_dim)
            k, v = blocks.load_keys(
                call, None, None, sequence, head // VARIANT.group, tile * KEYS, KEYS, True, VARIANT
            )
            rows = backward.load_rows(call, statistics, sequence, head, i, KEY_AXIS=1, EDGE=True)
            j = tile * KEYS + tl.arange(0, KEYS)
            shown = sparse.shown(call, sequence, head, first_row, tile * KEYS, ROWS, KEYS, True)
            cells = Cells(sequence, head, i[:, None], j[None, :], shown)
            capped = scores.capped(call, blocks.products(q, k))
            p = backward.rebuild(call, cells, rows, capped, True, VARIANT)
            kept = dropout.kept(call, sequence, head, cells.i, tile * KEYS, KEYS)
            grad_logits = backward.through_softmax(call, rows, p, blocks.products(grad, v), kept)
            if BIAS is None:
                grad_logits *= scores.alibi_weight(cells)
            elif VARIANT.reset_after is not None and VARIANT.reset_after > BIAS:
                grad_logits = scores.reset(call, cells, grad_logits)
            total += tl.where(cells.i < sequence.queries.length, grad_logits, 0.0)

    height = unsealed(call.queries.longest) if HAS_QUERIES else 1
    width = unsealed(call.keys.longest) if HAS_KEYS else 1
    if not HAS_QUERIES:
        total = tl.sum(total, 0)[None, :]
    if not HAS_KEYS:
        total = tl.sum(total, 1)[:, None]
    y = own[2] * ROWS + tl.arange(0, total.shape[0])[:, None]
    x = own[3] * KEYS + tl.arange(0, total.shape[1])[None, :]
    plane = tl.program_id(1).to(tl.int64) * unsealed(owned[0]) + own[0]
    plane = plane * unsealed(owned[1]) + own[1]
    cells = shares + (plane * height + y) * width + x
    tl.store(cells, narrow(total, shares.dtype.element_ty), (y < height) & (x < width))
