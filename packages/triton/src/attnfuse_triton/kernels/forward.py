"""The forward pass, for prefill and for decode."""

import triton
import triton.language as tl

from attnfuse_triton.kernels import blocks, dropout, ranges, scores, softmax, sparse
from attnfuse_triton.kernels.arithmetic import INFINITY, exp, narrow
from attnfuse_triton.kernels.records import KernelInputs, Partials, Tokens, unsealed
from attnfuse_triton.kernels.scores import Cells
from attnfuse_triton.kernels.sequences import (
    find_sequence,
    query_index,
    split_program_id,
    tile_count,
)
from attnfuse_triton.kernels.softmax import SoftmaxState


@triton.jit
def attend(
    call: KernelInputs,
    out: Tokens,
    lse: tl.tensor,
    partials: Partials,
    k_descriptor: tl.tensor,
    v_descriptor: tl.tensor,
    VARIANT: tl.constexpr,
    PACK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One tile of queries, against all its keys or, given `partials`, against one split of them.

    The rows of a tile are `PACK` heads of one query, then those of the next. In decode that is all
    the heads of a group, which then read their keys once.
    """
    tiles = (tile_count(call.queries, 1) * PACK + (ROWS - 1)) // ROWS
    index, pack, tile = split_program_id(tiles, call.heads // PACK)
    first_row = (tiles - 1 - tile) * ROWS  # Under a causal mask, the longest walks start first.
    sequence = find_sequence(call, index, VARIANT)
    if first_row // PACK >= sequence.queries.length:
        return

    rows = first_row + tl.arange(0, ROWS)
    i = rows // PACK
    lead = pack * PACK  # the tile's first head
    head = lead if PACK == 1 else lead + rows % PACK
    head_column = head if PACK == 1 else head[:, None]
    kv_head = lead // VARIANT.group
    q = blocks.load_tokens(call.q, sequence.queries, head, i, VARIANT.head_dim)
    walk = ranges.keys_seen_by(
        call, sequence, first_row // PACK, (first_row + ROWS - 1) // PACK, KEYS
    )
    if partials is not None:
        walk = ranges.share_of(walk, tl.program_id(1), tl.num_programs(1))

    state = softmax.start(ROWS)
    sums = blocks.zeros(call.q, ROWS, VARIANT.v_head_dim)
    first_run, end_run = sparse.runs_seen_by(call, sequence, lead, first_row // PACK)
    for EDGE in tl.static_range(2):
        for run in range(first_run, end_run):
            part = sparse.part_of(call, walk, run, KEYS)
            for step in range(ranges.steps(part, EDGE)):
                first = ranges.tile_at(part, step, EDGE) * KEYS
                j = first + tl.arange(0, KEYS)
                k, v = blocks.load_keys(
                    call, k_descriptor, v_descriptor, sequence, kv_head, first, KEYS, EDGE, VARIANT
                )
                shown = sparse.shown(call, sequence, lead, first_row, first, ROWS, KEYS, EDGE, PACK)
                cells = Cells(sequence, head_column, i[:, None], j[None, :], shown)
                capped = scores.capped(call, blocks.products(q, k))
                logits = scores.logits(call, cells, capped, EDGE, VARIANT)
                state, weights, decay = softmax.absorb(call, state, logits, VARIANT)
                kept = dropout.kept(call, sequence, head_column, cells.i, first, KEYS)
                weights = tl.where(kept, weights, 0.0)
                sums = blocks.add_weighted(blocks.scaled(sums, decay[:, None]), weights, v)

    real = i < sequence.queries.length
    query = query_index(call, sequence, head, i)
    if partials is None:
        factor, row_lse = softmax.finish(call, sequence, head, state)
        result = blocks.scaled(sums, factor[:, None])
        blocks.store_tokens(out, sequence.queries, head, i, result, VARIANT.v_head_dim)
        tl.store(lse + query, row_lse, real)
    else:
        # Peak and total stay apart: their lse would lose the total beside a bias of finfo.min.
        slot = query * tl.num_programs(1) + tl.program_id(1)
        starts = partials.sums + slot * VARIANT.v_head_dim
        blocks.store(starts, 1, real, sums, VARIANT.v_head_dim, call.q.data.dtype.element_ty)
        tl.store(partials.softmaxes + 2 * slot, state.peak, real)
        tl.store(partials.softmaxes + 2 * slot + 1, state.total, real)


@triton.jit
def merge_splits(
    call: KernelInputs,
    out: Tokens,
    lse: tl.tensor,
    partials: Partials,
    VARIANT: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Some columns of one query's output, from all its splits at once."""
    index, head, i = split_program_id(tile_count(call.queries, 1), call.heads)
    sequence = find_sequence(call, index, VARIANT)
    if i >= sequence.queries.length:
        return

    query = query_index(call, sequence, head, i)
    split = tl.arange(0, MAX_SPLITS)
    used = split < unsealed(partials.splits)
    slots = query * unsealed(partials.splits) + split
    peaks = tl.load(partials.softmaxes + 2 * slots, used, -INFINITY)
    peak = tl.max(peaks)
    decays = exp(peaks - softmax.finite_or_zero(peak))
    total = tl.sum(decays * tl.load(partials.softmaxes + 2 * slots + 1, used, 0.0))
    factor, row_lse = softmax.finish(call, sequence, head, SoftmaxState(peak, total))
    tl.store(lse + query, row_lse, tl.program_id(1) == 0)

    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < VARIANT.v_head_dim
    cells = partials.sums + slots[:, None] * VARIANT.v_head_dim + columns[None, :]
    sums = tl.load(cells, used[:, None] & inside[None, :], 0.0)
    result = narrow(tl.sum(sums * decays[:, None], 0) * factor, out.data.dtype.element_ty)
    tl.store(blocks.rows_of(out, sequence.queries, head, i) + columns * out.step, result, inside)
