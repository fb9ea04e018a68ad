"""Where one sequence lies. Nothing that lengths or offsets hold can lead outside a tensor."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnfuse_triton.kernels.records import KernelInputs, SideLayout, unsealed


class Span(NamedTuple):
    """The real tokens of one side of a sequence."""

    batch: tl.tensor  # 0 when packed
    start: tl.tensor  # 0 unless packed or left-padded
    length: tl.tensor


class Sequence(NamedTuple):
    index: tl.tensor
    queries: Span
    keys: Span
    diagonal: tl.tensor  # the key on the diagonal of query 0


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def _span(side: SideLayout, index: tl.tensor) -> Span:
    batch = index
    start = tl.cast(0, tl.int64)
    length = unsealed(side.longest)
    if side.offsets is not None:
        batch = 0
        start = clamp(tl.load(side.offsets + index).to(tl.int64), 0, unsealed(side.tokens))
        end = clamp(tl.load(side.offsets + index + 1), start, unsealed(side.tokens))
        length = tl.minimum(end - start, length)
    if side.lens is not None:
        length = clamp(tl.load(side.lens + index), 0, length)
    return Span(batch, start, length.to(tl.int32))


@triton.jit
def find_sequence(call: KernelInputs, index: tl.tensor, VARIANT: tl.constexpr) -> Sequence:
    queries = _span(call.queries, index)
    keys = _span(call.keys, index)
    if call.kv_starts is not None:
        padding = clamp(tl.load(call.kv_starts + index), 0, keys.length).to(tl.int32)
        keys = Span(keys.batch, keys.start + padding, keys.length - padding)
    diagonal = 0 if VARIANT.top_left else keys.length - queries.length
    return Sequence(index, queries, keys, diagonal)


@triton.jit
def query_index(call: KernelInputs, sequence: Sequence, head: tl.tensor, i: tl.tensor) -> tl.tensor:
    """Where query i is in `lse`, and in whatever is shaped like it."""
    row = sequence.queries.batch.to(tl.int64) * call.heads + head
    return row * unsealed(call.queries.tokens) + sequence.queries.start + i


@triton.jit
def split_program_id(tiles: tl.tensor, heads: tl.tensor) -> tl.tuple:
    """(sequence, head, tile). They share the grid's first axis: the others end at 65,535."""
    program = tl.program_id(0)
    return program // tiles // heads, program // tiles % heads, program % tiles


@triton.jit
def tile_count(side: SideLayout, TILE: tl.constexpr) -> tl.tensor:
    """How many tiles the longest sequence has."""
    return (unsealed(side.longest).to(tl.int32) + (TILE - 1)) // TILE
