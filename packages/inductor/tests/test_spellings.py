"""Ways to write attention that must be fused. Heads, length and head dim are all 4 on purpose."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

from packages.inductor.tests.harness import noise, run_fused

MIN = torch.finfo(torch.float32).min


def einsum_bshd(q, k, v, m):
    return torch.einsum("bhij,bjhd->bihd", torch.einsum("bihd,bjhd->bhij", q, k).softmax(-1), v)


def einsum_keys_first(q, k, v, m):
    p = torch.einsum("...qd,...kd->k...q", q, k).softmax(0)
    return torch.einsum("k...q,...kd->...dq", [p, v])


def transposed_scores(q, k, v, m):
    return v.mT @ (k @ q.mT + m).softmax(-2)


def folded_heads(q, k, v, m):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    scores = torch.bmm(q, k.transpose(1, 2)).view(-1, 4, 4, 4) + m
    return torch.bmm(scores.view(-1, scores.size(2), scores.size(3)).softmax(2), v)


def baddbmm(q, k, v, m):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.baddbmm(m[0], q, k.mT, beta=0.5, alpha=0.3).softmax(-1).bmm(v)


def baddbmm_ignoring_its_input(q, k, v, m):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.baddbmm(m[0].detach() * torch.nan, q, k.mT, beta=0).softmax(-1).bmm(v)


def no_heads(q, k, v, m):
    return torch.mm(torch.mm(q[0, 0], k[0, 0].t()).softmax(1), v[0, 0])


def five_dimensions(q, k, v, m):
    q = q.unflatten(1, (2, 2))
    return (q @ k[:, :2, None].mT + m[:, None]).softmax(-1) @ v[:, :2, None]


def group_folded_into_queries(q, k, v, m):
    scores = (q.reshape(-1, 2, 8, 4) @ k[:, :2].mT).view(-1, 4, 4, 4) + m
    return scores.softmax(-1).view(-1, 2, 8, 4) @ v[:, :2]


def learned_queries(q, k, v, m):
    return (q[0] @ k.mT).softmax(-1) @ v


def one_query(q, k, v, m):
    return (q[:, :, :1] @ k.mT + m[:, :, :1]).softmax(-1) @ v


def in_place(q, k, v, m):
    scores = q @ k.mT
    scores.mul_(0.5)
    scores += m
    scores.masked_fill_(m > 1.5, -1e9)
    return scores.softmax(-1) @ v


def scale_after_bias(q, k, v, m):
    return (((q @ k.mT).masked_fill(m > 1, -3.0) - m) / 2).softmax(-1) @ v


def tensor_scales(q, k, v, m):
    temperature = m[0, 0, 0].view(4, 1, 1)
    return (q @ k.mT * temperature / m.abs().mean()).softmax(-1) * temperature @ v


def tensor_scale_after_bias(q, k, v, m):
    scores = (q @ k.mT + m) / torch.tensor(q.size(-1)).sqrt() + m.mT
    return (scores * m[0, 0, 0].view(4, 1, 1)).softmax(-1) @ v


def scale_from_size(q, k, v, m):
    return (q @ k.mT * math.sqrt(q.size(2))).softmax(-1) @ v


def negative_cap(q, k, v, m):
    return (torch.tanh(q @ k.mT / 3) * -2 + m).softmax(-1) @ v


def two_fills(q, k, v, m):
    scores = torch.where(m > -1, q @ k.mT + m, m.mean()) + m.mT
    return scores.masked_fill(m.mT > 1, -2.0).softmax(-1) @ v


def whole_rows_filled(q, k, v, m):
    return (q @ k.mT).masked_fill(m[..., :1] > 0, -1e4).softmax(-1) @ v


def filled_then_padded(q, k, v, m):
    scores = (q @ k.mT).where(m > 0, torch.full((), MIN))
    return (scores + torch.where(m[..., :1, :] > -1, MIN, 0).detach()).softmax(-1) @ v


def clamped(q, k, v, m):
    hidden = torch.where(m[..., :1] + m > 0, -torch.inf, 0)
    return (q @ k.mT + hidden).clamp(min=MIN).softmax(-1) @ v


def by_hand(q, k, v, m):
    scores = q @ k.mT
    weights = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def sink_first(q, k, v, m):
    scores = q @ k.mT
    sinks = m[0, 0, 0].view(1, 4, 1, 1).expand(*scores.shape[:3], 1)
    return torch.cat([sinks, scores], 3).softmax(-1)[:, :, :, 1:] @ v


def unused_weights(q, k, v, m):
    p = (q @ k.mT).softmax(-1)
    p.mean(1).abs()
    return p @ v


def mask_like_scores(q, k, v, m):
    scores = q @ k.mT
    return (scores + m.expand_as(scores).type_as(scores)).softmax(-1) @ v


def result_changed_in_place(q, k, v, m):
    out = (q @ k.mT + m).softmax(-1) @ v
    m.mul_(2)
    return out.add_(1)


def mask_built_without_grad(q, k, v, m):
    scores = q @ k.mT
    with torch.no_grad():
        bias = m * 2
    return (scores + bias).softmax(-1) @ v


def tiled_heads(q, k, v, m):
    k, v = (x[:, None, :2].expand(-1, 2, -1, -1, -1).flatten(1, 2) for x in (k, v))
    return (q @ k.mT + m).softmax(-1) @ v


def only_k_repeated(q, k, v, m):
    return (q @ k[:, :2].repeat_interleave(2, dim=1).mT).softmax(-1) @ v


def other_namespaces(q, k, v, m):
    return torch.linalg.matmul(torch.special.softmax(torch.linalg.matmul(q, k.mT), -1), v)


def hidden_keys_zeroed(q, k, v, m):
    return (q @ k.mT).masked_fill(m < 1, MIN).softmax(-1).masked_fill(m < 1, 0) @ v


def padding_rows_zeroed(q, k, v, m):
    return (q @ k.mT + m).softmax(-1).where(m[..., :1] > 0, 0) @ v


def nan_zeroed(q, k, v, m):
    p = (q @ k.mT).masked_fill(m[..., :1] > 0, -torch.inf).softmax(-1)
    return p.masked_fill(p.isnan(), 0) @ v.detach()


def sdpa(q, k, v, m):
    return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, m, scale=0.3)


def sdpa_grouped(q, k, v, m):
    return F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], m > 0, enable_gqa=True)


def sdpa_causal(q, k, v, m):
    return F.scaled_dot_product_attention(q[:, 0, :3], k[:, 0], v[:, 0], is_causal=True)


SPELLINGS = [x for x in list(globals().values()) if getattr(x, "__module__", None) == __name__]


@pytest.mark.sweep
@pytest.mark.parametrize(("batch", "dynamic"), [(1, False), (4, True)])
@pytest.mark.parametrize("attend", SPELLINGS)
def test_fused(attend, batch, dynamic):
    fused = run_fused(attend, *noise(batch, 4, 4, 4, count=3), noise(1, 1, 4, 4), dynamic=dynamic)
    assert [site.reason for site in fused.sites] == [None]
    assert not [node for node in fused.graph.nodes if "softmax" in str(node.target)]


@pytest.mark.parametrize(
    "repeat",
    [
        lambda x: x[:, :, None].expand(-1, -1, 3, -1, -1).reshape(2, 6, 5, 8),
        lambda x: x.repeat_interleave(3, dim=1),
        lambda x: x.unsqueeze(2).repeat(1, 1, 3, 1, 1).flatten(1, 2).contiguous(),
        lambda x: torch.repeat_interleave(x.transpose(1, 2), 3, -2).transpose(1, 2),
    ],
)
@pytest.mark.parametrize("through_sdpa", [False, True])
def test_repeated_heads_are_not_copied(repeat, through_sdpa):
    def attend(q, k, v):
        if through_sdpa:
            return F.scaled_dot_product_attention(q, repeat(k), repeat(v))
        return ((q * 0.5) @ (repeat(k).mT / 2)).softmax(-1) @ repeat(v)

    fused = run_fused(attend, noise(2, 6, 7, 8), *noise(2, 2, 5, 8, count=2))
    assert [*map(fused.shape, fused.op.args[1:3])] == [(2, 2, 5, 8)] * 2
    assert fused.sites[0].features == ("grouped heads",)
    assert not re.search("repeat|expand|clone|contiguous", str(fused.graph))


def test_transposes_fold_into_the_layout():
    def attend(q, k, v):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return ((q @ k.mT).softmax(-1) @ v).transpose(1, 2).reshape(2, 7, 24)

    fused = run_fused(attend, *noise(2, 7, 3, 8, count=3))
    assert fused.op.kwargs["layout"] == "bshd" and "clone" not in str(fused.graph)


def test_a_sum_of_biases_is_never_built():
    def attend(q, k, v, position, padding):
        return (q @ k.mT + (position + padding).expand(2, 3, 7, 7)).softmax(-1) @ v

    fused = run_fused(attend, *noise(2, 3, 7, 8, count=3), noise(3, 7, 7), noise(2, 1, 1, 7))
    assert [*map(fused.shape, fused.op.args[3])] == [(1, 3, 7, 7), (2, 1, 1, 7)]


def test_layers_share_one_copy_of_a_bias_until_it_changes():
    def layers(x, table):
        bias = table.permute(2, 0, 1)
        for layer in range(3):
            x = (x @ x.mT / 8 + bias).softmax(-1) @ x
            if layer == 1:
                table.neg_()
        return x

    fused = run_fused(layers, noise(2, 3, 7, 8), noise(7, 7, 3), training=False)
    first, second, third = (x.args[3] for x in fused.graph.nodes if "attention" in str(x.target))
    assert first == second != third


def test_dropout_is_kept():
    def attend(q, k, v):
        return F.dropout((q @ k.mT).softmax(-1), 0.25) @ v

    q, v = torch.zeros(1, 4, 100, 1), torch.eye(100).expand(1, 4, 100, 100)
    out = torch.compile(attend, backend="attnfuse")(q, q, v)
    assert out.unique().tolist() == pytest.approx([0, 1 / 75])
    assert (out == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)


def test_autocast_gives_eagers_dtype():
    def attend(q, k, v, m):
        with torch.autocast("cpu", torch.bfloat16):
            return (q @ k.mT / 4 + m).softmax(-1) @ v

    fused = run_fused(attend, *noise(2, 3, 7, 8, count=3), noise(7, 7), tolerance=0.06)
    assert fused.op.args[0].meta["example_value"].dtype == torch.bfloat16
