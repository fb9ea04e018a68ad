"""The softmax: online in forward, and rebuilt from `lse` in backward.

Logits that may hold a bias stay in natural units until their peak is subtracted. Scaling finfo.min
by log2(e) first would overflow, and hide a key that is only very unlikely.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnfuse_triton.kernels.arithmetic import INFINITY, LOG2_E, exp
from attnfuse_triton.kernels.records import KernelInputs
from attnfuse_triton.kernels.scores import per_head
from attnfuse_triton.kernels.sequences import Sequence


class SoftmaxState(NamedTuple):
    """For each query, over the keys so far."""

    peak: tl.tensor  # the largest logit
    total: tl.tensor  # the sum of exp(logit - peak)


@triton.jit
def finite_or_zero(peak: tl.tensor) -> tl.tensor:
    """While all logits are -inf, subtracting their peak would give NaN."""
    return tl.where(peak == -INFINITY, 0.0, peak)


@triton.jit
def start(ROWS: tl.constexpr) -> SoftmaxState:
    return SoftmaxState(tl.full((ROWS,), -INFINITY, tl.float32), tl.full((ROWS,), 0, tl.float32))


@triton.jit
def absorb(
    call: KernelInputs, state: SoftmaxState, logits: tl.tensor, VARIANT: tl.constexpr
) -> tl.tuple:
    """The next state, exp(logits - its peak), and the decay of sums over earlier keys."""
    highest = tl.max(logits, 1)
    if VARIANT.folded:
        highest *= call.scoring.gain
    peak = tl.maximum(state.peak, highest)
    shift = finite_or_zero(peak)
    weights = probabilities(call, logits, as_shift(shift, VARIANT)[:, None], None, VARIANT)
    decay = exp(state.peak - shift)
    return SoftmaxState(peak, state.total * decay + tl.sum(weights, 1)), weights, decay


@triton.jit
def finish(
    call: KernelInputs, sequence: Sequence, head: tl.tensor, state: SoftmaxState
) -> tl.tuple:
    """What turns a sum of weighted values into the output, and `lse`."""
    peak, total = state
    factor = 1.0
    if call.sinks is not None:
        sink = per_head(call.sinks, sequence, head)
        peak = tl.maximum(peak, sink)
        factor = exp(state.peak - finite_or_zero(peak))
        total = total * factor + exp(sink - finite_or_zero(peak))
    if call.dropout is not None:
        factor *= call.dropout.gain
    total = tl.where(total == 0, 1.0, total)  # The sum is 0 too, and the peak -inf.
    return factor / total, peak + tl.log(total)


@triton.jit
def as_shift(logit: tl.tensor, VARIANT: tl.constexpr) -> tl.tensor:
    """A logit in natural units, as `probabilities` takes it."""
    return logit * LOG2_E if VARIANT.folded else logit


@triton.jit
def probabilities(
    call: KernelInputs,
    logits: tl.tensor,
    shift: tl.tensor,
    correction: tl.tensor,
    VARIANT: tl.constexpr,
) -> tl.tensor:
    """exp(logits - shift) / 2**correction. Folded, that is one FMA and one exp2."""
    if VARIANT.folded:
        exponent = logits * (call.scoring.gain * LOG2_E) - shift
    else:
        exponent = (logits - shift) * LOG2_E
    if correction is not None:
        exponent -= correction
    return tl.exp2(exponent)
