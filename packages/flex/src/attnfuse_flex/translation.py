"""A call in FlexAttention's terms: one function for its scores, and one for its mask."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from attnfuse_core import Outputs, Problem, ScoreMod, Tensors
from attnfuse_core.sequences import sequences_of
from attnfuse_core.sparse import dense_mask
from attnfuse_flex import flash

# Each function, and each mix of arguments, is a graph of its own.
_MAX_GRAPHS = 256
# For a CPU, Inductor writes invalid C++ for `create_block_mask`.
_BLOCK_MASK_DEVICES = ("cuda",)


def forward(problem: Problem, tensors: Tensors, score_mod: ScoreMod) -> Outputs:
    queries, keys = sequences_of(problem, tensors)
    # Padding must be zeroed, since 0 * NaN is NaN.
    qkv = [queries.pad(tensors.q), keys.pad(tensors.k), keys.pad(tensors.v)]
    mask = tensors.mask
    if tensors.sparse_queries is not None and tensors.sparse_runs is not None:
        mask = dense_mask(tensors.sparse_queries, tensors.sparse_runs, problem.kv_len)
    call = problem, mask, tensors.alibi, score_mod, qkv, queries.lengths, keys.lengths
    if torch.compiler.is_compiling():
        out, lse = _flex(*call)
    else:
        with torch.compiler.config.patch(recompile_limit=_MAX_GRAPHS):  # type: ignore[attr-defined]
            run = functools.partial(_compiled(problem.device.type), *call)
            out, lse = flash.on_the_best_kernel(problem, run, tensors.q)

    if lse is None:
        lse = out.new_empty(0)
    else:
        if tensors.sinks is not None:
            out, lse = _with_sinks(out, lse, tensors.sinks.float()[:, None, None])
        lse = queries.unpad_lse(lse).contiguous()
    return Outputs(queries.unpad(out).contiguous(), lse)


@functools.cache
def _compiled(device: str) -> Callable[..., tuple[Tensor, Tensor | None]]:
    return torch.compile(_flex, fullgraph=True, dynamic=False if device == "cpu" else None)


def needs_lse(problem: Problem) -> bool:
    return problem.return_lse or problem.has_sinks


def _flex(
    problem: Problem,
    mask: Tensor | None,
    alibi: Tensor | None,
    score_mod: ScoreMod,
    qkv: list[Tensor],
    q_lens: Tensor,
    kv_lens: Tensor,
    kernel: flash.Kernel = flash.DEFAULT,
) -> tuple[Tensor, Tensor | None]:
    """[B, Hq, Sq, Dv] and, if it is needed, [B, Hq, Sq, 1]."""
    batch, heads, q_len, kv_len = problem.batch, problem.q_heads, problem.q_len, problem.kv_len
    softcap, left, right = problem.softcap, problem.left, problem.right
    shifted = problem.align == "bottom_right"
    q_lens, kv_lens = q_lens[:, 0], kv_lens[:, 0]
    mask = None if mask is None else mask.expand(batch, heads, q_len, kv_len)
    slopes = None if alibi is None else alibi.float().expand(batch, heads)

    def distance(b: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return j - i - (kv_lens[b] - q_lens[b]) if shifted else j - i

    def scored(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if softcap is not None:
            score = softcap * torch.tanh(score / softcap)
        score = score_mod(score, b, h, i, j)
        return score if slopes is None else score - slopes[b, h] * distance(b, i, j).abs()

    def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        seen = (i < q_lens[b]) & (j < kv_lens[b])
        if mask is not None:
            seen = seen & mask[b, h, i, j]
        if left is not None:
            seen = seen & (distance(b, i, j) >= -left)
        return seen if right is None else seen & (distance(b, i, j) <= right)

    def scored_and_masked(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return scored(score, b, h, i, j).where(visible(b, h, i, j), -torch.inf)

    hides = problem.uneven or left is not None or right is not None or mask is not None
    function, blocks = scored, None
    if hides and problem.device.type not in _BLOCK_MASK_DEVICES:
        function = scored_and_masked
    elif hides:
        b, h = (batch if problem.uneven else None, None) if mask is None else (batch, heads)
        blocks = create_block_mask(visible, b, h, q_len, kv_len, problem.device, kernel.block_size)
    q, k, v = qkv
    options: Any = {"BACKEND": kernel.backend}
    call = functools.partial(
        flex_attention,
        q,
        k,
        v,
        function,
        blocks,
        problem.scale,
        enable_gqa=True,
        kernel_options=options,
    )
    if not needs_lse(problem):
        return call(), None
    out, auxiliary = call(return_aux=AuxRequest(lse=True))
    return out, auxiliary.lse[..., None]


def _with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """A sink takes its share of each row. Rows with no key are kept out of the arithmetic."""
    seen = lse != -torch.inf
    lse = lse.where(seen, 0)
    total = torch.logaddexp(lse, sinks)
    return (out * torch.exp(lse - total)).to(out.dtype), total.where(seen, sinks)
