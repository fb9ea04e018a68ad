"""What attention means, and its derivative. Both hold the whole [B, Hq, Sq, Skv] score matrix."""

import functools

import torch
from torch import Tensor

from attnfuse_core import Gradients, Outputs, Problem, ScoreMod, Tensors, lse_dtype
from attnfuse_core.dropout import keep_mask
from attnfuse_core.fp8 import dequantized
from attnfuse_core.scores import over_every_score
from attnfuse_core.sparse import dense_mask
from attnfuse_core.torch_private import no_autocast
from attnfuse_reference.programs import Evaluation
from attnfuse_reference.sequences import Sequences


class _Attention:
    """Everything up to the last product, on padded tensors in the accumulation dtype."""

    def __init__(self, problem: Problem, tensors: Tensors) -> None:
        dtypes = [lse_dtype(problem.dtype), *(bias.dtype for bias in problem.biases)]
        self.dtype = dtype = functools.reduce(torch.promote_types, dtypes)
        self.queries = queries = Sequences.of_queries(problem, tensors)
        self.keys = keys = Sequences.of_keys(problem, tensors)
        self.q = queries.pad(tensors.q).to(dtype)
        self.k = keys.pad(tensors.k).to(dtype).repeat_interleave(problem.group, dim=1)
        self.v = keys.pad(tensors.v).to(dtype).repeat_interleave(problem.group, dim=1)

        self.distance, visible = visibility(problem, tensors, queries, keys)

        # A key that no query sees may hold anything, and a weight of 0 would not silence a NaN.
        is_seen = visible.any(dim=-2)[..., None]
        self.k, self.v = self.k.where(is_seen, 0), self.v.where(is_seen, 0)

        # The cap comes before every mask: capping -inf would unhide a key.
        scores = problem.scale * (self.q @ self.k.mT)
        if problem.softcap is not None:
            self.tanh = torch.tanh(scores / problem.softcap)
            scores = problem.softcap * self.tanh
        if problem.score_mod is not None:
            # What it makes of a hidden score, even NaN, must not reach the gradients of q and k.
            scores = _modified(scores.where(visible, 0), problem.score_mod).to(dtype)
        if problem.score_program is not None:
            self.program = Evaluation(problem.score_program, tensors, scores.where(visible, 0))
            scores = self.program.result()
        for index, bias in enumerate(tensors.biases):
            if index == problem.reset_after and tensors.mask is not None:
                scores = scores.where(tensors.mask, 0)
            scores = scores + bias
        if tensors.alibi is not None:
            scores = scores - tensors.alibi.to(dtype)[..., None, None] * self.distance.abs()

        scores = scores.where(visible, -torch.inf)
        if problem.score_program is not None:
            self.program.check(scores != -torch.inf)

        # The sink is one more column of the softmax, with no value behind it.
        sink = scores.new_full((*scores.shape[:-1], 1), -torch.inf)
        if tensors.sinks is not None:
            sink = tensors.sinks.to(dtype)[:, None, None].expand_as(sink)
        weights, self.lse = _softmax(torch.cat([scores, sink], dim=-1))
        self.p, self.p_sink = weights[..., :-1], weights[..., -1:]

        self.dropout_factor: Tensor | float = 1.0
        if problem.dropout and tensors.seed is not None:
            self.dropout_factor = keep_mask(problem, tensors.seed).to(dtype) / (1 - problem.dropout)


def visibility(
    problem: Problem, tensors: Tensors, queries: Sequences, keys: Sequences
) -> tuple[Tensor, Tensor]:
    """How far each key lies past each query's diagonal, and whether that query sees it."""
    diagonal = queries.positions[None]
    if problem.align == "bottom_right":
        diagonal = diagonal + keys.lengths - queries.lengths
    distance = keys.positions - diagonal[:, None, :, None]

    visible = queries.real[:, None, :, None] & keys.real[:, None, None, :]
    if tensors.mask is not None and problem.reset_after is None:
        visible = visible & tensors.mask
    if tensors.sparse_queries is not None and tensors.sparse_runs is not None:
        visible = visible & dense_mask(tensors.sparse_queries, tensors.sparse_runs, problem.kv_len)
    if problem.left is not None:
        visible = visible & (distance >= -problem.left)
    if problem.right is not None:
        visible = visible & (distance <= problem.right)

    for index, bias in enumerate(tensors.biases):
        if index >= (problem.reset_after or 0):
            visible = visible & (bias != -torch.inf)
    return distance, visible


def _modified(scores: Tensor, score_mod: ScoreMod) -> Tensor:
    """Applies `score_mod` to each score, with its four indices."""
    if scores.numel() == 0:
        return scores
    indices = [torch.arange(n, device=scores.device) for n in scores.shape]
    return over_every_score(score_mod, takes_score=True)(scores, *indices)


def _softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Softmax and the log of its denominator. A row of -inf gives zeros and -inf, not NaN."""
    peak = logits.detach().amax(dim=-1, keepdim=True)
    peak = peak.where(peak != -torch.inf, 0)
    exponentials = torch.exp(logits - peak)
    total = exponentials.sum(dim=-1, keepdim=True)
    seen = total != 0
    total = total.where(seen, 1)
    return exponentials / total, (peak + total.log()).where(seen, -torch.inf)


def _attend(problem: Problem, tensors: Tensors) -> Outputs:
    a = _Attention(problem, dequantized(tensors, torch.float32))
    out = (a.p * a.dropout_factor) @ a.v
    return Outputs(
        a.queries.unpad(out).to(problem.dtype),
        a.queries.unpad_lse(a.lse).to(lse_dtype(problem.dtype)),
    )


def forward(problem: Problem, tensors: Tensors) -> Outputs:
    """Outside an op, autograd can differentiate this, and Dynamo can trace it."""
    traceable = problem.score_mod is not None
    with torch.autocast(problem.device.type, enabled=False) if traceable else no_autocast():
        return _attend(problem, tensors)


def forward_fp8(problem: Problem, tensors: Tensors, descale: Tensor) -> Outputs:
    """`forward`, with the scales apart from the other tensors."""
    return forward(problem, tensors._replace(descale=descale))


def backward(
    problem: Problem, tensors: Tensors, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
) -> Gradients:
    """Written out, because autograd is off inside an op. It recomputes, and needs no `outputs`."""

    def to_kv_heads(x: Tensor) -> Tensor:
        return a.keys.unpad(x.unflatten(1, (problem.kv_heads, problem.group)).sum(dim=2))

    with no_autocast():
        a = _Attention(problem, tensors)
        grad_out = a.queries.pad(grad_out).to(a.dtype)
        grad_p = (grad_out @ a.v.mT) * a.dropout_factor

        # Raising one logit takes weight from the whole row; `delta` is what that costs.
        delta = (a.p * grad_p).sum(dim=-1, keepdim=True)
        if grad_lse is not None:
            delta = delta - a.queries.pad_lse(grad_lse).where(a.lse != -torch.inf, 0)
        grad_scores = a.p * (grad_p - delta)

        before_reset = grad_scores
        if problem.reset_after is not None and tensors.mask is not None:
            before_reset = grad_scores.where(tensors.mask, 0)
        grad_product = problem.scale * before_reset
        if problem.score_program is not None:
            grad_product = (grad_product * a.program.slope()).where(a.p != 0, 0)
        if problem.softcap is not None:
            grad_product = grad_product * (1 - a.tanh**2)

        gradients = {
            "q": a.queries.unpad(grad_product @ a.k),
            "k": to_kv_heads(grad_product.mT @ a.q),
            "v": to_kv_heads((a.p * a.dropout_factor).mT @ grad_out),
            "sinks": -(a.p_sink * delta).sum(dim=(0, 2, 3)),
        }
    gradients |= {f"bias{index}": before_reset for index in range(problem.reset_after or 0)}
    if "score_floats" in problem.gradients:
        gradients["score_floats"] = a.program.gradient_of_floats(grad_scores)
    if "alibi" in problem.gradients:
        gradients["alibi"] = -(grad_scores * a.distance.abs()).sum(dim=(2, 3))

    # Every other input is a bias. Whatever was broadcast on the way in is summed on the way out.
    return {
        name: gradients.get(name, grad_scores).sum_to_size(x.shape).to(x.dtype, copy=True)
        for name, x in tensors.differentiable().items()
        if name in problem.gradients
    }
