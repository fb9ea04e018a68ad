"""The cache on a GPU: every backend, no waiting, and CUDA graphs."""

import copy

import pytest
import torch

import attnfuse_core
import attnfuse_ops
from attnfuse_ops.runtime.first_use import verdicts
from attnfuse_ops.runtime.plans import forget
from tests.cache.harness import (
    CONSTANT_VARIANTS,
    SDPA_VARIANTS,
    STORAGES,
    VARIANTS,
    check_a_constant_part,
    check_decoding,
    over_the_kinds,
    poison,
    with_a_constant_part,
)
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
@pytest.mark.parametrize("window", [None, 7])
@pytest.mark.parametrize("storage", [None, *STORAGES], ids=str)
def test_agrees_with_a_list(storage, window, paging):
    Machine(0, device="cuda", storage=storage, window=window, **paging).run(100)


@pytest.mark.parametrize("page_size", [None, 16, 256])
@pytest.mark.parametrize("tokens", [1, 40])
def test_cudnn_reads_no_further_than_a_step_clears(tokens, page_size):
    new = {"dtype": torch.bfloat16, "device": "cuda"}
    cache = attnfuse_ops.KVCache(4, 2048, 2, 128, page_size=page_size, **new)
    q, (k, v) = torch.randn(4, 8, tokens, 128, **new), torch.randn(2, 4, 2, 1100, 128, **new)
    lens = torch.tensor([0, 127, 128, 1100], device="cuda")
    attnfuse_ops.attention(q[:, :, :0], k, v, cache=cache, kv_lens=lens)
    poison(cache)
    twin, step = copy.deepcopy(cache), (q, k[:, :, :tokens], v[:, :, :tokens])
    try:
        kernel = attnfuse_ops.explain(*step, causal=True, cache=cache, backend="cudnn").kernel
    except attnfuse_core.UnsupportedError as refusal:
        pytest.skip(str(refusal))
    assert "copies" not in kernel
    out = attnfuse_ops.attention(*step, causal=True, cache=cache, backend="cudnn")
    expected = attnfuse_ops.attention(*step, causal=True, cache=twin, backend="reference")
    allowed = 2 * torch.finfo(out.dtype).eps * expected.abs().max().item()
    torch.testing.assert_close(out, expected, rtol=0, atol=allowed)


def the_kernels_passed_their_check():
    found = [x.serves for key, x in verdicts._VERDICTS.items() if type(key) is tuple]
    return found and all(found)


def test_the_first_check_of_the_kernels_may_wait_though_the_caller_may_not(monkeypatch):
    cache = attnfuse_ops.KVCache(1, 8, 1, 64, dtype=torch.float16, device="cuda")
    k = torch.randn(1, 1, 2, 64, dtype=torch.float16, device="cuda")
    monkeypatch.setattr(verdicts, "_VERDICTS", {})
    forget()
    torch.cuda.set_sync_debug_mode("error")
    try:
        attnfuse_ops.attention(k[:, :, :0], k, k, cache=cache)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert the_kernels_passed_their_check() and cache.lengths.tolist() == [2]


def test_the_kernels_take_the_pages_that_torch_takes_in_a_large_batch():
    """The interpreter has no threads, so only here could a missing barrier show."""
    ours = attnfuse_ops.KVCache(600, 512, 1, 8, dtype=torch.float16, device="cuda", page_size=2)
    theirs = copy.deepcopy(ours)
    for count in (301, 1, 1, 2, 5, 1):
        k = torch.randn(500, 1, count, 8, dtype=torch.float16, device="cuda")
        slots, parents = torch.randperm(600)[:500].cuda(), torch.randint(600, (600,))
        for cache, backend in ((ours, None), (theirs, "-triton")):
            attnfuse_ops.attention(k[:, :, :0], k, k, cache=cache, slots=slots, backend=backend)
            cache.reorder(parents)
        assert the_kernels_passed_their_check()
        assert torch.equal(ours.lengths, theirs.lengths) and torch.equal(ours.table, theirs.table)
    for slot in range(0, 600, 7):
        assert all(map(torch.equal, ours.read(slot), theirs.read(slot)))


@over_the_kinds
@pytest.mark.parametrize(
    ("kind", "count"), [({}, 1), ({"storage": torch.int8, "window": 3}, 1), ({"window": 3}, 20)]
)
def test_a_step_waits_for_nothing_and_replays_from_a_cuda_graph(kind, count, paging):
    cache = attnfuse_ops.KVCache(
        2, 64 * count, 2, 64, dtype=torch.float16, device="cuda", **kind, **paging
    )
    new = torch.randn(3, 2, 2, count, 64, dtype=torch.float16, device="cuda")
    options = {"causal": True, "slots": torch.tensor([1, 0], device="cuda")}
    options["window"] = cache.window, 0
    attnfuse_ops.attention(*new, cache=cache, **options)
    twin, graph = copy.deepcopy(cache), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # A wait would fail the capture.
        out = attnfuse_ops.attention(*new, cache=cache, **options)
    for _ in range(20):
        new.normal_()
        graph.replay()
        torch.testing.assert_close(out, attnfuse_ops.attention(*new, cache=twin, **options))
    assert cache.lengths.tolist() == [21 * count] * 2


@pytest.mark.parametrize("variant", CONSTANT_VARIANTS.values(), ids=CONSTANT_VARIANTS)
@pytest.mark.parametrize(
    ("storage", "dtype", "kind"),
    [
        (torch.int8, torch.bfloat16, {"dim": 128}),
        (torch.int8, torch.float32, {"dim": 136, "window": 20}),
        (torch.float8_e4m3fn, torch.float16, {"page_size": 4}),
    ],
    ids=["int8", "int8_window", "e4m3_paged"],
)
def test_keys_with_a_large_constant_part(storage, dtype, kind, variant):
    check_a_constant_part("triton", storage, [70, 1, 1], dtype, "cuda", variant=variant, **kind)
    assert the_kernels_passed_their_check()


@over_the_kinds
@pytest.mark.parametrize("backend", [None, "-triton"])
def test_a_cuda_graph_finds_the_center_of_each_new_sequence(backend, paging):
    kind = {"dtype": torch.float16, "device": "cuda"}
    cache = attnfuse_ops.KVCache(2, 16, 2, 64, storage=torch.int8, **kind, **paging)
    new, graph = torch.randn(3, 2, 2, 1, 64, **kind), torch.cuda.CUDAGraph()
    attnfuse_ops.attention(*new, cache=cache, backend=backend)
    with torch.cuda.graph(graph):
        out = attnfuse_ops.attention(*new, cache=cache, backend=backend)
    for sign in (1, -1):
        cache.reset()
        q, k, v = torch.randn(3, 2, 2, 16, 64, **kind)
        k = sign * with_a_constant_part(k)
        for step in torch.stack([q, k, v]).split(1, dim=3):
            new.copy_(step)
            graph.replay()
        exact = (q[:, :, -1:].double() @ k.double().mT / 8).softmax(-1) @ v.double()
        assert (out - exact).norm() < 0.02 * exact.norm()
