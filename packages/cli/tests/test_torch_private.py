import itertools

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnfuse_cli.torch_private import Stopwatch, fused_sdpa_kernels, stall_gpu


def test_a_profile_names_each_fused_call_and_no_other():
    x = torch.ones(1, 1, 4, 8)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for kernel in (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH, SDPBackend.FLASH_ATTENTION):
            with sdpa_kernel(kernel):
                torch.nn.functional.scaled_dot_product_attention(x, x, x)
    assert list(fused_sdpa_kernels(profile)) == ["flash_attention_for_cpu"] * 2


def test_a_stall_reaches_torchs_spinning_kernel(monkeypatch):
    stalls = []
    monkeypatch.setattr(torch._C, "_cuda_sleep", stalls.append)
    stall_gpu(7)
    assert stalls == [7]


def test_a_stopwatch_counts_its_ops_in_forward_and_backward(monkeypatch):
    monkeypatch.setattr("time.perf_counter", itertools.count().__next__)
    with Stopwatch([torch.ops.aten.mm, torch.ops.aten.addmm]) as stopwatch:
        torch.nn.Linear(2, 2)(torch.ones(3, 2)).relu().sum().backward()
    assert stopwatch.seconds == 2
