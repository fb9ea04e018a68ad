"""Tiny decoders, written as people write them, and a check of `incremental` against a model."""

import contextlib
import math
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import attnfuse_core
from attnfuse_inductor import incremental
from attnfuse_inductor.decoding.layers import Layer

VOCAB, WIDTH, HEADS, POSITIONS = 50, 16, 4, 24


def tokens(batch, length, seed=0):
    return torch.randint(1, VOCAB, (batch, length), generator=torch.Generator().manual_seed(seed))


def future(length):
    return torch.ones(length, length, dtype=torch.bool).triu(1)


def causal_sdpa(self, q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def tril_buffer(self, q, k, v):
    length = q.shape[2]
    scores = q @ k.transpose(-2, -1) / math.sqrt(k.shape[-1])
    scores = scores.masked_fill(self.tril[:, :, :length, :length] == 0, float("-inf"))
    return scores.softmax(-1) @ v


def learned_positions(self, x, ids):
    return x + self.positions(torch.arange(len(ids.T), device=ids.device))


class Block(nn.Module):
    def __init__(self, attend, between, positions):
        super().__init__()
        self.attend, self.between = attend, between
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH))
        self.dropout = nn.Dropout(0.1)
        self.extra = nn.Parameter(torch.randn(2 * POSITIONS, HEADS))
        self.register_buffer("tril", torch.ones(1, 1, positions, positions).tril())

    def forward(self, x):
        batch, length, _ = x.shape
        parts = self.qkv(self.norm(x)).split(WIDTH, dim=2)
        q, k, v = (part.view(batch, length, HEADS, -1).transpose(1, 2) for part in parts)
        x = x + self.attend(self, q, k, v).transpose(1, 2).contiguous().view(batch, length, WIDTH)
        return self.between(self, x + self.dropout(self.mlp(x)))


class GPT(nn.Module):
    """Each argument spells one of its parts."""

    def __init__(
        self,
        attend=tril_buffer,
        place=learned_positions,
        between=lambda self, x: x,
        finish=lambda self, x: self.head(x),
        positions=POSITIONS,
    ):
        super().__init__()
        torch.manual_seed(0)
        self.place, self.finish = place, finish
        self.embedding, self.positions = nn.Embedding(VOCAB, WIDTH), nn.Embedding(positions, WIDTH)
        self.blocks = nn.Sequential(*(Block(attend, between, positions) for _ in range(2)))
        self.head = nn.Linear(WIDTH, VOCAB)
        self.eval()

    def forward(self, ids):
        return self.finish(self, self.blocks(self.place(self, self.embedding(ids), ids)))


@contextlib.contextmanager
def tokens_appended():
    """Yields a list of how many tokens each call of a cached attention was given."""
    counts, attend = [], Layer.attend

    def counting(self, q, k, v, *terms):
        counts.append(k.shape[self.site.layout.index("s")])
        return attend(self, q, k, v, *terms)

    with mock.patch.object(Layer, "attend", counting):
        yield counts


def assert_matches(fast, model, *args, dim=1, tolerance=2e-5, **kwargs):
    """Returns how many tokens were computed."""
    with tokens_appended() as counts, warnings.catch_warnings():
        warnings.simplefilter("error", attnfuse_core.FallbackWarning)
        results = tree_leaves(fast(*args, **kwargs))
    with torch.no_grad():
        expected = tree_leaves(model(*args, **kwargs))
    for result, whole in zip(results, expected, strict=True):
        if result is not None and dim is not None:
            whole = whole.movedim(dim, 0)[-fast.last :].movedim(0, dim)
        torch.testing.assert_close(result, whole, atol=tolerance, rtol=tolerance)
    return max(counts, default=None)


def assert_decodes(model, call=lambda ids: ((ids,), {}), *, last=1, beams=True, **check):
    """Through growth, an edit and reordered beams, each of which computes only what is new."""
    ids = tokens(3, 12)
    fast = incremental(model, *call(ids[:, :4]), last=last)

    def computed(ids):
        args, kwargs = call(ids)
        return assert_matches(fast, model, *args, **check, **kwargs)

    computed(ids[:, :1])
    computed(ids[:, :5])
    assert [computed(ids[:, :length]) for length in (6, 7, 10)] == [last, last, max(last, 3)]
    ids[1, 6] = ids[1, 6] % (VOCAB - 1) + 1
    assert computed(ids[:, :11]) == 5
    assert computed(ids[[2, 2, 0]]) == last or not beams
    return fast
