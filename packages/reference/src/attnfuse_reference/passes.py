"""The definition on a whole call, and its gradients. Both hold all [B, Hq, Sq, Skv] scores."""

import torch
from torch import Tensor

from attnfuse_core import Gradients, Outputs, Problem, Tensors, lse_dtype
from attnfuse_core.torch_private import no_autocast
from attnfuse_reference.definition import Definition, distances


def forward(problem: Problem, tensors: Tensors) -> Outputs:
    """Outside an op, autograd can differentiate this, and Dynamo can trace it."""
    traceable = problem.score_mod is not None
    with torch.autocast(problem.device.type, enabled=False) if traceable else no_autocast():
        a = Definition(problem, tensors)
        return Outputs(
            a.queries.unpad(a.out()).to(problem.dtype),
            a.queries.unpad_lse(a.lse()).to(lse_dtype(problem.dtype)),
        )


def backward(
    problem: Problem, tensors: Tensors, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
) -> Gradients:
    """Written out, because autograd is off inside an op. It recomputes, and needs no `outputs`."""

    def to_kv_heads(x: Tensor) -> Tensor:
        return a.keys.unpad(x.unflatten(1, (problem.kv_heads, problem.group)).sum(dim=2))

    with no_autocast():
        a = Definition(problem, tensors)
        p = a.probabilities()
        grad_out = a.queries.pad(grad_out).to(a.dtype)
        grad_p = a.dropped(grad_out @ a.v.mT)

        # Raising one logit takes weight from the whole row; `delta` is what that costs.
        delta = (p * grad_p).sum(dim=-1, keepdim=True)
        if grad_lse is not None:
            delta = delta - a.queries.pad_lse(grad_lse).where(a.is_seeing, 0)
        grad_scores = p * (grad_p - delta)

        before_reset = grad_scores
        if problem.reset_after is not None and tensors.mask is not None:
            before_reset = grad_scores.where(tensors.mask, 0)
        grad_product = problem.scale * before_reset
        if problem.score_program is not None:
            grad_product = (grad_product * a.program.slope()).where(p != 0, 0)
        if problem.softcap is not None:
            grad_product = grad_product * (1 - a.tanh**2)

        gradients = {
            "q": a.queries.unpad(grad_product @ a.k),
            "k": to_kv_heads(grad_product.mT @ a.q),
            "v": to_kv_heads(a.dropped(p).mT @ grad_out),
            "sinks": -(a.p_sink * delta).sum(dim=(0, 2, 3)),
        }
    gradients |= {f"bias{index}": before_reset for index in range(problem.reset_after or 0)}
    if problem.score_program is not None:
        gradients |= a.program.gradients(problem.gradients, grad_scores)
    if "alibi" in problem.gradients:
        gradients["alibi"] = -(grad_scores * distances(problem, a.queries, a.keys)).sum(dim=(2, 3))

    # Every other input is a bias. Whatever was broadcast on the way in is summed on the way out.
    return {
        name: gradients.get(name, grad_scores).sum_to_size(x.shape).to(x.dtype, copy=True)
        for name, x in tensors.differentiable().items()
        if name in problem.gradients
    }
