"""Each private name of torch still does what we use it for."""

import torch

from attnfuse_flex import torch_private


def test_the_cpu_kernel_needs_avx2():
    has_vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    assert has_vectors == torch_private.HAS_CPU_KERNEL


def test_the_limit_on_graphs_is_raised():
    compiled = torch.compile(lambda x: x + 1, fullgraph=True, dynamic=False, backend="eager")
    with torch_private.recompile_limit(20):
        assert [len(compiled(torch.ones(n))) for n in range(12)] == [*range(12)]
