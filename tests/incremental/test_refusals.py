"""What a cache would get wrong is refused, with the line and the reason."""

import linecache
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from attnfuse_core import FallbackWarning, UnsupportedError
from attnfuse_inductor import incremental
from tests.incremental.decoders import GPT, WIDTH, assert_matches, causal_sdpa, future, tokens


def positions(x):
    return torch.arange(x.shape[1])


def in_blocks_of_two(self, q, k, v):
    block = torch.arange(q.shape[2]) // 2
    return F.scaled_dot_product_attention(q, k, v, block[:, None] >= block)


def hidden_by_zeros(self, q, k, v):
    return (q @ k.mT).masked_fill(future(q.shape[2]), 0).softmax(-1) @ v


def scaled_by_length(self, q, k, v):
    return causal_sdpa(self, q * (1 / q.shape[2]), k, v)


# The part that is spelled another way, the spelling, and the reason that must be given.
REFUSED = {
    "both directions": ("attend", lambda s, *qkv: F.scaled_dot_product_attention(*qkv), "both"),
    "blocks": ("attend", in_blocks_of_two, "see later ones"),
    "a fill of zero": ("attend", hidden_by_zeros, "see later ones"),
    "scaled queries": ("attend", scaled_by_length, "depends on the length"),
    "no softmax": ("attend", lambda s, q, k, v: (q @ k.mT).tril() @ v, "no softmax attention"),
    "mean": ("between", lambda s, x: x - x.mean(1, keepdim=True), "mean mixes tokens"),
    "cumsum": ("between", lambda s, x: x.cumsum(1), "cumsum mixes tokens"),
    "shift": ("between", lambda s, x: x + x.roll(1, 1), "roll mixes tokens"),
    "scramble": ("between", lambda s, x: x.mT.reshape(x.shape), "mixes tokens"),
    "first token": ("between", lambda s, x: x + x[:, :1], "mixes tokens"),
    "last token": ("between", lambda s, x: x + x[:, -1:], "last token's result is mixed"),
    "scatter": (
        "between",
        lambda s, x: x.scatter(2, torch.zeros(1, 1, 1, dtype=torch.long), 0.0),
        "scatter mixes tokens",
    ),
    "no rule": ("between", lambda s, x: torch.cummax(x, -1).values, "no rule"),
    "dropout": ("between", lambda s, x: F.dropout(x, 0.1), "random numbers"),
    "branch on data": ("between", lambda s, x: x if x.sum() > 0 else -x, "reads the value"),
    "fixed length": ("between", lambda s, x: x * math.log(int(x.shape[1])), "length of 6 only"),
    "scaled positions": (
        "place",
        lambda s, x, ids: x + (positions(x) / x.shape[1])[:, None],
        "depends on the length",
    ),
    "stretched positions": (
        "place",
        lambda s, x, ids: x + s.positions(positions(x) * 20 // x.shape[1]),
        "depends on the length",
    ),
    "positions from the end": (
        "place",
        lambda s, x, ids: x + s.positions.weight[-x.shape[1] :],
        "depends on the length",
    ),
    "the next token": ("place", lambda s, x, ids: s.embedding(ids.roll(-1, 1)), "later tokens"),
    "pooled result": ("finish", lambda s, x: x.amax(1), "amax mixes tokens"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused(name):
    part, spelling, reason = REFUSED[name]
    with pytest.raises(UnsupportedError, match=reason) as raised:
        incremental(GPT(**{"attend": causal_sdpa, part: spelling}), (tokens(2, 6),))
    if name != "no softmax":  # Export notes the innermost line of a `forward`.
        file, number = re.search(r"\((\S+):(\d+)\)$", str(raised.value)).groups()
        assert re.search(rf"self.{part}\(|\"{name}\"", linecache.getline(file, int(number)))


def test_a_model_that_counts_its_tokens_in_python_is_refused():
    def place(self, x, ids):
        x, self.offset = x + self.positions(positions(x) + self.offset), self.offset + 6
        return x

    model = GPT(causal_sdpa, place)
    model.offset = 0
    with pytest.raises(UnsupportedError, match="another result than its trace"):
        incremental(model, (tokens(2, 6),))
    assert model.offset == 0


def test_a_model_that_changes_its_buffers_is_refused_and_left_as_it_was():
    model = GPT(causal_sdpa, finish=lambda s, x: s.norm(x.mT).mT)
    model.norm = nn.BatchNorm1d(WIDTH)
    with pytest.raises(UnsupportedError, match=r"changes .*running_mean in place"):
        incremental(model, (tokens(2, 6),))
    assert not model.norm.running_mean.any()
    assert_matches(incremental(model.eval(), (tokens(2, 6),)), model, tokens(2, 7))


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        (tokens(1, 4), {}, TypeError, "args must be of type tuple, got Tensor"),
        ((tokens(1, 4),), {"last": 0}, ValueError, "last must be at least 1"),
        ((tokens(2, 1),), {}, ValueError, "two tokens or more"),
        ((tokens(1, 4),), {"storage": torch.int32}, (TypeError, ValueError), "storage"),
        ((tokens(1, 4) + 100,), {}, IndexError, "out of range"),
    ],
)
def test_bad_arguments(args, options, error, message):
    with pytest.raises(error, match=message):
        incremental(GPT(causal_sdpa), args, **options)


def test_a_mask_that_stops_being_causal_gives_the_models_result_with_a_warning():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True), 2)
    x, mask = torch.randn(2, 8, WIDTH), future(8)
    fast = incremental(model.eval(), (x[:, :6], mask[:6, :6]))
    assert_matches(fast, model, x[:, :6], mask[:6, :6])
    mask[4, 1] = True  # still causal
    assert assert_matches(fast, model, x[:, :7], mask[:7, :7]) == 3
    mask[2, 7] = False
    with pytest.warns(FallbackWarning, match="see later ones"):
        torch.testing.assert_close(fast(x, mask), model(x, mask)[:, -1:].detach())


def test_a_padding_token_that_attends_to_later_ones_gives_the_models_result():
    """Hiding a whole row with -1e9 makes it a mean over all tokens, which later tokens then see."""

    def attend(self, q, k, v):
        hidden = future(q.shape[2]) | (self.ids[0] == 0)[:, None, :, None]
        return (q @ k.mT).masked_fill(hidden, -1e9).softmax(-1) @ v

    def place(self, x, ids):
        for block in self.blocks:
            block.ids = [ids]
        return x

    model, ids = GPT(attend, place), tokens(2, 8)
    fast = incremental(model, (ids[:, :4],))
    assert [assert_matches(fast, model, ids[:, :n]) for n in (5, 6)] == [5, 1]
    ids[1, 2] = 0
    with pytest.warns(FallbackWarning, match="hidden from itself"):
        torch.testing.assert_close(fast(ids), model(ids)[:, -1:].detach())
