"""From q·k to logits: the cap, biases, ALiBi and masks."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnfuse_triton.kernels import ranges
from attnfuse_triton.kernels.arithmetic import INFINITY, tanh
from attnfuse_triton.kernels.blocks import stride
from attnfuse_triton.kernels.records import KernelInputs, Term
from attnfuse_triton.kernels.sequences import Sequence


class Cells(NamedTuple):
    """Which scores a tile holds. Queries i run along one axis, either, and keys j the other."""

    sequence: Sequence
    head: tl.tensor  # a scalar, or shaped like i
    i: tl.tensor
    j: tl.tensor
    shown: tl.tensor  # by a sparse mask


@triton.jit
def _origin(term: Term, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    batch = sequence.index * stride(term.data, term.batch_bytes)
    return term.data + batch + head * stride(term.data, term.head_bytes)


@triton.jit
def per_head(term: Term, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    return tl.load(_origin(term, sequence, head)).to(tl.float32)


@triton.jit
def _per_cell(term: Term, cells: Cells) -> tl.tensor:
    """Broadcast axes are read once, and stay of size 1."""
    pointers = _origin(term, cells.sequence, cells.head) + tl.full((1, 1), 0, tl.int32)
    inside = tl.full((1, 1), True, tl.int1)
    if term.has_queries:
        pointers += cells.i * stride(term.data, term.query_bytes)
        inside &= cells.i < cells.sequence.queries.length
    if term.has_keys:
        pointers += cells.j.to(tl.int64) * term.step
        # The sequence's length would do too. But Triton knows when the row's length is a multiple
        # of 16 bytes, and can then vectorise the load.
        inside &= cells.j < stride(term.data, term.row_bytes).to(tl.int32)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def alibi_weight(cells: Cells) -> tl.tensor:
    """What ALiBi multiplies its slope by: minus each key's distance from the diagonal."""
    return -tl.abs((cells.j - (cells.i + cells.sequence.diagonal)).to(tl.float32))


@triton.jit
def capped(call: KernelInputs, products: tl.tensor) -> tl.tensor:
    """Scores, but for a factor of `Scoring.gain`."""
    if call.scoring.cap_gain is not None:
        products = tanh(products * call.scoring.cap_gain, call.q.data.dtype.element_ty)
    return products


@triton.jit
def reset(call: KernelInputs, cells: Cells, x: tl.tensor) -> tl.tensor:
    """Zeros scores, or their gradients, where a mask with `reset_after` is False."""
    return tl.where(_per_cell(call.mask, cells) != 0, x, 0.0)


@triton.jit
def grad_products(
    call: KernelInputs,
    cells: Cells,
    scores: tl.tensor,
    grad_logits: tl.tensor,
    VARIANT: tl.constexpr,
) -> tl.tensor:
    """The gradient of q·k, but for a factor of `Scoring.scale`. `scores` come from `capped`."""
    if VARIANT.reset_after is not None:
        grad_logits = reset(call, cells, grad_logits)
    if call.scoring.cap_gain is not None:
        grad_logits *= 1 - scores * scores
    return grad_logits


@triton.jit
def logits(
    call: KernelInputs, cells: Cells, scores: tl.tensor, EDGE: tl.constexpr, VARIANT: tl.constexpr
) -> tl.tensor:
    """What the softmax sees of `capped` scores: -inf where a key is hidden."""
    if not VARIANT.folded:
        scores *= call.scoring.gain
    for n in tl.static_range(len(call.biases)):
        if VARIANT.reset_after == n:
            scores = reset(call, cells, scores)
        scores += _per_cell(call.biases[n], cells).to(tl.float32)
    if call.alibi is not None:
        scores += per_head(call.alibi, cells.sequence, cells.head) * alibi_weight(cells)
    if call.mask is not None and VARIANT.reset_after is None:
        scores = tl.where(_per_cell(call.mask, cells) != 0, scores, -INFINITY)
    if EDGE:
        visible = ranges.visible(call, cells.sequence, cells.i, cells.j)
        scores = tl.where(visible & cells.shown, scores, -INFINITY)
    return scores
