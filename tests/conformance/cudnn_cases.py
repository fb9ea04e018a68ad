"""What the cuDNN backend must pass beyond the table, on a GPU and on the model alike."""

from dataclasses import replace

import pytest
import torch

import attnfuse_ops
from tests.conformance.check import check
from tests.conformance.table import CAUSAL, PACKED, TABLE, TOP_LEFT, Row, arguments

# Rows that pair the features which it takes, and some of the table's without what it refuses.
EXTRA_ROWS = {
    "blind_rows": Row(lengths=(133, 40), options=CAUSAL, sinks=True),
    "unseen_keys": Row(lengths=(40, 200), options={**CAUSAL, "window": (9, None)}),
    "sbhd_lengths": Row(layout="sbhd", q_lens=(70, 9), kv_lens=(0, 31), sinks=True),
    "capped_lengths": Row(
        gain=3.0, q_lens=(70, 9), kv_lens=(50, 31), options={**CAUSAL, "softcap": 2.0}
    ),
    "alibi_more_keys": Row(lengths=(40, 90), alibi="bh"),
    "alibi_lengths": Row(lengths=(40, 90), alibi="h", kv_lens=(90, 55), options=CAUSAL),
    "bias_hides_a_row": Row(bias="b1qk", bias_fill="inf", sinks=True),
    "bias_min_sinks": Row(bias="1hqk", bias_fill="min", sinks=True),
    "bias_min_float32": Row(bias="qk", bias_fill="min", float32_bias=True),
    "bias_min_lse": Row(bias="qk", bias_fill="min", options={"return_lse": True}),
    "bias_min_window": Row(
        bias="qk", bias_fill="min", options={"window": (0, 9), "align": "top_left"}
    ),
    "bias_lengths": Row(bias="1hqk", bias_fill="min", q_lens=(70, 20), kv_lens=(33, 70)),
    "bias_per_key_frozen": Row(bias="b11k", frozen=("bias",), options=TOP_LEFT),
    "bias_per_query_frozen": Row(bias="bhq1", frozen=("bias",)),
    "bias_reversed": Row(storage="reversed", bias="bhqk"),
    "packed_three": Row(layout="thd", batch=3, rooms=((140, 1, 7), (9, 130, 7)), options=CAUSAL),
    "packed_capped": Row(**PACKED, alibi="bh", sinks=True, options={**CAUSAL, "softcap": 2.0}),
    "packed_no_keys": Row(layout="thd", rooms=((5, 3), (0, 0)), sinks=True),
}
ROWS = TABLE | EXTRA_ROWS
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def over_the_rows(test):
    """Parametrises a test by `row`, `dtype` and `training`."""
    test = pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])(test)
    test = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)(test)
    return pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)(test)


def check_row(row, dtype, training, device):
    if row.options.get("dropout", 1) * 16 % 1 == 0 and "dropout" in row.options:
        pytest.skip("cuDNN draws a dropout mask of its own: see check_dropout")
    check(row, dtype, training, "cudnn", device)


def check_dropout(length, device):
    """With the identity for v, `out` shows the mask. Backward must then use that same mask."""
    call = arguments(replace(ROWS["plain"], lengths=(96, length)), torch.float16, device)
    q, k = call["q"].requires_grad_(), call["k"].requires_grad_()
    v = torch.eye(length, 128, dtype=q.dtype, device=device).repeat(2, 2, 1, 1).requires_grad_()

    def attend(seed):
        torch.manual_seed(seed)
        return attnfuse_ops.attention(q, k, v, dropout=0.25, backend="cudnn")

    out = attend(1)
    assert torch.equal(out, attend(1))
    assert not torch.equal(out, attend(2))
    kept = out[..., :length] != 0
    assert abs(kept.float().mean().item() - 0.75) < 0.02

    exact = [x.detach().double().requires_grad_() for x in (q, k, v)]
    p = (exact[0] @ exact[1].mT * q.shape[-1] ** -0.5).softmax(dim=-1)
    expected = (p * kept / 0.75) @ exact[2]
    upstream = torch.randn_like(out)
    actual = [out, *torch.autograd.grad(out, (q, k, v), upstream)]
    wanted = [expected, *torch.autograd.grad(expected, exact, upstream.double())]
    for got, want in zip(actual, wanted, strict=True):
        allowed = 4 * torch.finfo(q.dtype).eps * want.abs().max().item()
        torch.testing.assert_close(got.double(), want, rtol=0, atol=allowed)


def check_views(name, device):
    """Strided views give what their contiguous copies give, gradients included."""
    torch.manual_seed(0)
    options = {"causal": True}

    def noise(*shape):
        return torch.randn(shape).to(device, torch.float16)

    if name == "transposed":
        q, k, v = noise(2, 128, 3, 4, 32).permute(2, 0, 3, 1, 4)
    elif name == "interleaved_heads":
        q, k, v = noise(128, 2, 4, 3, 32).unbind(3)
        options["layout"] = "sbhd"
    elif name == "cache_slices":
        q, (k, v) = noise(2, 4, 9, 32)[:, :, -2:], noise(2, 2, 2, 256, 32)[..., :77, :]
    elif name == "expanded_bias":
        q, k, v = noise(3, 2, 4, 70, 32)
        options["bias"] = noise(2, 1, 1, 70).expand(2, 4, 70, 70)
    else:
        q, k, v = noise(150, 3, 4, 32).unbind(1)
        if name == "packed_by_head":
            q, k, v = noise(3, 4, 150, 32).transpose(1, 2)
        starts = torch.tensor([0, 40, 41, 140], device=device)
        options |= {"layout": "thd", "cu_seqlens_q": starts, "cu_seqlens_kv": starts}
        options |= {"max_seqlen_q": 99, "max_seqlen_kv": 99}

    def results(inputs, backend):
        inputs = [x.detach().requires_grad_() for x in inputs]
        out = attnfuse_ops.attention(*inputs, **options, backend=backend)
        upstream = out.detach().transpose(1, 2).contiguous().transpose(1, 2)
        return [x.float() for x in (out, *torch.autograd.grad(out, inputs, upstream))]

    expected = results([x.float() for x in (q, k, v)], "reference")
    for got, want in zip(results((q, k, v), "cudnn"), expected, strict=True):
        allowed = 4 * torch.finfo(q.dtype).eps * want.abs().max().item()
        torch.testing.assert_close(got, want, rtol=0, atol=allowed)


VIEWS = (
    "transposed",
    "interleaved_heads",
    "cache_slices",
    "expanded_bias",
    "packed_qkv",
    "packed_by_head",
)
