"""Decoders in many spellings give the model's own result, and compute only their new tokens."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import attnfuse_ops
from attnfuse_inductor import incremental
from tests.incremental.decoders import (
    GPT,
    HEADS,
    POSITIONS,
    VOCAB,
    WIDTH,
    assert_decodes,
    assert_matches,
    causal_sdpa,
    future,
)


def distances(q):
    index = torch.arange(q.shape[2])
    return index[:, None] - index


def rotated(x):
    angles = torch.outer(torch.arange(x.shape[2]).float(), 100 ** -(torch.arange(2) / 2))
    angles = torch.cat([angles, angles], -1)
    first, second = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


def rotated_as_complex(x):
    angles = torch.arange(x.shape[2], dtype=torch.float32)[:, None] * torch.tensor([1.0, 0.1])
    pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2).contiguous())
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(3)


def rotated_in_pairs(x):
    angles = torch.arange(x.shape[2])[:, None] * torch.tensor([1.0, 0.1])
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], angles.cos(), angles.sin()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def rotary_grouped(self, q, k, v):
    k, v = (x[:, :2].repeat_interleave(2, 1) for x in (rotated(k), v))
    return causal_sdpa(self, rotated(q), k, v)


def by_hand(change):
    return lambda self, q, k, v: change(self, q @ k.mT / 2, q).softmax(-1) @ v


def einsum_in_place(self, q, k, v):
    scores = torch.einsum("bhid,bhjd->bhij", q, k)
    scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu_(1), -1e9)
    self.probabilities = scores.softmax(-1)
    return torch.einsum("bhij,bhjd->bhid", self.probabilities, v)


def folded_heads(self, q, k, v):
    mask = torch.full((q.shape[2],) * 2, -math.inf).triu(1)
    scores = torch.baddbmm(mask, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.5)
    return torch.bmm(scores.softmax(-1), v.flatten(0, 1)).unflatten(0, (-1, HEADS))


def head_by_head(self, q, k, v):
    hidden = self.tril[0, 0, : q.shape[2], : q.shape[2]] == 0
    scores = [(q[:, n] @ k[:, n].mT).masked_fill(hidden, -math.inf) for n in range(HEADS)]
    return torch.stack([x.softmax(-1) @ v[:, n] for n, x in enumerate(scores)], 1)


def relative_to_queries(self, scores, q):
    index = distances(q).clamp(0, 7).expand_as(scores)
    bias = (q @ self.extra[:8].T).gather(-1, index)
    return (scores + bias).masked_fill(future(q.shape[2]), -math.inf)


def assigned_mask(self, scores, q):
    mask = torch.zeros(q.shape[2], q.shape[2])
    mask[distances(q) < 0] = -10000
    return scores + mask


ATTENTION = {
    "flag": causal_sdpa,
    "rotary and grouped": rotary_grouped,
    "complex rotary": lambda s, q, k, v: causal_sdpa(s, *map(rotated_as_complex, (q, k)), v),
    "paired rotary": lambda s, q, k, v: causal_sdpa(s, *map(rotated_in_pairs, (q, k)), v),
    "einsum in place": einsum_in_place,
    "folded heads": folded_heads,
    "head by head": head_by_head,
    "assigned mask": by_hand(assigned_mask),
    "relative to queries": by_hand(relative_to_queries),
    "alibi": by_hand(
        lambda s, x, q: (x - s.extra[0, :, None, None] * distances(q)).where(
            distances(q) >= 0, -math.inf
        )
    ),
    "relative table": by_hand(
        lambda s, x, q: (x + s.extra[distances(q) + POSITIONS].permute(2, 0, 1)).masked_fill(
            future(q.shape[2]), torch.finfo(x.dtype).min
        )
    ),
    "mask by arithmetic": by_hand(
        lambda s, x, q: x - 1e4 * (1 - s.tril[..., : q.shape[2], : q.shape[2]])
    ),
    "window and softcap": by_hand(
        lambda s, x, q: (5 * (x / 5).tanh()).masked_fill(
            (distances(q) < 0) | (distances(q) > 3), -math.inf
        )
    ),
    "dilated": lambda s, q, k, v: F.scaled_dot_product_attention(
        q, k, v, (distances(q) >= 0) & (distances(q) % 2 == 0)
    ),
    "ours": lambda s, q, k, v: attnfuse_ops.attention(
        q, k, v, window=(4, 0), sinks=s.extra[0], alibi=s.extra[1]
    ),
}


def sinusoids(self, x, ids):
    angles = torch.arange(0.0, ids.shape[1])[:, None] * torch.exp(-torch.arange(0, WIDTH, 2.0))
    table = torch.zeros(ids.shape[1], WIDTH)
    table[:, 0::2], table[:, 1::2] = angles.sin(), angles.cos()
    return x * WIDTH**0.5 + table


POSITIONS_BY = {
    "sinusoids": sinusoids,
    "sliced table": lambda s, x, ids: x + s.positions.weight[None, 2 : 2 + ids.shape[1]],
    "counting": lambda s, x, ids: x + s.positions((ids > 9).long().cumsum(1)),
    "repeated": lambda s, x, ids: x + s.positions(torch.arange(ids.shape[1]).repeat(x.shape[0], 1)),
    "last token's": lambda s, x, ids: x + s.embedding(F.pad(ids, (1, 0))[:, :-1]),
}

BETWEEN = {
    "merged axes": lambda s, x: (
        s.mlp(x.transpose(0, 1).reshape(-1, WIDTH)).view(-1, x.shape[0], WIDTH).transpose(0, 1)
    ),
    "pointwise convolution": lambda s, x: F.conv1d(x.mT, s.qkv.weight[:WIDTH, :, None]).mT,
    "norms": lambda s, x: F.normalize(F.rms_norm(x, [WIDTH]) / x.std(-1, keepdim=True), dim=-1),
    "groups": lambda s, x: F.group_norm(x.flatten(0, 1), 2).view_as(x),
    "gates": lambda s, x: x * x.topk(2).values.softmax(-1)[..., :1] + F.glu(x.repeat(1, 1, 2)),
}


def test_a_gpt_with_learned_positions_and_a_tril_buffer():
    assert_decodes(GPT())


@pytest.mark.sweep(each=[], at_least=8)
@pytest.mark.parametrize("name", ATTENTION)
def test_attention(name):
    assert_decodes(GPT(attend=ATTENTION[name]))


@pytest.mark.parametrize("name", POSITIONS_BY)
def test_positions(name):
    assert_decodes(GPT(causal_sdpa, place=POSITIONS_BY[name]))


@pytest.mark.parametrize("name", BETWEEN)
def test_steps_on_each_token(name):
    assert_decodes(GPT(causal_sdpa, between=BETWEEN[name]), last=2)


@pytest.mark.parametrize(
    "pick", [lambda x: x[:, -1], lambda x: x[:, [-1], :], lambda x: x[:, x.shape[1] - 1 :]]
)
def test_a_model_that_picks_its_last_token(pick):
    assert_decodes(GPT(finish=lambda s, x: (s.head(pick(x)).log_softmax(-1), None)), dim=None)


class Layers(nn.Module):
    """torch's own modules, with the mask built inside."""

    def __init__(self, **options):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 32, batch_first=True, **options)
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        x = self.layers(self.embedding(ids), mask)
        return self.attention(x, x, x, attn_mask=future(ids.shape[1]))[0]


@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_encoder_with_a_causal_mask(norm_first):
    assert_decodes(Layers(norm_first=norm_first).eval())


@pytest.mark.sweep
@pytest.mark.parametrize("is_causal", [None, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    "whole", [False, pytest.param(True, marks=pytest.mark.filterwarnings("ignore:enable_nested"))]
)
def test_torchs_decoder(whole, batch_first, is_causal):
    torch.manual_seed(0)
    options = {"dim_feedforward": 32, "batch_first": batch_first}
    if whole:
        model = nn.Transformer(WIDTH, HEADS, 1, 2, **options)
    else:
        model = nn.TransformerDecoder(nn.TransformerDecoderLayer(WIDTH, HEADS, **options), 2)
    table, source = torch.randn(VOCAB, WIDTH), torch.randn(1, 7, WIDTH).expand(3, -1, -1)

    def call(ids):
        x, memory = (x if batch_first else x.transpose(0, 1) for x in (table[ids], source))
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return (memory, x) if whole else (x, memory), {"tgt_mask": mask, "tgt_is_causal": is_causal}

    assert_decodes(model.eval(), call, dim=int(batch_first))


def test_torchs_decoder_with_padding_on_both_sides():
    model = nn.TransformerDecoder(nn.TransformerDecoderLayer(WIDTH, HEADS, 32), 2)
    x, memory = torch.randn(9, 2, WIDTH), torch.randn(5, 2, WIDTH)

    def masks(length):
        return {
            "tgt_mask": future(length),
            "tgt_key_padding_mask": torch.arange(length) < torch.tensor([[0], [2]]),
            "memory_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]]),
        }

    fast = incremental(model.eval(), (x[:4], memory), masks(4))
    counts = [assert_matches(fast, model, x[:n], memory, dim=0, **masks(n)) for n in range(3, 9)]
    assert counts == [3, 1, 1, 1, 1, 1]


X_TRANSFORMERS = {
    "default": {},
    "flash": {"attn_flash": True},
    "rotary and grouped": {"rotary_pos_emb": True, "attn_kv_heads": 2, "use_rmsnorm": True},
    "gated": {"attn_gate_values": True, "ff_glu": True},
    "one kv head": {"attn_one_kv_head": True, "attn_qk_norm": True},
}


@pytest.mark.sweep(each=[], always=lambda name: name == "default")
@pytest.mark.parametrize("name", X_TRANSFORMERS)
def test_x_transformers(name):
    from x_transformers import Decoder, TransformerWrapper

    torch.manual_seed(0)
    layers = Decoder(dim=WIDTH, depth=2, heads=HEADS, **X_TRANSFORMERS[name])
    model = TransformerWrapper(num_tokens=VOCAB, max_seq_len=POSITIONS, attn_layers=layers)
    assert_decodes(model.eval())
