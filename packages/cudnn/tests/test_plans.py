"""Which plans get built, how many are kept, and what happens when cuDNN rejects one."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import attnfuse_ops
from attnfuse_cudnn import _native, graph_call, plans, spec
from attnfuse_ops.runtime.plans import forget
from tests.conformance.cudnn_model import ModelPlan, modelled_gpu


def noise(*shape):
    return torch.randn(shape).half()


def attend(q, k, v, **options):
    out = attnfuse_ops.attention(q, k, v, **options, backend="cudnn")
    expected = attnfuse_ops.attention(q, k, v, **options, backend="reference")
    torch.testing.assert_close(out, expected, rtol=0, atol=4e-3)
    return out


def rejecting(rejects):
    def build(graph, spec):
        if rejects(graph):
            raise _native.Rejected("no engine for this")
        return ModelPlan(graph)

    return build


def test_buckets_waste_at_most_a_third():
    lengths = range(2, 20000)
    assert all(n <= spec.bucket(n) <= max(1.5 * n, n + 127) for n in lengths)
    assert len(set(map(spec.bucket, lengths))) == 15


@pytest.mark.parametrize("queries", ["one", "all", "packed"])
def test_a_growing_length_builds_few_plans(queries):
    with modelled_gpu() as graphs:
        for length in range(100, 280):
            q = k = noise(1, 1, length, 8)
            if queries == "packed":
                starts = torch.tensor([0, 9, length])
                q = q[0].transpose(0, 1)
                attend(q, q, q, layout="thd", cu_seqlens_q=starts, cu_seqlens_kv=starts)
            else:
                attend(q[:, :, -1:] if queries == "one" else q, k, k, causal=True)
    # Three buckets. Two of them are also met exactly, which needs no lengths.
    assert len(graphs) == (3 if queries == "packed" else spec.EXACT_LENGTHS + 5)


def test_the_cache_is_bounded():
    x = noise(1, 1, 2, 8)
    with modelled_gpu() as graphs:
        for step in range(plans.CACHED_PLANS + 10):
            attnfuse_ops.attention(x, x, x, scale=1 + step, backend="cudnn")
        assert plans.find.cache_info().currsize == plans.CACHED_PLANS < len(graphs)


@pytest.mark.parametrize("layout", ["bhsd", "bshd", "sbhd", "thd"])
def test_fused_qkv_is_read_in_place(layout):
    options = {"layout": layout, "causal": True}
    if layout == "thd":
        starts = torch.tensor([0, 30, 70])
        options |= {"cu_seqlens_q": starts, "cu_seqlens_kv": starts}
    shape = [{"b": 2, "h": 2, "s": 70, "t": 70}[axis] for axis in layout[:-1]]
    qkv = [x.requires_grad_() for x in noise(*shape, 3, 16).unbind(-2)]
    with modelled_gpu(), mock.patch.object(ModelPlan, "execute", autospec=True) as execute:
        attnfuse_ops.attention(*qkv, **options, backend="cudnn").sum().backward()
    bound = [addresses[:3] for (_, addresses, *_), _ in execute.call_args_list]
    assert bound == 2 * [[x.data_ptr() for x in qkv]]


def test_a_packed_gradient_gets_the_strides_of_the_output():
    """Or sm80's backward is wrong."""
    x, starts = noise(30, 2, 16).requires_grad_(), torch.tensor([0, 9, 30])
    with modelled_gpu(arch=80) as graphs:
        out = attend(x, x, x, layout="thd", cu_seqlens_q=starts, cu_seqlens_kv=starts)
        out.backward(noise(30, 4, 16)[:, :2])
    assert {x.strides[2] for graph in graphs for x in graph.operands if "out" in x.name} == {32}


def test_a_plain_call_launches_only_cudnn():
    qkv = [x.requires_grad_() for x in noise(3, 1, 2, 128, 16)]
    with (
        modelled_gpu(),
        mock.patch.object(graph_call, "SequenceKernels", side_effect=AssertionError),
    ):
        attend(*qkv, causal=True).sum().backward()


def test_a_rejected_backward_moves_selection_on_for_good():
    q = noise(1, 1, 128, 8).requires_grad_()
    rejects = mock.Mock(side_effect=lambda graph: graph.backward)
    with modelled_gpu(build=rejecting(rejects)):
        assert attnfuse_ops.explain(q.detach(), q.detach(), q.detach()).backend == "cudnn"
        first = attnfuse_ops.explain(q, q, q)
        assert first.backend != "cudnn"
        assert first.refused["cudnn"] == ["cuDNN rejects the backward graph: no engine for this"]

        rejects.side_effect = lambda graph: False
        forget()
        for cache in (spec.recipe_for, plans.find):
            cache.cache_clear()
        assert attnfuse_ops.explain(q, q, q) == first


def test_rejected_strides_are_copied_away():
    qkv = noise(1, 2, 128, 3, 8).unbind(-2)
    with modelled_gpu(build=rejecting(lambda graph: graph.operands[0].strides[2] != 8)) as graphs:
        attend(*qkv)
    assert [graph.operands[0].strides[2] for graph in graphs] == [8, 24]


def test_an_old_driver_is_refused():
    x = noise(1, 1, 2, 8)
    with modelled_gpu(), mock.patch.object(_native, "driver_version", lambda: 12080):
        assert attnfuse_ops.explain(x, x, x).refused["cudnn"] == [
            "needs a driver for CUDA 13, not 12"
        ]


def test_deterministic_mode_reaches_backward():
    q = noise(1, 1, 128, 8).requires_grad_()
    with modelled_gpu() as graphs:
        torch.use_deterministic_algorithms(True)
        try:
            out = attend(q, q, q)
        finally:
            torch.use_deterministic_algorithms(False)
        out.sum().backward()
    assert [graph.deterministic for graph in graphs if graph.backward] == [True]


def test_checkpointing_draws_the_same_dropout_mask():
    with modelled_gpu():
        for length in range(20, 20 + spec.EXACT_LENGTHS):  # Only training has met these.
            x = noise(1, 1, length, 8).requires_grad_()
            attnfuse_ops.attention(x, x, x, dropout=0.5, backend="cudnn")
        x, outs = noise(1, 1, 50, 8), []
        for training in (False, True):
            torch.manual_seed(0)
            x.requires_grad_(training)
            outs.append(attnfuse_ops.attention(x, x, x, dropout=0.5, backend="cudnn"))
    assert torch.equal(*outs)


def test_threads_share_the_caches():
    inputs = [noise(1, 1, length, 8) for length in range(20, 60)]
    with modelled_gpu() as graphs, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: attend(x, x, x), inputs))
    lengths = {graph.operands[0].dims[2] for graph in graphs}
    assert len(lengths) == spec.EXACT_LENGTHS + 1
