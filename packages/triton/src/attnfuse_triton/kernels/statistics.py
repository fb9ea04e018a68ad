"""The first step of backward: what it needs to know about each query."""

import triton
import triton.language as tl

from attnfuse_triton.kernels import blocks, ranges, scores, softmax, sparse
from attnfuse_triton.kernels.arithmetic import INFINITY, LOG2_E, exp
from attnfuse_triton.kernels.records import KernelInputs, Statistics, Tokens
from attnfuse_triton.kernels.scores import Cells
from attnfuse_triton.kernels.sequences import (
    Sequence,
    find_sequence,
    query_index,
    split_program_id,
    tile_count,
)

# Past this size, the rounding of `lse` would show in the probabilities.
_COARSE_LSE = tl.constexpr(32.0)


@triton.jit
def prepare(
    call: KernelInputs,
    grad_out: Tokens,
    statistics: Statistics,
    out: Tokens,
    lse: tl.tensor,
    grad_lse: tl.tensor,
    grad_sinks: tl.tensor,
    VARIANT: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Fills `statistics`, and `grad_sinks` with each query's share of that gradient."""
    index, head, tile = split_program_id(tile_count(call.queries, ROWS), call.heads)
    sequence = find_sequence(call, index, VARIANT)
    if tile * ROWS >= sequence.queries.length:
        return

    i = tile * ROWS + tl.arange(0, ROWS)
    real = i < sequence.queries.length
    query = query_index(call, sequence, head, i)
    row_lse = tl.load(lse + query, real, 0.0)
    shift = softmax.finite_or_zero(row_lse)
    tl.store(statistics.shift + query, softmax.as_shift(shift, VARIANT), real)

    delta = blocks.row_products(
        blocks.load_tokens(grad_out, sequence.queries, head, i, VARIANT.v_head_dim),
        blocks.load_tokens(out, sequence.queries, head, i, VARIANT.v_head_dim),
    )
    if grad_lse is not None:
        delta -= tl.load(grad_lse + query, real & (row_lse != -INFINITY), 0.0)
    tl.store(statistics.delta + query, delta, real)

    sink = tl.full((ROWS,), 0, tl.float32)
    if call.sinks is not None:
        sink = exp(scores.per_head(call.sinks, sequence, head) - shift)
    if statistics.correction is not None:
        # finfo.min + ln(n) rounds to finfo.min, so under such a bias exp(logit - lse) sums to n.
        total = tl.full((ROWS,), 1, tl.float32)
        if tl.max(tl.abs(shift)) > _COARSE_LSE:
            total = sink + _recompute_total(
                call, sequence, head, tile * ROWS, shift, VARIANT, ROWS, KEYS
            )
            total = tl.where(total == 0, 1.0, total)
        tl.store(statistics.correction + query, tl.log(total) * LOG2_E, real)
        sink /= total
    if grad_sinks is not None:
        tl.store(grad_sinks + query, -sink * delta, real)


@triton.jit
def _recompute_total(
    call: KernelInputs,
    sequence: Sequence,
    head: tl.tensor,
    first_row: tl.tensor,
    shift: tl.tensor,
    VARIANT: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """The sum of exp(logit - shift) over each query's keys."""
    i = first_row + tl.arange(0, ROWS)
    q = blocks.load_tokens(call.q, sequence.queries, head, i, VARIANT.head_dim)
    walk = ranges.keys_seen_by(call, sequence, first_row, first_row + ROWS - 1, KEYS)
    total = tl.full((ROWS,), 0, tl.float32)
    first_run, end_run = sparse.runs_seen_by(call, sequence, head, first_row)
    for run in range(first_run, end_run):
        part = sparse.part_of(call, walk, run, KEYS)
        for tile in range(part.begin, part.end):
            j = tile * KEYS + tl.arange(0, KEYS)
            k = blocks.load_tokens(
                call.k, sequence.keys, head // VARIANT.group, j, VARIANT.head_dim
            )
            shown = sparse.shown(call, sequence, head, first_row, tile * KEYS, ROWS, KEYS, True)
            cells = Cells(sequence, head, i[:, None], j[None, :], shown)
            capped = scores.capped(call, blocks.products(q, k))
            logits = scores.logits(call, cells, capped, True, VARIANT)
            total += tl.sum(softmax.probabilities(call, logits, shift[:, None], None, VARIANT), 1)
    return total
