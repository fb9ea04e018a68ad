"""The CPU kernel's memory, as the benchmarks measure it."""

import pytest
import torch

import attnfuse_ops
from attnfuse_cli.benchmark.timing import peak_bytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_at_32768_tokens_needs_linear_memory(dtype):
    qkv = [torch.randn(1, 1, 32768, 64, dtype=dtype, requires_grad=True) for _ in range(3)]
    upstream = torch.ones_like(qkv[0])
    with torch.profiler.profile(profile_memory=True) as profile:
        out = attnfuse_ops.attention(*qkv, window=(64, 0), backend="cpu")
        torch.autograd.grad(out, qkv, upstream)
    assert 0 < peak_bytes(profile, out.device) < 3 * sum(x.nbytes for x in qkv)
