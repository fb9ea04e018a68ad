"""Forward and backward: a call is put in the terms of torch's kernel, and its results in ours."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnfuse_core import (
    Feature,
    Gradients,
    Outputs,
    Problem,
    Tensors,
    as_bhsd,
    empty_outputs,
    from_bhsd,
)
from attnfuse_core.torch_private import no_autocast
from attnfuse_sdpa.bias import SpecialRows, fold, has_band, needs_bias, real_tokens
from attnfuse_sdpa.choice import kernel_for
from attnfuse_sdpa.dropout import with_dropout
from attnfuse_sdpa.kernels import Kernel, KernelArguments, is_aligned


def forward(problem: Problem, tensors: Tensors) -> Outputs:
    if _is_empty(problem) or not len(tensors.k):  # k may be a page pool with no pages.
        out, lse = empty_outputs(tensors, problem.layout)
        return Outputs(out.zero_(), lse.fill_(-torch.inf))
    kernel = kernel_for(problem)
    with no_autocast():
        call, rows = _translate(problem, tensors, kernel)
        out, lse = with_dropout(kernel, problem, tensors.seed).forward(call)
    if rows is not None:
        out, lse = out.masked_fill_(rows.masked, 0), rows.lse_from_kernel(lse)
    return Outputs(from_bhsd(_narrow(out, problem.v_head_dim), problem.layout), lse)


def backward(
    problem: Problem, tensors: Tensors, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
) -> Gradients:
    inputs = {name: x for name, x in tensors.differentiable().items() if name in problem.gradients}
    if _is_empty(problem):
        return {name: x.new_zeros(x.shape) for name, x in inputs.items()}
    kernel = kernel_for(problem)
    with no_autocast():
        call, rows = _translate(problem, tensors, kernel)
        out, grad_out = (as_bhsd(x, problem.layout) for x in (outputs.out, grad_out))
        lse = outputs.lse.contiguous()  # The GPU's flash kernel ignores its strides.
        if rows is not None and call.bias is not None:
            lse, grad_out = rows.lse_for_kernel(lse), grad_out.masked_fill(rows.masked, 0)
            if problem.biases and Feature.LSE in kernel.features:
                # The kernel rebuilds probabilities from lse. Gradients are linear in each row of
                # grad_out, so that is where a row's wrong total can be divided out.
                overcount = rows.overcount(call.bias, problem.kv_len)
                grad_out = (grad_out / overcount.to(lse.dtype)).to(problem.dtype)
        out, grad_out = (_fit(x, call.v.shape[-1], kernel) for x in (out, grad_out))
        passes = with_dropout(kernel, problem, tensors.seed)
        grad_q, grad_k, grad_v, *grad_bias = passes.backward(call, Outputs(out, lse), grad_out)

        if problem.scale <= 0:
            grad_q = grad_q * _sign(problem)
        if grad_k.shape[1] != problem.kv_heads:
            grad_k, grad_v = (x.unflatten(1, (-1, problem.group)).sum(2) for x in (grad_k, grad_v))
        qkv = {"q": grad_q, "k": grad_k, "v": grad_v}
        return {
            name: from_bhsd(_narrow(qkv[name], x.shape[-1]), problem.layout)
            if name in qkv
            else grad_bias[0].sum_to_size(x.shape).to(x.dtype, copy=len(problem.biases) > 1)
            for name, x in inputs.items()
        }


def _translate(
    problem: Problem, tensors: Tensors, kernel: Kernel
) -> tuple[KernelArguments, SpecialRows | None]:
    q = as_bhsd(tensors.q, problem.layout)
    if tensors.page_table is None:
        k, v = (as_bhsd(x, problem.layout) for x in tensors[1:3])
    else:
        k, v = (_gather(pool, tensors.page_table, problem) for pool in tensors[1:3])
    # The kernels multiply masked values by zero, so a NaN in padding would still spread.
    if tensors.q_lens is not None:
        q = q.where(real_tokens(tensors.q_lens, problem.q_len), 0)
    if tensors.kv_lens is not None:
        real = real_tokens(tensors.kv_lens, problem.kv_len, tensors.kv_starts)
        k, v = k.where(real, 0), v.where(real, 0)
    if problem.scale <= 0:  # The kernels would also scale the -inf of the causal mask.
        q = q * _sign(problem)
    if problem.group > 1 and not kernel.groups_heads:
        k, v = (x.repeat_interleave(problem.group, dim=1) for x in (k, v))

    dims = [max(problem.head_dim, 1), max(problem.v_head_dim, 1)]
    dims = [max(dims)] * 2 if kernel.equal_head_dims else dims
    head_dim, v_head_dim = (dim + -dim % kernel.alignment for dim in dims)
    bias, rows = None, None
    if needs_bias(problem, kernel):
        bias, rows = fold(problem, tensors, kernel)
    call = KernelArguments(
        q=_fit(q, head_dim, kernel),
        k=_fit(k, head_dim, kernel),
        v=_fit(v, v_head_dim, kernel),
        bias=bias,
        causal=bias is None and has_band(problem),
        scale=abs(problem.scale) or 1.0,
        training=problem.training,
        trains_bias=problem.training and Feature.BIAS_GRADIENT in problem.features,
    )
    return call, rows


def _gather(pool: Tensor, table: Tensor, problem: Problem) -> Tensor:
    """[B, Hkv, Skv, D] out of pages. Past a sequence's end, the table may hold anything."""
    positions, size = torch.arange(problem.kv_len, device=pool.device), pool.shape[2]
    pages = table[:, positions // size]
    rows = pool[pages.clamp(0, len(pool) - 1), :, positions % size]
    if problem.left is not None:  # Behind a window it may hold -1, and page 0 may hold NaN.
        rows.masked_fill_(pages[:, :, None, None] < 0, 0)
    return rows.transpose(1, 2)


def _fit(x: Tensor, head_dim: int, kernel: Kernel) -> Tensor:
    """x as the kernel can read it. Zeros that widen a head change no product."""
    if x.shape[-1] != head_dim:
        x = pad(x, (0, head_dim - x.shape[-1]))
    return x if is_aligned(x, kernel.alignment) else x.new_empty(x.shape).copy_(x)


def _narrow(x: Tensor, head_dim: int) -> Tensor:
    return x if x.shape[-1] == head_dim else x[..., :head_dim]


def _sign(problem: Problem) -> int:
    return (problem.scale > 0) - (problem.scale < 0)


def _is_empty(problem: Problem) -> bool:
    return 0 in (problem.batch, problem.q_heads, problem.q_len, problem.kv_len)
