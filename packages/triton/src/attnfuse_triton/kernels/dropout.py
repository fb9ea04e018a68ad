"""The dropout mask, as `attnfuse_core.dropout` defines it."""

import triton
import triton.language as tl

from attnfuse_triton.kernels.records import KernelInputs
from attnfuse_triton.kernels.sequences import Sequence


@triton.jit
def kept(
    call: KernelInputs,
    sequence: Sequence,
    head: tl.tensor,
    i: tl.tensor,
    first_key: tl.tensor,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """[queries, KEYS]: True where a weight survives. i is a column, and `head` may be one."""
    if call.dropout is None:
        survives = tl.full((1, 1), True, tl.int1)
    else:
        quads = first_key // 4 + tl.arange(0, KEYS // 4)[None, :]
        w0, w1, w2, w3 = tl.philox(tl.load(call.dropout.seed), quads, i, head, sequence.index)
        words = tl.join(tl.join(w0, w2), tl.join(w1, w3)).reshape(i.shape[0], KEYS)
        survives = words >= tl.cast(call.dropout.threshold, tl.uint32)
    return survives
