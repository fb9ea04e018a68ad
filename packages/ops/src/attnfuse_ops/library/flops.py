"""What `FlopCounterMode` counts for the ops: the same as for torch's own GPU kernels.

Those count every score of each sequence, hidden or not.
"""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from attnfuse_core import Options, Tensors, kv_layout
from attnfuse_core.call import RESULTS
from attnfuse_core.layout import bhsd_shape
from attnfuse_core.problem import paged_length

_ops = torch.ops.attnfuse


def count(tensors: Tensors, options: Options, backward: bool, held: Any = None) -> int:
    """`held` is the length of each sequence's keys, or of all, if a cache has them."""
    batch, heads, q_len, head_dim = bhsd_shape(tensors.q, options.layout)
    _, _, kv_len, v_head_dim = bhsd_shape(tensors.v, kv_layout(tensors, options.layout))
    queries: Any = q_len
    keys: Any = kv_len
    if (offsets := tensors.cu_seqlens_q) is not None:
        batch, queries = offsets.shape[0] - 1, _lengths(offsets, options.max_seqlen_q or q_len)
    if held is not None:
        keys = held
    elif tensors.cu_seqlens_kv is not None:
        keys = _lengths(tensors.cu_seqlens_kv, options.max_seqlen_kv or kv_len)
    elif tensors.page_table is not None:
        keys = values_of(tensors.kv_lens) or paged_length(tensors.page_table, kv_len, options)

    if isinstance(queries, list) or isinstance(keys, list):
        sides = (x if isinstance(x, list) else [x] * batch for x in (queries, keys))
        scores = sum(m * n for m, n in zip(*sides, strict=True))
    else:
        scores = batch * queries * keys
    # Backward computes the scores again, and then two products for each of forward's two.
    dims = 3 * head_dim + 2 * v_head_dim if backward else head_dim + v_head_dim
    return 2 * heads * scores * dims


def values_of(x: Tensor | None) -> list[int]:
    """Empty for a tensor that only stands for others while they are traced."""
    return x.tolist() if type(x) is Tensor and not x.is_meta else []


def _lengths(offsets: Tensor, longest: int) -> Any:
    ends = values_of(offsets)
    return [end - start for start, end in itertools.pairwise(ends)] or longest


def _forward(*inputs: Any, out_val: Any, **settings: Any) -> int:
    return count(Tensors(*inputs), Options(**settings), backward=False)


def _backward(*inputs: Any, out_val: Any, **settings: Any) -> int:
    return count(Tensors(*inputs[len(RESULTS) :]), Options(**settings), backward=True)


register_flop_formula(_ops.attention_forward, get_raw=True)(_forward)
register_flop_formula(_ops.attention_backward, get_raw=True)(_backward)
