"""Each private name of torch still does what we use it for."""

import torch

from attnfuse_flex import torch_private


def test_the_cpu_kernel_needs_avx2():
    has_vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    assert has_vectors == torch_private.HAS_CPU_KERNEL
