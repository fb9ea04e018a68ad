"""Holds a traced `score_mod` to the function itself, on whole tensors and autograd."""

import torch

import attnfuse_cpu
import attnfuse_ops
from attnfuse_ops import attention_forward
from attnfuse_ops.masks import tracing

BUILDS = [name for name, runs_here in attnfuse_cpu.instruction_sets().items() if runs_here]


def qkv(q_len=37, kv_len=101):
    return [torch.randn(2, h, n, 16) for h, n in ((4, q_len), (2, kv_len), (2, kv_len))]


def by_hand(q, k, v, score_mod, causal=False):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    b, h, i, j = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = score_mod(scores, b, h, i, j).to(q.dtype).expand_as(scores)
    if causal:
        scores = scores.masked_fill(j - i > k.shape[2] - q.shape[2], -torch.inf)
    return scores.softmax(-1) @ v


def on_the_reference(q, k, v, score_mod, causal=False):
    """The program, as an exported model would run it where no kernel takes it."""
    text, program = tracing._traced(score_mod, q.device)
    program["score_program"] = text
    return attention_forward(q, k, v, [], **program, causal=causal, backend="reference")[0]


def compare(make, captured=(), attend=attnfuse_ops.attention, inputs=None, **call):
    """`make(*captured)` gives the function. Errors may be a few times those of float32 by hand."""
    inputs = [*(inputs or qkv()), *captured]
    upstream = torch.randn_like(inputs[0])

    def results(attend, dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        out = attend(*leaves[:3], score_mod=make(*leaves[3:]), **call)
        gradients = torch.autograd.grad(out, leaves, upstream.to(dtype), materialize_grads=True)
        return out, *gradients

    runs = (attend, torch.float32), (by_hand, torch.float32), (by_hand, torch.float64)
    for got, plain, want in zip(*(results(*run) for run in runs), strict=True):
        allowed = 4 * (plain - want).abs().max() + 2e-5 * want.abs().max().clamp(min=1)
        assert (got - want).abs().max() <= allowed
