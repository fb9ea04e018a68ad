"""The gradients of q, k and v.

Each element of a gradient is summed by the one program that owns it. That takes two kernels, which
both rebuild the probabilities, but no atomics: the same inputs always give the same bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnfuse_triton.kernels import blocks, dropout, ranges, scores, softmax, sparse
from attnfuse_triton.kernels.records import KernelInputs, Statistics, Tokens
from attnfuse_triton.kernels.scores import Cells
from attnfuse_triton.kernels.sequences import (
    Sequence,
    find_sequence,
    query_index,
    split_program_id,
    tile_count,
)


class RowStatistics(NamedTuple):
    """The `Statistics` of a tile's queries, shaped like its i."""

    shift: tl.tensor
    correction: tl.tensor
    delta: tl.tensor


@triton.jit
def load_rows(
    call: KernelInputs,
    statistics: Statistics,
    sequence: Sequence,
    head: tl.tensor,
    i: tl.tensor,
    KEY_AXIS: tl.constexpr,
    EDGE: tl.constexpr,
) -> RowStatistics:
    if EDGE:  # Padding reads the last real query's, which is cheaper than a masked load.
        i = tl.minimum(i, sequence.queries.length - 1)
    origin = query_index(call, sequence, head, 0)
    shift = tl.expand_dims(tl.load(statistics.shift + origin + i), KEY_AXIS)
    delta = tl.expand_dims(tl.load(statistics.delta + origin + i), KEY_AXIS)
    correction = 0.0
    if statistics.correction is not None:
        correction = tl.expand_dims(tl.load(statistics.correction + origin + i), KEY_AXIS)
    return RowStatistics(shift, correction, delta)


@triton.jit
def rebuild(
    call: KernelInputs,
    cells: Cells,
    rows: RowStatistics,
    capped: tl.tensor,
    EDGE: tl.constexpr,
    VARIANT: tl.constexpr,
) -> tl.tensor:
    """A tile's probabilities, before dropout."""
    logits = scores.logits(call, cells, capped, EDGE, VARIANT)
    return softmax.probabilities(call, logits, rows.shift, rows.correction, VARIANT)


@triton.jit
def through_softmax(
    call: KernelInputs, rows: RowStatistics, p: tl.tensor, grad_weights: tl.tensor, kept: tl.tensor
) -> tl.tensor:
    """The gradient of a tile's logits, from that of its weights after dropout."""
    if call.dropout is not None:
        grad_weights = tl.where(kept, grad_weights * call.dropout.gain, 0.0)
    return p * (grad_weights - rows.delta)


@triton.jit
def grad_queries(
    call: KernelInputs,
    grad_out: Tokens,
    statistics: Statistics,
    grad_q: Tokens,
    k_descriptor: tl.tensor,
    v_descriptor: tl.tensor,
    VARIANT: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One tile of queries walks over the keys that it sees."""
    tiles = tile_count(call.queries, ROWS)
    index, head, tile = split_program_id(tiles, call.heads)
    first_row = (tiles - 1 - tile) * ROWS  # Under a causal mask, the longest walks start first.
    sequence = find_sequence(call, index, VARIANT)
    if first_row >= sequence.queries.length:
        return

    i = first_row + tl.arange(0, ROWS)
    kv_head = head // VARIANT.group
    q = blocks.load_tokens(call.q, sequence.queries, head, i, VARIANT.head_dim)
    grad = blocks.load_tokens(grad_out, sequence.queries, head, i, VARIANT.v_head_dim)
    rows = load_rows(call, statistics, sequence, head, i, KEY_AXIS=1, EDGE=True)
    walk = ranges.keys_seen_by(call, sequence, first_row, first_row + ROWS - 1, KEYS)

    sums = blocks.zeros(call.q, ROWS, VARIANT.head_dim)
    first_run, end_run = sparse.runs_seen_by(call, sequence, head, first_row)
    for EDGE in tl.static_range(2):
        for run in range(first_run, end_run):
            part = sparse.part_of(call, walk, run, KEYS)
            for step in range(ranges.steps(part, EDGE)):
                first = ranges.tile_at(part, step, EDGE) * KEYS
                k, v = blocks.load_keys(
                    call, k_descriptor, v_descriptor, sequence, kv_head, first, KEYS, EDGE, VARIANT
                )
                shown = sparse.shown(call, sequence, head, first_row, first, ROWS, KEYS, EDGE)
                cells = Cells(
                    sequence, head, i[:, None], first + tl.arange(0, KEYS)[None, :], shown
                )
                capped = scores.capped(call, blocks.products(q, k))
                p = rebuild(call, cells, rows, capped, EDGE, VARIANT)
                kept = dropout.kept(call, sequence, head, cells.i, first, KEYS)
                grad_logits = through_softmax(call, rows, p, blocks.products(grad, v), kept)
                grad_products = scores.grad_products(call, cells, capped, grad_logits, VARIANT)
                sums = blocks.add_weighted(sums, grad_products, k)

    sums = blocks.scaled(sums, call.scoring.scale)
    blocks.store_tokens(grad_q, sequence.queries, head, i, sums, VARIANT.head_dim)


@triton.jit
def _load_queries(
    call: KernelInputs,
    grad_out: Tokens,
    q_descriptor: tl.tensor,
    grad_descriptor: tl.tensor,
    sequence: Sequence,
    head: tl.tensor,
    first: tl.tensor,
    ROWS: tl.constexpr,
    EDGE: tl.constexpr,
    VARIANT: tl.constexpr,
) -> tl.tuple:
    """A tile of queries, and the gradient of their output."""
    span = sequence.queries
    q = blocks.load_tile(
        call.q, q_descriptor, call.queries, span, head, first, ROWS, VARIANT.head_dim, EDGE
    )
    grad = blocks.load_tile(
        grad_out, grad_descriptor, call.queries, span, head, first, ROWS, VARIANT.v_head_dim, EDGE
    )
    return q, grad


@triton.jit
def grad_keys(
    call: KernelInputs,
    grad_out: Tokens,
    statistics: Statistics,
    grad_k: Tokens,
    grad_v: Tokens,
    q_descriptor: tl.tensor,
    grad_descriptor: tl.tensor,
    VARIANT: tl.constexpr,
    PACK: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One tile of keys walks over the queries that see it, in every head of its group.

    `PACK` heads share a walk. Its scores are [keys, queries], so they feed the next products
    without being transposed.
    """
    kv_heads = call.heads // VARIANT.group
    index, kv_head, tile = split_program_id(tile_count(call.keys, KEYS), kv_heads)
    first_key = tile * KEYS
    sequence = find_sequence(call, index, VARIANT)
    if first_key >= sequence.keys.length:
        return

    j = first_key + tl.arange(0, KEYS)
    k = blocks.load_tokens(call.k, sequence.keys, kv_head, j, VARIANT.head_dim)
    v = blocks.load_tokens(call.v, sequence.keys, kv_head, j, VARIANT.v_head_dim)
    walk = ranges.queries_that_see(call, sequence, first_key, first_key + KEYS - 1, ROWS)

    k_sums = blocks.zeros(call.k, KEYS, VARIANT.head_dim)
    v_sums = blocks.zeros(call.v, KEYS, VARIANT.v_head_dim)
    for EDGE in tl.static_range(1, -1, -1):  # With edges first, their masks cost fewer registers.
        for pack in range(VARIANT.group // PACK):
            lead = kv_head * VARIANT.group + pack * PACK
            first_run, end_run = sparse.runs_that_see(call, sequence, lead, first_key)
            for run in range(first_run, end_run):
                part = sparse.part_of(call, walk, run, ROWS)
                for step in range(ranges.steps(part, EDGE) * PACK):
                    head = lead + step % PACK
                    first = ranges.tile_at(part, step // PACK, EDGE) * ROWS
                    i = first + tl.arange(0, ROWS)
                    q, grad = _load_queries(
                        call,
                        grad_out,
                        q_descriptor,
                        grad_descriptor,
                        sequence,
                        head,
                        first,
                        ROWS,
                        EDGE,
                        VARIANT,
                    )
                    rows = load_rows(call, statistics, sequence, head, i, KEY_AXIS=0, EDGE=EDGE)
                    shown = sparse.shown(call, sequence, head, first, first_key, ROWS, KEYS, EDGE)
                    cells = Cells(sequence, head, i[None, :], j[:, None], tl.trans(shown))
                    capped = scores.capped(call, blocks.products(k, q, SWAPPED=True))
                    p = rebuild(call, cells, rows, capped, EDGE, VARIANT)
                    kept = tl.trans(dropout.kept(call, sequence, head, i[:, None], first_key, KEYS))
                    if grad_v is not None:
                        v_sums = blocks.add_weighted(v_sums, tl.where(kept, p, 0.0), grad)
                    if grad_k is not None:
                        grad_weights = blocks.products(v, grad, SWAPPED=True)
                        grad_logits = through_softmax(call, rows, p, grad_weights, kept)
                        grad_qk = scores.grad_products(call, cells, capped, grad_logits, VARIANT)
                        k_sums = blocks.add_weighted(k_sums, grad_qk, q)

    if grad_k is not None:
        k_sums = blocks.scaled(k_sums, call.scoring.scale)
        blocks.store_tokens(grad_k, sequence.keys, kv_head, j, k_sums, VARIANT.head_dim)
    if grad_v is not None:
        if call.dropout is not None:
            v_sums = blocks.scaled(v_sums, call.dropout.gain)
        blocks.store_tokens(grad_v, sequence.keys, kv_head, j, v_sums, VARIANT.v_head_dim)
