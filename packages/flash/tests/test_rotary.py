"""The packed rotary functions and `RotaryEmbedding`, against complex multiplication."""

import functools

import pytest
import torch
from torch.testing import assert_close

from attnfuse_flash.layers import rotary
from attnfuse_flash.layers.rotary import RotaryEmbedding
from attnfuse_flash.ops.triton.rotary import apply_rotary
from packages.flash.tests.by_the_book import angles, turn

close = functools.partial(assert_close, rtol=2e-5, atol=2e-5)
ANGLE = angles(5, 3)
COS, SIN = ANGLE.cos(), ANGLE.sin()


def turned(x, angle, interleaved=False, starts=(0, 0)):
    rows = zip(x, starts, strict=True)
    return torch.stack([turn(row, angle[n:][: len(row)], interleaved) for row, n in rows])


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_plain_functions(interleaved):
    x = torch.randn(2, 5, 3, 8)
    expected = turned(x, ANGLE, interleaved)
    close(rotary.apply_rotary_emb_torch(x, COS, SIN, interleaved), expected)
    by_sequence = COS.expand(2, -1, -1), SIN.expand(2, -1, -1)
    close(rotary.apply_rotary_emb_torch(x, *by_sequence, interleaved), expected)
    close(rotary.ApplyRotaryEmb.apply(x, COS, SIN, interleaved), expected)
    close(apply_rotary(expected, COS, SIN, interleaved=interleaved, conjugate=True), x)
    quarter = torch.full((5, 4), torch.pi / 2)
    close(rotary.rotate_half(x, interleaved), turned(x, quarter, interleaved))


@pytest.mark.parametrize("form", ["stacked", "heads", "kv", "compiled"])
@pytest.mark.parametrize("starts", [3, torch.tensor([4, 0])], ids=["int", "tensor"])
@pytest.mark.parametrize(("interleaved", "scale_base"), [(False, None), (True, None), (False, 4)])
def test_the_module(interleaved, scale_base, starts, form):
    heads = 4 if form in ("heads", "kv") else 2
    q, k, v = leaves = [torch.randn(2, 5, n, 8, requires_grad=True) for n in (heads, 2, 2)]
    size, pairs = 8 if isinstance(starts, int) else 10, torch.arange(3)
    angle = torch.arange(size)[:, None] * 100 ** (-pairs / 3)
    if scale_base:  # xPos scales each pair, which is what an imaginary angle does.
        powers = (torch.arange(size)[:, None] - size // 2) / scale_base
        angle = angle - 1j * powers * ((2 * pairs + 0.4 * 6) / (1.4 * 6)).log()
    at = interleaved, (starts + torch.zeros(2).int()).tolist()
    expected = torch.cat([turned(q, angle, *at), turned(k, angle.conj(), *at), v], dim=2)

    module = RotaryEmbedding(6, 100, interleaved, scale_base)
    if form == "compiled":
        torch._dynamo.reset()
        module = torch.compile(module, fullgraph=True, backend="eager")
    where = {"seqlen_offset": starts, "max_seqlen": None if isinstance(starts, int) else size}
    if form == "kv":
        given = q.clone(), torch.stack([k, v], dim=2)
        assert all(x is y for x, y in zip(module(*given, **where), given, strict=True))
        out = torch.cat([given[0], given[1].flatten(2, 3)], dim=2)
    else:
        given = torch.cat(leaves, dim=2) if form == "heads" else torch.stack(leaves, dim=2)
        assert module(given, **where, num_heads_q=heads) is given
        out = given.view_as(expected)
    grad = torch.randn(out.shape)
    close(*((y, torch.autograd.grad(y, leaves, grad)) for y in (out, expected)))


def test_tables_follow_the_length_the_dtype_and_training():
    module, x = RotaryEmbedding(8), torch.randn(1, 3, 3, 1, 8)
    with torch.inference_mode():
        module(x.clone())
    module(x.clone())
    assert not module._cos_cached.is_inference() and not module.state_dict()
    far = module(x.clone(), seqlen_offset=3000)
    close(far, RotaryEmbedding(8)(x.clone(), seqlen_offset=3000))
    narrow = module.bfloat16()(x.bfloat16(), seqlen_offset=3000)
    assert_close(narrow, far.bfloat16(), rtol=0, atol=0.05)


def test_bad_input_is_named():
    x = torch.zeros(2, 5, 7, 8)
    for heads in (None, 4, 7):
        with pytest.raises(ValueError, match="num_heads_q must leave k and v equal shares"):
            rotary.apply_rotary_emb_qkv_(x, COS, SIN, num_heads_q=heads)
    with pytest.raises(ValueError, match="kv must have shape"):
        rotary.apply_rotary_emb_kv_(x, COS, SIN)
    with pytest.raises(ValueError, match="needs max_seqlen"):
        RotaryEmbedding(8)(x, seqlen_offset=torch.tensor([0, 1]), num_heads_q=3)
