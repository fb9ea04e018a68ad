"""`_flash_attn_forward` and `_flash_attn_backward`, and their `varlen` forms."""

import functools

import pytest
import torch
from torch.testing import assert_close

from attnfuse_core import UnsupportedError
from attnfuse_flash import flash_attn_3 as fa3
from attnfuse_flash import flash_attn_interface as fa
from packages.flash.tests import by_the_book
from packages.flash.tests.by_the_book import SCORES

close = functools.partial(assert_close, rtol=2e-5, atol=2e-5)
PLAIN = None, False, -1, -1, 0.0, None


def in_order(softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0, alibi_slopes=None):
    return softmax_scale, causal, *window_size, softcap, alibi_slopes


def offsets(lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int()


def inputs(q_tokens, k_tokens):
    torch.manual_seed(0)
    shapes = (*q_tokens, 4, 8), (*k_tokens, 2, 8), (*k_tokens, 2, 8)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def buffers(tensors):
    return [torch.full_like(x, torch.nan) for x in tensors]


@pytest.mark.parametrize("varlen", [False, True])
@pytest.mark.parametrize("scores", SCORES)
def test_both_passes(scores, varlen):
    q_lens, k_lens = ([5, 0, 7], [9, 3, 4]) if varlen else ([7] * 3, [5] * 3)
    q, k, v = leaves = inputs([sum(q_lens)], [sum(k_lens)])
    each = enumerate(zip(q.split(q_lens), k.split(k_lens), v.split(k_lens), strict=True))
    outs, lses = zip(*(by_the_book.attend(*x, b, **SCORES[scores]) for b, x in each), strict=True)
    dout = torch.randn_like(q)
    expected = torch.autograd.grad(torch.cat(outs), leaves, dout)

    forward, backward = fa._flash_attn_varlen_forward, fa._flash_attn_varlen_backward
    sizes, join = (offsets(q_lens), offsets(k_lens), 7, 9), functools.partial(torch.cat, dim=1)
    if not varlen:
        forward, backward, sizes, join = (
            fa._flash_attn_forward,
            fa._flash_attn_backward,
            (),
            torch.stack,
        )
        q, k, v, dout = (x.unflatten(0, (3, -1)) for x in (q, k, v, dout))
    settings = *sizes, 0.0, *in_order(**SCORES[scores])
    out, lse, weights, _ = forward(q, k, v, *settings, False)
    assert not out.requires_grad and not weights.numel()
    close((out.view(-1, 4, 8), lse), (torch.cat(outs), join(lses)))
    dots = backward(dout, q, k, v, out, lse, *(grads := buffers((q, k, v))), *settings, False)
    close([x.flatten(0, -3) for x in grads], expected)
    close(dots, (dout * out).sum(dim=-1).mT)


@pytest.mark.parametrize("version", ["2", "2 compiled", "3"])
def test_backward_takes_the_results_of_more_keys(version):
    q, k, v = leaves = inputs([2, 6], [2, 10])
    out, lse, _ = fa.flash_attn_func(q, k, v, return_attn_probs=True)
    expected = torch.autograd.grad(out, leaves, dout := torch.randn_like(out))

    def block(k, v):
        dq, dk, dv = buffers((q, k, v))
        if version == "3":
            fa3._flash_attn_backward(dout, q, k, v, out, lse, dq=dq, dk=dk, dv=dv)
        else:
            fa._wrapped_flash_attn_backward(dout, q, k, v, out, lse, dq, dk, dv, 0.0, *PLAIN, False)
        return dq, dk, dv

    if version == "2 compiled":
        block = torch.compile(block, fullgraph=True, backend="aot_eager")
    dq, dk, dv = zip(*map(block, k.detach().chunk(2, 1), v.detach().chunk(2, 1)), strict=True)
    close((sum(dq), torch.cat(dk, dim=1), torch.cat(dv, dim=1)), expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_rng_state_repeats_the_dropout(compiled):
    leaves, forward = inputs([2, 6], [2, 9]), fa._flash_attn_forward
    if compiled:
        forward = torch.compile(forward, fullgraph=True, backend="aot_eager")
    dout = torch.randn_like(leaves[0])
    torch.manual_seed(1)
    expected = fa.flash_attn_func(*leaves, 0.5)
    torch.manual_seed(1)
    out, lse, _, state = forward(*leaves, 0.5, *PLAIN, False)
    arguments = dout, *leaves, out, lse, *(grads := buffers(leaves)), 0.5, *PLAIN, False
    fa._flash_attn_backward(*arguments, state)
    close((out, *grads), (expected, *torch.autograd.grad(expected, leaves, dout)))
    with pytest.raises(ValueError, match="needs the rng_state"):
        fa._flash_attn_backward(*arguments)


@pytest.mark.parametrize("paged", [False, True])
def test_only_the_keys_in_use_are_read(paged):
    q, k, v = (x.detach() for x in inputs([5], [12]))
    spans = slice(1, 4), slice(8, 12)
    expected = [
        by_the_book.attend(rows, k[span], v[span], 0, causal=True)[0]
        for rows, span in zip(q.split([2, 3]), spans, strict=True)
    ]
    for x in (k, v):
        x[0] = x[4:8] = torch.nan
    more = {"leftpad_k": torch.tensor([1, 2]), "seqused_k": torch.tensor([4, 6])}
    if paged:
        k, v, more["block_table"] = (
            k.view(4, 3, 2, 8),
            v.view(4, 3, 2, 8),
            torch.arange(4).view(2, 2),
        )
    sizes = offsets([2, 3]), offsets([6, 6]), 3, 6
    out = fa._flash_attn_varlen_forward(q, k, v, *sizes, 0.0, None, True, **more)[0]
    close(out, torch.cat(expected))


def test_bad_input_is_named():
    x, lse = torch.zeros(2, 5, 4, 8), torch.zeros(2, 4, 5)
    with pytest.raises(UnsupportedError, match=r"return_softmax with dropout_p=0\.1"):
        fa._flash_attn_forward(x, x, x, 0.1, *PLAIN, True)
    with pytest.raises(ValueError, match=r"softmax_lse must have shape \(2, 4, 5\)"):
        fa._flash_attn_backward(x, x, x, x, x, lse[:1], None, None, None, 0.0, *PLAIN, False)
    with pytest.raises(ValueError, match="dk must have shape"):
        fa._flash_attn_backward(x, x, x, x, x, lse, None, x[None], None, 0.0, *PLAIN, False)
    sizes = offsets([5]), offsets([5]), 5, 5
    with pytest.raises(ValueError, match="seqused_k must lie between 0 and the lengths"):
        fa._flash_attn_varlen_forward(*[x[0]] * 3, *sizes, 0.0, *PLAIN, seqused_k=torch.tensor([6]))
