import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnfuse_ops
from attnfuse_core.dropout import philox


def reference(*qkv, **arguments):
    return attnfuse_ops.attention(*qkv, backend="reference", **arguments)


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


MASK = torch.rand(2, 1, 7, 9, generator=torch.Generator().manual_seed(0)) > 0.3
BIAS = torch.randn(4, 7, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"scale": 0.7}, {"scale": 0.7}),
        ({"causal": True, "align": "top_left"}, {"is_causal": True}),
        ({"causal": True}, {"attn_mask": causal_lower_right(7, 9)}),
        ({"mask": MASK}, {"attn_mask": MASK}),
        ({"bias": BIAS}, {"attn_mask": BIAS}),
    ],
)
@pytest.mark.parametrize("kv_heads", [4, 2, 1])
def test_agrees_with_sdpa(ours, theirs, kv_heads):
    qkv = noise(2, 4, 7, 8), noise(2, kv_heads, 9, 8), noise(2, kv_heads, 9, 5)
    actual, expected = reference(*qkv, **ours), sdpa(*qkv, enable_gqa=True, **theirs)
    torch.testing.assert_close(actual, expected)
    upstream = torch.randn_like(actual)
    torch.testing.assert_close(*(torch.autograd.grad(x, qkv, upstream) for x in (actual, expected)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "softcap": 1.5, "window": (2, None)},
        {"dropout": 0.3, "kv_lens": torch.tensor([5, 2]), "align": "top_left"},
    ],
)
def test_gradcheck(options):
    def attend(q, k, v, bias, alibi, sinks):
        torch.manual_seed(0)
        return reference(q, k, v, bias=bias, alibi=alibi, sinks=sinks, return_lse=True, **options)

    qkv = noise(2, 2, 3, 4), noise(2, 1, 5, 4), noise(2, 1, 5, 3)
    assert torch.autograd.gradcheck(attend, (*qkv, noise(2, 1, 5), noise(2), noise(2)))


def test_a_row_with_no_visible_key():
    qkv = noise(1, 2, 3, 4), noise(1, 2, 5, 4), noise(1, 2, 5, 4)
    nothing, sinks = torch.tensor(False), torch.tensor([0.5, -2.0])
    out, lse = reference(*qkv, mask=nothing, return_lse=True)
    assert not out.any() and lse.isneginf().all()
    assert not any(gradient.any() for gradient in torch.autograd.grad(out.sum(), qkv))
    _, lse = reference(*qkv, mask=nothing, sinks=sinks, return_lse=True)
    assert lse.tolist() == [[[0.5] * 3, [-2.0] * 3]]


def test_a_row_of_finfo_min_averages_v():
    q, k, v = torch.randn(3, 1, 1, 6, 4)
    out = reference(q, k, v, bias=torch.tensor(torch.finfo(torch.float32).min))
    torch.testing.assert_close(out, v.mean(dim=2, keepdim=True).expand_as(out))


def test_runs_on_a_device_with_no_data():
    q = torch.empty(2, 3, 5, 4, device="meta")
    assert reference(q, q, q, causal=True).shape == q.shape


# The known answers published with Random123.
@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ([0] * 4, 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, -1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox(counter, key, expected):
    assert [int(x) for x in philox(torch.tensor(counter), torch.tensor(key))] == expected


def test_dropout_keeps_its_share_and_follows_the_seed():
    q, v = torch.zeros(1, 4, 200, 1), torch.eye(200).expand(1, 4, 200, 200)

    def weights(seed):
        torch.manual_seed(seed)
        return reference(q, q, v, dropout=0.25)

    assert (weights(0) != 0).float().mean().item() == pytest.approx(0.75, abs=0.005)
    assert weights(0).sum(dim=-1).mean().item() == pytest.approx(1, abs=0.01)
    assert torch.equal(weights(0), weights(0)) and not torch.equal(weights(0), weights(1))
