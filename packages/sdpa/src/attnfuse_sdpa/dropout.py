"""Dropout that follows the call's seed, on kernels that know nothing of it.

torch's own dropout draws from the global generator. Making that follow a seed would mean waiting
for the device to read it, and swapping the generator's state while other threads draw from it.

Instead each key is given twice: once with its value, and once with a value of zero. A query sees
the first if it keeps that key, and the second if it drops it, so its softmax is unchanged.
"""

import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from attnfuse_core import FallbackWarning, Outputs, Problem, lse_dtype
from attnfuse_core.dropout import keep_mask
from attnfuse_core.sequences import Indices
from attnfuse_sdpa.kernels import Kernel, KernelArguments

# The mask is drawn for a few queries at a time, so that its memory stays bounded.
_SCORES_AT_ONCE = 2**23


def with_dropout(kernel: Kernel, problem: Problem, seed: Tensor | None) -> Kernel:
    if seed is None or not problem.dropout:
        return kernel
    return _OnDoubledKeys(kernel, problem, seed)


class _OnDoubledKeys(Kernel):
    def __init__(self, kernel: Kernel, problem: Problem, seed: Tensor) -> None:
        self.kernel, self.problem, self.seed = kernel, problem, seed

    def forward(self, given: KernelArguments) -> Outputs:
        if "sdpa" not in self.problem.named_backends:
            warnings.warn(
                "attnfuse has no fused dropout for this call, and draws the mask with torch's "
                "operators, which is slow. Pass backend='sdpa' to choose that with no warning.",
                FallbackWarning,
                stacklevel=1,
            )
        parts = [self.kernel.forward(part) for _, _, part in self._parts(given)]
        out, lse = (torch.cat(pieces, dim=2) for pieces in zip(*parts, strict=True))
        return Outputs(out, lse)

    def backward(
        self, given: KernelArguments, outputs: Outputs, grad_out: Tensor
    ) -> Sequence[Tensor]:
        assert given.bias is not None, "dropout asks for one"
        keys, dtype = given.k.shape[2], lse_dtype(given.q.dtype)
        inputs = (*given[:3], given.bias) if given.trains_bias else given[:3]
        grad_q, grad_k, grad_v, *grad_bias = (x.new_zeros(x.shape, dtype=dtype) for x in inputs)
        for rows, kept, part in self._parts(given):
            out, lse, upstream = (x[:, :, rows].contiguous() for x in (*outputs, grad_out))
            q, k, v, *bias = self.kernel.backward(part, Outputs(out, lse), upstream)
            grad_q[:, :, rows] = q
            grad_k.add_(k[:, :, :keys]).add_(k[:, :, keys:])
            grad_v.add_(v[:, :, :keys], alpha=1 / (1 - self.problem.dropout))
            if grad_bias:
                share = _rows_of(grad_bias[0], rows)
                seen = bias[0][..., :keys].where(kept, bias[0][..., keys:])
                share.add_(seen.to(dtype).sum_to_size(share.shape))
        return [*(x.to(given.q.dtype) for x in (grad_q, grad_k, grad_v)), *grad_bias]

    def _parts(self, given: KernelArguments) -> Iterator[tuple[slice, Tensor, KernelArguments]]:
        """Some rows of queries, which keys they keep, and the kernel's call for them."""
        assert given.bias is not None, "dropout asks for one"
        problem = self.problem
        k = torch.cat([given.k, given.k], dim=2)
        v = torch.cat([given.v / (1 - problem.dropout), torch.zeros_like(given.v)], dim=2)
        step = max(_SCORES_AT_ONCE // (problem.batch * problem.q_heads * problem.kv_len), 1)
        every = Indices.of(problem)
        for start in range(0, problem.q_len, step):
            rows = slice(start, start + step)
            kept = keep_mask(problem, self.seed, every._replace(queries=every.queries[rows]))
            bias = _rows_of(given.bias, rows)
            bias = torch.cat([bias.where(kept, -torch.inf), bias.where(~kept, -torch.inf)], dim=3)
            yield rows, kept, given._replace(q=given.q[:, :, rows], k=k, v=v, bias=bias)


def _rows_of(bias: Tensor, rows: slice) -> Tensor:
    return bias if bias.shape[2] == 1 else bias[:, :, rows]
