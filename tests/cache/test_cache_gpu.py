"""The cache on a GPU: every backend, no waiting, and CUDA graphs."""

import copy

import pytest
import torch

import attnfuse
from tests.cache.harness import SDPA_VARIANTS, VARIANTS, check_decoding, over_the_kinds
from tests.cache.state_machine import Machine

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CASES = [
    *((backend, variant) for backend in (None, "triton", "reference") for variant in VARIANTS),
    *(("sdpa", variant) for variant in SDPA_VARIANTS),
]


@over_the_kinds
@pytest.mark.parametrize(("backend", "variant"), CASES)
def test_equals_a_full_pass(backend, variant, paging):
    check_decoding(backend, variant, paging, torch.float16, "cuda")


@over_the_kinds
def test_agrees_with_a_list(paging):
    Machine(0, device="cuda", **paging).run(100)


@over_the_kinds
def test_a_step_waits_for_nothing_and_replays_from_a_cuda_graph(paging):
    cache = attnfuse.KVCache(2, 64, 2, 64, dtype=torch.float16, device="cuda", **paging)
    new = torch.randn(3, 2, 2, 1, 64, dtype=torch.float16, device="cuda")
    options = {"causal": True, "slots": torch.tensor([1, 0], device="cuda")}
    attnfuse.attention(*new, cache=cache, **options)
    twin, graph = copy.deepcopy(cache), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # A wait would fail the capture.
        out = attnfuse.attention(*new, cache=cache, **options)
    for _ in range(20):
        new.normal_()
        graph.replay()
        torch.testing.assert_close(out, attnfuse.attention(*new, cache=twin, **options))
    assert cache.lengths.tolist() == [21, 21]
