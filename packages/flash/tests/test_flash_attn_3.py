"""FlashAttention 3's `flash_attn_interface`."""

import functools
import inspect
import warnings

import pytest
import torch
from torch.testing import assert_close

from attnfuse_core import FallbackWarning, UnsupportedError
from attnfuse_flash import flash_attn_3 as fa3
from packages.flash.tests import by_the_book

pytestmark = pytest.mark.filterwarnings("error::attnfuse_core.FallbackWarning")
close = functools.partial(assert_close, rtol=2e-5, atol=2e-5)

SCORES = {name: x for name, x in by_the_book.SCORES.items() if "alibi" not in name}
SCORES["chunks"] = {"attention_chunk": 3}
SCORES["causal_chunks"] = {"attention_chunk": 4, "causal": True, "window_size": (2, -1)}
DESCALE = "q_descale k_descale v_descale"
TAIL = f"""softmax_scale causal qv {DESCALE} window_size attention_chunk softcap num_splits
    pack_gqa deterministic sm_margin return_attn_probs"""
ORDERS = {
    "func": f"q k v {TAIL}",
    "varlen_func": f"""q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q seqused_k
        {TAIL}""",
    "qkvpacked_func": f"""qkv softmax_scale causal {DESCALE} window_size attention_chunk softcap
        deterministic num_heads_q sm_margin return_attn_probs""",
    "with_kvcache": f"""q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx
        cache_leftpad page_table cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens {DESCALE}
        softmax_scale causal window_size attention_chunk softcap rotary_interleaved
        scheduler_metadata num_splits pack_gqa sm_margin return_softmax_lse""",
}


def offsets(lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int()


def one(q, k, v, **scores):
    out, lse = by_the_book.attend(q, k, v, 0, **scores)
    return out, lse.where(lse != torch.inf, -torch.inf)


def batch_of(q, k, v, **scores):
    outs, lses = zip(*(one(*x, **scores) for x in zip(q, k, v, strict=True)), strict=True)
    return torch.stack(outs), torch.stack(lses)


def inputs(q_tokens, k_tokens):
    torch.manual_seed(0)
    shapes = (*q_tokens, 4, 8), (*k_tokens, 2, 8), (*k_tokens, 2, 8)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def check(actual, expected, leaves):
    close(actual, expected)
    grad = torch.randn_like(expected[0])
    close(*(torch.autograd.grad(x[0], leaves, grad) for x in (actual, expected)))


@pytest.mark.parametrize("name", ORDERS)
def test_positional_order(name):
    function = getattr(fa3, f"flash_attn_{name}")
    assert list(inspect.signature(function).parameters) == ORDERS[name].split()


@pytest.mark.parametrize("lengths", [(5, 9), (9, 5)])
@pytest.mark.parametrize("scores", SCORES)
def test_a_padded_batch(scores, lengths):
    leaves = inputs([2, lengths[0]], [2, lengths[1]])
    actual = fa3.flash_attn_func(*leaves, **SCORES[scores], return_attn_probs=True)
    check(actual, batch_of(*leaves, **SCORES[scores]), leaves)


def test_stacked_inputs():
    q, k, v = inputs([2, 5], [2, 5])
    out = fa3.flash_attn_qkvpacked_func(torch.cat([q, k, v], dim=2), causal=True, num_heads_q=4)
    close(out, batch_of(q, k, v, causal=True)[0])
    close(fa3.flash_attn_qkvpacked_func(torch.stack([k, v, k], dim=2)), batch_of(k, v, k)[0])


@pytest.mark.parametrize("scores", ["plain", "causal", "chunks", "compiled"])
def test_packed_sequences_that_are_partly_used(scores):
    function, scores = fa3.flash_attn_varlen_func, SCORES.get(scores)
    if scores is None:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
        scores = SCORES["causal"]
    q, k, v = leaves = inputs([12], [14])
    expected = torch.zeros(12, 4, 8), torch.full((4, 12), -torch.inf)
    for rows, keys in ((slice(0, 3), slice(0, 5)), (slice(5, 11), slice(6, 10))):
        expected[0][rows], expected[1][:, rows] = one(q[rows], k[keys], v[keys], **scores)
    sizes = offsets([5, 7]), offsets([6, 8]), 7, 8, torch.tensor([3, 6]), torch.tensor([5, 4])
    actual = function(*leaves, *sizes, **scores, return_attn_probs=True)
    grads = [torch.empty_like(x) for x in leaves]
    if "attention_chunk" not in scores:
        lengths = *sizes[:2], *sizes[4:], *sizes[2:4]
        fa3._flash_attn_backward(q, *leaves, *actual, *lengths, *grads, None, "causal" in scores)
        close(grads, torch.autograd.grad(expected[0], leaves, q.detach(), retain_graph=True))
    check(actual, expected, leaves)


def test_qv_scores_the_values_too():
    q, k, v, qv = leaves = [*inputs([1, 5], [1, 7]), torch.randn(1, 5, 4, 8, requires_grad=True)]
    k, v = (x.repeat_interleave(2, dim=2).transpose(1, 2) for x in (k, v))
    scores = (q.transpose(1, 2) @ k.mT + qv.transpose(1, 2) @ v.mT) / 4
    expected = (scores.softmax(-1) @ v).transpose(1, 2)
    check([fa3.flash_attn_func(*leaves[:3], qv=qv)], [expected], leaves)


@pytest.mark.parametrize("form", ["func", "varlen", "kvcache"])
def test_fp8_has_a_scale_for_each_sequence_and_head(form):
    q, k, v = tensors = [x.detach().to(torch.float8_e4m3fn) for x in inputs([2, 5], [2, 5])]
    scales = dict(zip(DESCALE.split(), torch.rand(3, 2, 2) + 0.5, strict=True))
    wide = [
        x.float() * scale.repeat_interleave(x.shape[2] // 2, dim=1)[:, None, :, None]
        for x, scale in zip(tensors, scales.values(), strict=True)
    ]
    if form == "func":
        out = fa3.flash_attn_func(q, k, v, causal=True, **scales)
    elif form == "varlen":
        sizes = offsets([5, 5]), offsets([5, 5]), 5, 5, *[torch.tensor([5, 5])] * 2
        packed = (x.flatten(0, 1) for x in tensors)
        out = fa3.flash_attn_varlen_func(*packed, *sizes, causal=True, **scales).view(q.shape)
    else:
        pools, table = torch.zeros(2, 6, 2, 2, 8).to(q.dtype), torch.randperm(6).view(2, 3)
        more = {"cache_seqlens": 0, "page_table": table, "cu_seqlens_k_new": offsets([5, 5])}
        new = k.flatten(0, 1), v.flatten(0, 1)
        out = fa3.flash_attn_with_kvcache(q, *pools, *new, causal=True, **more, **scales)
    assert_close(out, batch_of(*wide, causal=True)[0].bfloat16(), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("scores", ["plain", "causal", "chunks"])
@pytest.mark.parametrize("storage", ["rows", "chosen_rows", "leftpad", "pages", "compiled"])
def test_a_cache_takes_packed_steps(storage, scores):
    if (storage, scores) == ("leftpad", "chunks"):  # No kernel takes the two together.
        warnings.simplefilter("ignore", FallbackWarning)
    added, held, turns, scores = [3, 0, 2], [4, 2, 6], [9, 1, 0], SCORES[scores]
    q, k, v = (x.detach() for x in inputs([6], [6]))  # The last token is in no sequence.
    rows, angle = torch.randn(2, 3, 8, 2, 8), by_the_book.angles(12, 4)
    caches, more, firsts = rows.clone(), {}, [1, 0, 3] if storage == "leftpad" else [0] * 3
    function = fa3.flash_attn_with_kvcache
    if storage == "chosen_rows":
        caches, more = caches.flip(1), {"cache_batch_idx": torch.tensor([2, 1, 0])}
    elif storage == "leftpad":
        more = {"cache_leftpad": torch.tensor(firsts)}
    elif storage != "rows":
        caches = caches.view(2, 12, 2, 2, 8).flip(1)
        more = {"page_table": torch.arange(12).flip(0).view(3, 4)}
    if storage == "compiled":
        function = torch.compile(function, fullgraph=True, backend="eager")

    expected = []
    for b, (q_new, k_new, v_new) in enumerate(
        zip(*(x[:5].split(added) for x in (q, k, v)), strict=True)
    ):
        end, at = held[b] + added[b], angle[turns[b] :][: added[b]]
        rows[:, b, held[b] : end] = torch.stack([by_the_book.turn(k_new, at, True), v_new])
        q_new = by_the_book.turn(q_new, at if scores else at[:1], True)
        expected.append(one(q_new, *rows[:, b, firsts[b] : end], **scores))

    lengths = torch.tensor(held)
    more["scheduler_metadata"] = fa3.get_scheduler_metadata(3, 3, 8, 4, 2, 8, lengths, causal=True)
    more |= {"cu_seqlens_q": offsets(added), "cu_seqlens_k_new": offsets(added), "max_seqlen_q": 3}
    more |= {"rotary_seqlens": torch.tensor(turns), "return_softmax_lse": True}
    tensors = q, *caches, k, v, None, angle.cos(), angle.sin(), lengths
    out, lse, _, _ = function(*tensors, **more, **scores)
    close(out[:5], torch.cat([x[0] for x in expected]))
    close(lse[:, :5], torch.cat([x[1] for x in expected], dim=1))
    close((caches if storage in ("rows", "leftpad") else caches.flip(1)).view_as(rows), rows)


def test_the_private_forward_takes_each_kind_of_batch():
    q, k, v = (x.detach() for x in inputs([2, 3], [2, 6]))
    expected, used = batch_of(q, k[:, :4], v[:, :4], causal=True), torch.tensor([4, 4])
    forward = functools.partial(fa3._flash_attn_forward, seqused_k=used, causal=True)
    out, lse, _, _ = forward(q, k, v, out_=(given := torch.empty_like(q)))
    assert out is given
    close((out, lse), expected)
    close(forward(q, k, v, page_table=torch.tensor([[0], [1]]))[:2], expected)
    packed = {"cu_seqlens_q": offsets([3, 3]), "cu_seqlens_k": offsets([6, 6])}
    close(forward(*(x.flatten(0, 1) for x in (q, k, v)), **packed)[0].view_as(q), expected[0])


def test_parts_combine():
    q, k, v = (x.detach() for x in inputs([2, 3], [2, 6]))
    parts = [batch_of(q, *x) for x in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)]
    parts.append((torch.full_like(q, torch.nan), torch.full((2, 4, 3), -torch.inf)))
    outs, lses = (torch.stack(x) for x in zip(*parts, strict=True))
    out, lse = fa3.flash_attn_combine(outs, lses.mT)
    close((out, lse.mT), batch_of(q, k, v))
    narrow, _ = fa3.flash_attn_combine(outs, lses.mT, out_dtype=torch.float16)
    assert torch.equal(narrow, out.half())


X, FP8 = torch.zeros(2, 5, 4, 8), torch.zeros(2, 5, 4, 8).to(torch.float8_e4m3fn)
BAD = {
    "k_descale needs float8_e4m3fn": lambda: fa3.flash_attn_func(X, X, X, k_descale=X[:, 0, :, 0]),
    "q_descale must have shape": lambda: fa3.flash_attn_func(FP8, FP8, FP8, q_descale=X[0, 0]),
    "qv must have shape": lambda: fa3.flash_attn_func(X, X, X, qv=X[:1]),
    "qv can't be used with float8": lambda: fa3.flash_attn_func(FP8, FP8, FP8, qv=FP8),
    "rotary_seqlens needs rotary_cos": lambda: fa3.flash_attn_with_kvcache(
        X, X, X, rotary_seqlens=torch.tensor([0, 0])
    ),
    "cu_seqlens_k_new must rise from 0": lambda: fa3.flash_attn_with_kvcache(
        X, X, X, X[0], X[0], cache_seqlens=0, cu_seqlens_k_new=offsets([3, 3])
    ),
    "page_table and cache_batch_idx must name": lambda: fa3.flash_attn_with_kvcache(
        X, X, X, X, X, cache_seqlens=0, page_table=torch.tensor([[0], [2]])
    ),
    "seqused_q can't be used with a cache": lambda: fa3._flash_attn_forward(
        X, X, X, X, X, seqused_q=torch.tensor([1, 1])
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_what_cannot_be_honoured_is_named(message):
    with pytest.raises((UnsupportedError, TypeError, ValueError), match=message):
        BAD[message]()
