"""Steps on the cuDNN backend, around a model of cuDNN, with Triton's kernels appending."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import attnfuse_ops
from attnfuse_core.problem import PADDING_TILE
from attnfuse_cudnn.sequences import SequenceKernels
from tests.cache.harness import as_on_a_device, check_decoding, over_the_kinds, poison
from tests.cache.kernels import bookkeeping_kernels
from tests.conformance import interpreter
from tests.conformance.cudnn_model import ModelPlan, modelled_gpu

pytestmark = interpreter.MARKS
T = torch.tensor
VARIANTS = ["plain", "window", "softcap", "sinks", "alibi"]


@over_the_kinds
@pytest.mark.parametrize("variant", VARIANTS)
def test_on_copies_where_torch_appends(variant, paging, monkeypatch):
    as_on_a_device(monkeypatch)
    with modelled_gpu():
        check_decoding("cudnn", variant, paging, torch.float16, steps=[20, 17])


@pytest.fixture
def in_place():
    """The model reads to the end of a length's tile, and nothing may copy keys for it."""
    copy_rows = SequenceKernels.copy_rows

    def copy_queries(self, of_keys, *rest):
        assert not of_keys
        copy_rows(self, of_keys, *rest)

    with (
        bookkeeping_kernels() as failures,
        modelled_gpu(build=lambda graph, spec: ModelPlan(graph, PADDING_TILE)) as graphs,
        mock.patch.object(SequenceKernels, "copy_rows", copy_queries),
    ):
        yield graphs
    assert not failures


@pytest.mark.sweep
@over_the_kinds
@pytest.mark.parametrize("variant", VARIANTS)
def test_in_place(variant, paging, in_place):
    check_decoding("cudnn", variant, paging, torch.float16, steps=[20, 3, 1])


def noise(*shape):
    return torch.randn(shape).half()


def check_step(cache, slots, layout="bhsd"):
    """One more token for these slots gives what SDPA gives on all that they then hold."""
    q, k, v = noise(3, len(slots), 1, 1, 8)
    call = {"cache": cache, "slots": T(slots), "causal": True, "layout": layout}
    new = q, k, v
    if layout == "thd":
        new, call["cu_seqlens_q"] = [x[:, 0] for x in new], torch.arange(len(slots) + 1)
    assert str(attnfuse_ops.explain(*new, **call)).startswith("runs on cudnn (sdpa)")
    out = attnfuse_ops.attention(*new, **call).view_as(q)
    for b, slot in enumerate(slots):
        expected = scaled_dot_product_attention(
            q[b].float(), *(x.float() for x in cache.read(slot))
        )
        torch.testing.assert_close(out[b].float(), expected, rtol=0, atol=2e-3)


def add(cache, slot, count, value=None):
    k = noise(1, 1, count, 8) if value is None else torch.full((1, 1, count, 8), value).half()
    attnfuse_ops.attention(k[:, :, :0], k, k, cache=cache, slots=slot)


def truncated(cache):
    add(cache, 1, 140, torch.nan)
    cache.rollback([0, 140, 0])


def freed_and_reused(cache):
    add(cache, 0, 200, torch.nan)
    cache.free([0, 1])
    add(cache, 1, 130)


def beside_a_sequence_of_nan(cache):
    cache.free(1)
    add(cache, 0, 200, torch.inf)
    add(cache, 1, 3)


def sharing_a_page_that_goes_on_in_nan(cache):
    cache.reorder([1, 1, 2])
    add(cache, 0, 20, torch.nan)


def left_with_such_a_page(cache):
    sharing_a_page_that_goes_on_in_nan(cache)
    cache.free(0)


PASTS = [
    truncated,
    freed_and_reused,
    beside_a_sequence_of_nan,
    sharing_a_page_that_goes_on_in_nan,
    left_with_such_a_page,
    poison,
]


@pytest.mark.sweep(always=lambda page_size, past: page_size == 16)
@pytest.mark.parametrize("page_size", [None, 16, 256])
@pytest.mark.parametrize("past", PASTS, ids=lambda past: past.__name__)
def test_no_nan_from_the_past_reaches_cudnn(past, page_size, request):
    """Nor does it matter who left it there, as for a cache that an older release pickled."""
    cache = attnfuse_ops.KVCache(3, 512, 1, 8, dtype=torch.float16, page_size=page_size)
    add(cache, 1, 126)
    past(cache)
    cache, before = pickle.loads(pickle.dumps(cache)), copy.deepcopy(cache)
    graphs = request.getfixturevalue("in_place")
    for layout in ("bhsd", "thd", "bhsd"):  # The last of these enters a new tile.
        check_step(cache, [2, 1], layout)
    assert all("k_pages" in [x.name for x in graph.operands] for graph in graphs)
    torch.testing.assert_close(cache.read(0), before.read(0), rtol=0, atol=0, equal_nan=True)


def test_packed_steps_of_nearby_batches_share_a_plan(in_place):
    cache = attnfuse_ops.KVCache(8, 32, 1, 8, dtype=torch.float16, page_size=16)
    check_step(cache, [0, 1, 2, 3, 4], "thd")
    built = len(in_place)
    check_step(cache, [7, 6, 5, 4, 3, 2, 1], "thd")
    assert len(in_place) == built


def test_queries_that_add_no_key_to_shared_pages_get_copies():
    cache = attnfuse_ops.KVCache(3, 32, 1, 8, dtype=torch.float16, page_size=16)
    add(cache, 1, 5)
    sharing_a_page_that_goes_on_in_nan(cache)
    q = noise(1, 1, 17, 8)
    call = {"cache": cache, "slots": 1, "backend": "cudnn"}
    with bookkeeping_kernels(), modelled_gpu():
        assert "copies" in attnfuse_ops.explain(q, q[:, :, :0], q[:, :, :0], **call).kernel
        assert attnfuse_ops.attention(q, q[:, :, :0], q[:, :, :0], **call).isfinite().all()
    assert cache.read(0)[0][:, 5:].isnan().all()
