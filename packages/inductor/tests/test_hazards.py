"""Code that invites a wrong rewrite or a crash. Fused or not, it must compile and equal eager."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import attnfuse_inductor
from packages.inductor.tests.harness import noise, run_fused

MIN = torch.finfo(torch.float32).min


def sites(*fused, training=True, **settings):
    def test_of(attend):
        def test():
            run = run_fused(attend, *noise(4, 4, 4, 4, count=4), training=training, **settings)
            assert tuple(site.fused for site in run.sites) == fused, run.sites

        return test

    return test_of


@sites(True)
def test_a_bias_is_copied_into_zeros(q, k, v, m):
    return (q @ k.mT + torch.zeros(4, 4, 4, 4).copy_(m)).softmax(-1) @ v


@sites(False)
def test_the_scores_are_overwritten(q, k, v, m):
    return (q @ k.mT).copy_(m).softmax(-1) @ v


@sites(True)
def test_the_result_is_overwritten(q, k, v, m):
    return ((q @ k.mT).softmax(-1) @ v).copy_(m).mT.contiguous()


@sites(True, training=False)
def test_a_functional_copy_of_k(q, k, v, m):
    return (q @ torch.ops.aten.copy(k * 2, m).mT).softmax(-1) @ v


@sites(False, training=False)
def test_scores_go_to_a_buffer(q, k, v, m):
    return torch.matmul(q, k.mT, out=m).softmax(-1) @ v


@sites(False, training=False)
def test_the_result_goes_to_a_buffer(q, k, v, m):
    torch.matmul((q @ k.mT).softmax(-1), v, out=m)
    return m + 1


@sites(False)
def test_every_other_column_is_not_all_but_the_sink(q, k, v, m):
    scores = torch.cat([q @ k[:, :, :2].mT, m[:1, :, :1, :1].expand(4, 4, 4, 1)], -1)
    return scores.softmax(-1)[..., ::2] @ v[:, :, :2]


@sites(True)
def test_integer_sinks(q, k, v, m):
    sinks = torch.arange(4).view(4, 1, 1).expand(4, 4, 4, 1)
    return torch.cat([q @ k.mT, sinks], -1).softmax(-1)[..., :-1] @ v


@sites(True, training=False)
def test_a_narrow_bias_is_scaled_in_the_scores_dtype(q, k, v, m):
    return ((q @ k.mT + (9 * m).bfloat16()) * 0.3).softmax(-1) @ v


@sites(False)
def test_a_fill_overflows_when_it_is_scaled(q, k, v, m):
    return ((q @ k.mT).masked_fill(m > 2, MIN) * 2).softmax(-1) @ v


@sites(False)
def test_a_fill_needs_float64(q, k, v, m):
    return (q @ k.mT).double().masked_fill(m > -1, -1e300).softmax(-1).float() @ v


@sites(False)
def test_the_maximum_cancels_a_huge_bias(q, k, v, m):
    scores = q @ k.mT + torch.where(m > -1, MIN, 0)
    return (scores - scores.amax(-1, keepdim=True) + m).softmax(-1) @ v


@sites(False)
def test_a_single_score_is_reduced(q, k, v, m):
    score = (q[0, 0, :1] @ k[0, 0, :1].mT).max()
    return score.softmax(0).view(1, 1) @ v[0, 0, :1]


@sites(False)
def test_no_keys(q, k, v, m):
    return (q @ k[:, :, :0].mT).flatten(0, 1).softmax(-1) @ v[:, :, :0].flatten(0, 1)


@sites(True, True)
def test_one_result_is_the_next_bias_and_values(q, k, v, m):
    first = ((q @ k.mT).softmax(-1) @ v).mT.contiguous()
    return (q @ m.mT + first).softmax(-1) @ first[:, :2].repeat_interleave(2, 1)


@sites(True, False)
def test_one_result_is_the_next_scores(q, k, v, m):
    return ((q @ k.mT).softmax(-1) @ v).softmax(-1) @ m


@sites(True, True)
def test_branches(q, k, v, m):
    def attend(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    return torch.cond(m.sum() > 0, attend, lambda q, k, v: attend(k, v, q), (q, k, v))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        ctx.save_for_backward(q, k)
        return (q @ k.mT).softmax(-1) @ v

    @staticmethod
    def backward(ctx, grad):
        q, k = ctx.saved_tensors
        return None, None, 2 * ((q @ k.mT).softmax(-1) @ grad)


def test_a_custom_derivative():
    # Only backward's is sure to fuse: torch 2.11 returns every intermediate from forward.
    _, backward = run_fused(lambda *qkv: Doubled.apply(*qkv), *noise(4, 4, 4, 4, count=3)).sites
    assert backward.fused


@sites(True, training=False, tolerance=0.06)
def test_autocast_rounds_a_mask_in_a_subgraph(q, k, v, m):
    """finfo.min becomes -inf in bfloat16, and SDPA then gives zeros."""
    q, k, v = (x.bfloat16() for x in (q, k, v))
    with torch.autocast("cpu", torch.bfloat16):
        mask = torch.where(m > -1, MIN, 0)
        return checkpoint(F.scaled_dot_product_attention, q, k, v, mask, use_reentrant=False)


@sites(True, training=False)
def test_inference_mode(q, k, v, m):
    with torch.inference_mode():
        return (q @ k.mT + m).softmax(-1) @ v


@sites(False)
def test_vmap(q, k, v, m):
    return torch.vmap(lambda q, k, v: (q @ k.mT).softmax(-1) @ v)(q, k, v)


@sites(True, training=False)
def test_keys_chosen_by_data(q, k, v, m):
    (chosen,) = (m[0, 0, 0] > -1).nonzero(as_tuple=True)
    return (q @ k[:, :, chosen].mT).softmax(-1) @ v[:, :, chosen]


@sites(True)
def test_a_mask_made_by_vmap(q, k, v, m):
    bias = torch.vmap(torch.sin)(m)
    return (q @ k.mT + bias).softmax(-1) @ v


@sites(True)
def test_a_triangle_is_scaled_by_data(q, k, v, m):
    triangle = torch.full((4, 4), -1e31).triu(1)
    return ((q @ k.mT + triangle) * (1e-31 * m[0, 0, 0, 0].detach())).softmax(-1) @ v


@sites(False)
def test_other_keys_are_zeroed_than_hidden(q, k, v, m):
    keep = m > 0
    return (q @ k.mT).where(keep, MIN).softmax(-1).where(keep.mT, 0) @ v


@sites(False, training=False)
def test_the_mask_changes_before_it_zeroes(q, k, v, m):
    p = (q @ k.mT).masked_fill(m > 0, MIN).softmax(-1)
    m.neg_()
    return p.masked_fill(m > 0, 0) @ v


@sites(False)
def test_zeroed_keys_took_their_share(q, k, v, m):
    return (q @ k.mT).masked_fill(m > 0, -2.0).softmax(-1).masked_fill(m > 0, 0) @ v


@sites(False)
def test_hidden_columns_are_not_hidden_rows(q, k, v, m):
    scores = q @ k.mT + m
    return scores.softmax(-1).masked_fill(scores.isneginf().all(-2, keepdim=True), 0) @ v


def test_a_tensor_subclass():
    x = TwoTensor(*noise(2, 3, 5, 8, count=2))
    (site,) = attnfuse_inductor.report(lambda x: (x @ x.mT).softmax(-1) @ x, x).sites
    assert "TwoTensor" in site.reason


def test_sdpa_stays_on_a_device_without_our_kernels():
    x = torch.empty(2, 3, 5, 8, device="meta")
    (site,) = attnfuse_inductor.report(lambda x: F.scaled_dot_product_attention(x, x, x), x).sites
    assert "no kernel for meta" in site.reason


def test_a_fault_in_the_pass_leaves_the_graph_whole(monkeypatch):
    def attend(q):
        return (q @ q.mT * q[..., :1]).softmax(-1) @ q

    def backend(graph_module, example_inputs):
        before = graph_module.code
        with pytest.warns(RuntimeWarning, match="the rewriter failed with ZeroDivisionError"):
            (site,) = attnfuse_inductor.fuse_attention(graph_module).sites
        assert not site.fused and graph_module.code == before
        return graph_module

    monkeypatch.setattr("attnfuse_inductor.emit.find_window", lambda *args: 1 / 0)
    q = noise(2, 3, 5, 8)
    assert torch.equal(torch.compile(attend, backend=backend)(q), attend(q))
