"""The attention in torch's fast path, which `nn.MultiheadAttention` and
`nn.TransformerEncoderLayer` take in `eval()` without gradients.

Both end in one op, which never calls SDPA: it stores every score. Our kernel for that op keeps its
conventions, and hands back the calls that it can't speed up.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from attnfuse_ops.calls import nested
from attnfuse_ops.calls.activation import state
from attnfuse_ops.calls.activation.decision import ForTorch, decide
from attnfuse_ops.calls.activation.torch_private import never_traced, sdp_flags
from attnfuse_ops.calls.functional import attention
from attnfuse_ops.runtime import tally
from attnfuse_ops.runtime.memo import Entry, enter

Outputs = tuple[Tensor, Tensor | None]
"""The output, and the attention weights if they were asked for."""
Triple = Sequence[Tensor]
"""For queries, keys and values."""

# With fewer scores than this, torch's C++ is done before our Python has made up for its cost.
FEWEST_SCORES = 2**13

_PADDING_MASK = 1  # the `mask_type` of a [batch, keys] mask
_SDPA_DEFAULTS = 0.0, False, None, False
_INVALID = "the call is empty, or torch has an error for it"


def kernel_ahead_of(torchs: Callable[..., Outputs]) -> Callable[..., Outputs]:
    """A kernel for `_native_multi_head_attention` that hands to `torchs` what it does not take."""

    @never_traced
    def kernel(*call: Any) -> Outputs:
        if not state.is_on_here():
            return torchs(*call)
        out = _attend(*call)
        if not isinstance(out, str):
            return out, None
        if not tally.OPEN:
            return torchs(*call)
        with tally.timed(_kind(call[0], call[4], reason=out)):
            return torchs(*call)

    return kernel


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> Tensor | str:
    """The op's output, or why the call is torch's."""
    if need_weights:
        return "nn.MultiheadAttention was asked for its weights"
    if not (size := query.numel()) or width <= 0:
        return _INVALID
    if heads * (size // width) ** 2 < FEWEST_SCORES * query.size(0):
        return "torch's fast path is as fast on so few tokens"
    if not sdp_flags()[0]:
        return "sdpa_kernel rules out flash attention"

    inputs: Triple = query, key, value
    if not query.is_nested:
        if reason := _refusal(inputs, width, heads, in_weight, in_bias, mask, mask_type):
            return reason
        out = _padded(_projected(inputs, heads, in_weight, in_bias), mask, mask_type)
        return linear(out, out_weight, out_bias)

    parts = {x: x.unbind() for x in dict.fromkeys(inputs)}
    shapes = [(part.shape[0], width) for part in parts[query]]
    if mask is not None or any([part.shape for part in x] != shapes for x in parts.values()):
        return _INVALID
    flat = {x: torch.cat(each) for x, each in parts.items()}
    inputs = [flat[x] for x in inputs]
    if reason := _refusal([x[None, :1] for x in inputs], width, heads, in_weight, in_bias):
        return reason
    lengths = [length for length, _ in shapes]
    out = _packed(_projected(inputs, heads, in_weight, in_bias), lengths)
    return nested.like(query, linear(out, out_weight, out_bias))


def _projected(inputs: Triple, heads: int, weight: Tensor, bias: Tensor) -> Triple:
    """q, k and v, each [..., heads, head dim]."""
    tokens = inputs[0].shape[:-1]
    if inputs[0] is inputs[1] is inputs[2]:
        return linear(inputs[0], weight, bias).view(*tokens, 3, heads, -1).unbind(-3)
    # The modules pass one tensor three times, but autocast makes a copy for each.
    parts = zip(inputs, weight.chunk(3), bias.chunk(3), strict=True)
    return [linear(*part).view(*tokens, heads, -1) for part in parts]


def _padded(qkv: Triple, mask: Tensor | None, mask_type: int | None) -> Tensor:
    if mask is None:
        return attention(*qkv, layout="bshd").flatten(2)
    out, lse = attention(*qkv, layout="bshd", mask=_kept(mask, mask_type), return_lse=True)
    if lse.min().item() == -math.inf:  # Here torch gives NaN for a query that sees no key.
        out.masked_fill_(lse.isneginf().mT[..., None], math.nan)
    return out.flatten(2)


def _packed(qkv: Triple, lengths: list[int]) -> Tensor:
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], device="cpu")
    return attention(*qkv, layout="thd", cu_seqlens_q=offsets, cu_seqlens_kv=offsets).flatten(1)


def _kept(mask: Tensor, mask_type: int | None) -> Tensor:
    """Any value but 0 hides a key here, even in a float mask."""
    if mask.dim() == 2:
        return (mask[:, None, None] if mask_type == _PADDING_MASK else mask).logical_not()
    # The modules expand one mask over the batch and the heads.
    return mask[tuple([slice(None if step else 1) for step in mask.stride()])].logical_not()


def _refusal(*given: Any) -> str:
    """Why the call is torch's, or "". Takes the arguments of `_decision`."""
    known = enter(_bind_decision, given)
    return _decision(*given)[0] if known is None else known


def _bind_decision(*given: Any) -> Entry:
    reason, is_final = _decision(*given)
    return Entry((str, reason), lengths=[], is_final=is_final)


def _decision(
    inputs: Triple,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> tuple[str, bool]:
    """The refusal, and whether it holds for the next call that is like this one."""
    if any(x.is_nested or x.dim() != 3 for x in inputs):
        return _INVALID, True
    batch, tokens, _ = inputs[0].shape
    by_type = (tokens, tokens), (batch, tokens), (batch, heads, tokens, tokens)
    is_valid = (
        all(x.shape == (batch, tokens, width) for x in inputs)
        and all(x.dtype == in_weight.dtype for x in (*inputs, in_bias))
        and (in_weight.shape, in_bias.shape) == ((3 * width, width), (3 * width,))
        and width % heads == 0
        and (mask is None or (mask_type in range(3) and mask.shape == by_type[mask_type or 0]))
    )
    if not is_valid:
        return _INVALID, True
    # Selection needs only the dtype and the sizes, so this stands for q, k and v.
    q = in_bias.detach()[: width // heads].expand(batch, heads, tokens, -1)
    way = decide((q, q, q, None if mask is None else _kept(mask, mask_type)), _SDPA_DEFAULTS)
    return (way.in_words(), way.is_final) if isinstance(way, ForTorch) else ("", True)


def _kind(query: Tensor, heads: int, reason: str) -> tally.Kind:
    shape: tuple[int, ...] = ()
    if query.dim() == 3 and not query.is_nested and heads:
        shape = len(query), heads, query.shape[1], query.shape[2] // heads
    return tally.Kind(shape, shape, query.dtype, "forward", "torch", reason)
