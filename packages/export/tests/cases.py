"""Models to export: each row of the conformance table, and calls whose sizes vary."""

import torch
from torch.export import Dim

import attnfuse_flash as flash_attn
import attnfuse_ops
from attnfuse_flash import bert_padding
from tests.conformance.check import attention
from tests.conformance.table import arguments


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *inputs):
        return self.function(*inputs)


def of_row(row, dtype):
    """A model, its inputs, and the reference's results. Every tensor of the call is an input."""
    call = arguments(row, dtype)
    names = [name for name, x in call.items() if isinstance(x, torch.Tensor)]
    model = Calling(lambda *inputs: attention(**call | dict(zip(names, inputs, strict=True))))
    torch.manual_seed(0)
    return model, tuple(call[name] for name in names), attention(**call, backend="reference")


def dense(batch, q_len, kv_len):
    return torch.randn(batch, 4, q_len, 8), *torch.randn(2, batch, 2, kv_len, 8)


def lens(k):
    return (k[:, 0, :, 0] > -0.5).sum(dim=1)


def packed(x, unpadded):
    x = x.transpose(1, 2)
    tokens, indices, starts, longest, _ = bert_padding.unpad_input(x, x[..., 0, 0] > -0.5)
    return bert_padding.pad_input(unpadded(tokens, starts, longest), indices, *x.shape[:2])


def with_no_stated_length(x, starts, _):
    return attnfuse_ops.attention(x, x, x, layout="thd", cu_seqlens_q=starts, cu_seqlens_kv=starts)


def as_flash_attn(x, starts, longest):
    return flash_attn.flash_attn_varlen_func(x, x, x, starts, starts, longest, longest, causal=True)


def merging_heads(q, k, v):
    """The drop-in's strides make this a view."""
    x = q.transpose(1, 2).contiguous().transpose(1, 2)
    return (
        attnfuse_ops.scaled_dot_product_attention(x, x, x).transpose(1, 2).view(q.shape[0], -1, 32)
    )


HEADS = torch.tensor([0.5, 0.25, 0.1, 1.0])
TABLE = torch.linspace(-1, 1, 64)
# Those of the first kind fit SDPA, and so ONNX's Attention.
FITTING = {
    "plain": attnfuse_ops.attention,
    "causal_square": lambda q, k, v: attnfuse_ops.attention(q, q, q, causal=True),
    "causal": lambda *qkv: attnfuse_ops.attention(*qkv, causal=True),
    "top_left": lambda *qkv: attnfuse_ops.attention(*qkv, causal=True, align="top_left"),
    "window": lambda *qkv: attnfuse_ops.attention(*qkv, window=(12, 1), alibi=HEADS),
    "lengths": lambda q, k, v: attnfuse_ops.attention(q, k, v, kv_lens=lens(k), causal=True),
    "mask": lambda q, k, v: attnfuse_ops.attention(q, k, v, mask=k[:, :1, None, :, 0] > 0),
    "drop_in": merging_heads,
    "packed": lambda q, k, v: packed(q, with_no_stated_length),
    "flash_attn": lambda q, k, v: packed(q, as_flash_attn),
}
DYNAMIC = FITTING | {
    "softcap_sinks": lambda *qkv: attnfuse_ops.attention(
        *qkv, softcap=2.0, sinks=HEADS, causal=True
    ),
    "chosen_keys": lambda q, k, v: attnfuse_ops.attention(q, *[k[:, :, k[0, 0, :, 0] > -1]] * 2),
    "lse": lambda *qkv: attnfuse_ops.attention(*qkv, window=(3, None), return_lse=True),
    "score_mod": lambda *qkv: attnfuse_ops.attention(
        *qkv, score_mod=lambda s, b, h, i, j: s * HEADS[h] + TABLE[(i - j) // 2]
    ),
}
_KEYS = {0: (_BATCH := Dim("batch")), 2: Dim("keys")}
SHAPES = (({0: _BATCH, 2: Dim("queries")}, _KEYS, _KEYS),)
EXAMPLE = (2, 7, 9)
# On both sides of each comparison that tracing could have fixed.
OTHER_SIZES = [(3, 30, 5), (1, 1, 40), (4, 6, 6)]
