"""torch's `varlen_attn` on a CPU, against its SDPA on each sequence in float64."""

import gc
import itertools

import pytest
import torch
from torch.nn.attention import varlen
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import attnfuse
from packages.ops.tests.activated import results

QUERIES, KEYS = (5, 0, 33, 9), (5, 3, 40, 4)
newer_torch = pytest.mark.skipif(
    not hasattr(varlen, "varlen_attn_out"), reason="an older varlen_attn"
)


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    yield
    attnfuse.deactivate()


def offsets(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def inputs(kv_heads=4):
    shapes = (sum(QUERIES), 4), (sum(KEYS), kv_heads), (sum(KEYS), kv_heads)
    return [torch.randn(*shape, 8, requires_grad=True) for shape in shapes]


def packed(q, k, v, **options):
    return varlen_attn(q, k, v, offsets(QUERIES), offsets(KEYS), max(QUERIES), max(KEYS), **options)


def one_by_one(q, k, v, window_size=(-1, -1), used=KEYS, **options):
    left, right = (1000 if size < 0 else size for size in window_size)
    outs = []
    for *parts, n in zip(q.split(QUERIES), k.split(KEYS), v.split(KEYS), used, strict=True):
        a, b, c = (x.double().transpose(0, 1) for x in parts)
        ahead = torch.arange(n) - torch.arange(n - a.shape[1], n)[:, None]
        mask = (ahead >= -left) & (ahead <= right)
        outs.append(sdpa(a, b[:, :n], c[:, :n], mask, **options).transpose(0, 1))
    return torch.cat(outs).to(q.dtype)


@pytest.mark.parametrize("window_size", [(-1, -1), (-1, 0), (4, 0), (2, 3)])
@pytest.mark.parametrize("scale", [None, 0.1])
def test_outputs_and_gradients(window_size, scale):
    qkv, options = inputs(), {"window_size": window_size, "scale": scale}
    expected = results(one_by_one, *qkv, **options)
    with attnfuse.activate():
        torch.testing.assert_close(results(packed, *qkv, **options), expected)


def test_lse_is_flash_attentions():
    q, k, v = inputs()
    with attnfuse.activate():
        _, lse = packed(q, k, v, window_size=(-1, 0), return_aux=AuxRequest(lse=True))
    assert lse.shape == (4, sum(QUERIES))
    scores = torch.einsum("hd,khd->hk", q[4], k[:5]) / 8**0.5
    torch.testing.assert_close(lse[:, 4], scores.logsumexp(1))
    assert lse[:, -9:-4].isposinf().all()  # Nine queries have four keys.


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_backward_after_deactivation(reentrant):
    qkv = inputs()
    expected = torch.autograd.grad(one_by_one(*qkv).sum(), qkv)
    with attnfuse.activate():
        out = (
            packed(*qkv) if reentrant is None else checkpoint(packed, *qkv, use_reentrant=reentrant)
        )
    with pytest.raises(NotImplementedError, match="only while attnfuse is active"):
        packed(*qkv)
    out.sum().backward()
    torch.testing.assert_close([x.grad for x in qkv], list(expected))


def test_deactivation_takes_the_kernels_out():
    with attnfuse.activate():
        results(packed, *inputs())
    gc.collect()
    with pytest.raises(NotImplementedError, match="with arguments from the 'CPU' backend"):
        packed(*inputs())


def test_results_have_the_strides_that_compilers_expect():
    qkv = [x.detach().transpose(0, 1).contiguous().transpose(0, 1) for x in inputs()]
    expected = results(one_by_one, *[x.requires_grad_() for x in qkv])
    with attnfuse.activate():
        got = results(torch.compile(packed, backend="aot_eager"), *qkv)
    torch.testing.assert_close(got, expected)
    assert [x.stride() for x in got] == [x.stride() for x in (qkv[0], *qkv)]


@newer_torch
def test_grouped_heads():
    qkv = inputs(kv_heads=2)
    expected = results(one_by_one, *qkv, enable_gqa=True)
    with attnfuse.activate():
        torch.testing.assert_close(results(packed, *qkv, enable_gqa=True), expected)


@newer_torch
@pytest.mark.parametrize("is_paged", [False, True])
@pytest.mark.parametrize("num_splits", [None, 1])
def test_a_partly_used_cache(is_paged, num_splits):
    (q, k, v), used = (x.detach() for x in inputs()), (5, 1, 35, 2)
    expected = one_by_one(q, k, v, (-1, 0), used)
    options = {"seqused_k": torch.tensor(used, dtype=torch.int32), "num_splits": num_splits}
    if is_paged:
        order = torch.randperm(12)
        padded = [torch.nested.as_nested_tensor(list(x.split(KEYS))) for x in (k, v)]
        k, v = (x.to_padded_tensor(0, (4, 48, 4, 8)).view(12, 16, 4, 8)[order] for x in padded)
        options["block_table"] = order.argsort().view(4, 3).int()
    call = q, k, v, offsets(QUERIES), offsets(KEYS), max(QUERIES), max(used)
    out = torch.empty_like(q)
    with attnfuse.activate():
        got = varlen_attn(*call, window_size=(-1, 0), **options)
        varlen.varlen_attn_out(out, *call, window_size=(-1, 0), **options)
    torch.testing.assert_close([got, out], [expected, expected])
