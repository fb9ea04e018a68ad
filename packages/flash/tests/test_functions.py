"""The six functions without a cache, the padding helpers and rotary embeddings."""

import functools
import inspect
import itertools
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import attnfuse_core
import attnfuse_flash as fa
import attnfuse_ops
from attnfuse_flash import bert_padding, conventions
from attnfuse_flash.layers.rotary import apply_rotary_emb
from packages.flash.tests import by_the_book
from packages.flash.tests.by_the_book import SCORES

FORMS = ["func", "kvpacked_func", "qkvpacked_func"]
FORMS += [f"varlen_{form}" for form in FORMS]
close = functools.partial(assert_close, rtol=2e-5, atol=2e-5)
whole = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")

# As flash-attn 2.8.3 has them.
OPTIONS = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
    "alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
OFFSETS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    fa.flash_attn_func: f"q, k, v, {OPTIONS}",
    fa.flash_attn_kvpacked_func: f"q, kv, {OPTIONS}",
    fa.flash_attn_qkvpacked_func: f"qkv, {OPTIONS}",
    fa.flash_attn_varlen_func: f"q, k, v, {OFFSETS}, {OPTIONS}, block_table=None",
    fa.flash_attn_varlen_kvpacked_func: f"q, kv, {OFFSETS}, {OPTIONS}",
    fa.flash_attn_varlen_qkvpacked_func: f"qkv, cu_seqlens, max_seqlen, {OPTIONS}",
    fa.flash_attn_with_kvcache: (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
        "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, "
        "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
        "rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False"
    ),
    bert_padding.unpad_input: "hidden_states, attention_mask, unused_mask=None",
    bert_padding.pad_input: "hidden_states, indices, batch, seqlen",
    apply_rotary_emb: (
        "x, cos, sin, interleaved=False, inplace=False, seqlen_offsets=0, cu_seqlens=None, "
        "max_seqlen=None"
    ),
}


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_names_order_and_defaults(function):
    listed = inspect.signature(function).parameters.values()
    assert ", ".join(str(x.replace(annotation=x.empty)) for x in listed) == SIGNATURES[function]


def offsets(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


class Call:
    """Three sequences for one form. Where they may differ, one has more queries than keys."""

    def __init__(self, form):
        self.function, self.form = getattr(fa, f"flash_attn_{form}"), form
        self.q_lens, self.kv_lens = (
            ([9, 1, 14], [12, 7, 5]) if "varlen" in form else ([9] * 3, [6] * 3)
        )
        kv_heads = 2
        if "qkv" in form:
            self.kv_lens, kv_heads = self.q_lens, 4
        shapes = [(sum(self.q_lens), 4, 16), *[(sum(self.kv_lens), kv_heads, 16)] * 2]
        self.leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def arguments(self):
        q, k, v = (x if "varlen" in self.form else x.unflatten(0, (3, -1)) for x in self.leaves)
        lengths = [offsets(self.q_lens), offsets(self.kv_lens), max(self.q_lens), max(self.kv_lens)]
        lengths = lengths if "varlen" in self.form else []
        if "qkv" in self.form:
            return torch.stack([q, k, v], dim=-3), *lengths[::2]
        return (
            (q, torch.stack([k, v], dim=-3), *lengths) if "kv" in self.form else (q, k, v, *lengths)
        )

    def expected(self, **options):
        q, k, v = self.leaves
        each = zip(
            q.split(self.q_lens),
            k.split(self.kv_lens),
            v.split(self.kv_lens),
            range(3),
            strict=True,
        )
        outs, lses = zip(*(by_the_book.attend(*x, **options) for x in each), strict=True)
        if "varlen" in self.form:
            return torch.cat(outs), torch.cat(lses, dim=1)
        return torch.stack(outs), torch.stack(lses)

    def with_gradients(self, out):
        return out, torch.autograd.grad(
            out, self.leaves, torch.arange(out.numel()).sin().view_as(out)
        )


@pytest.mark.parametrize("options", SCORES.values(), ids=SCORES)
@pytest.mark.parametrize("form", FORMS)
def test_outputs_lse_and_gradients(form, options):
    call = Call(form)
    expected, expected_lse = call.expected(**options)
    actual = call.function(*call.arguments(), **options)
    close(call.with_gradients(actual), call.with_gradients(expected))
    out, lse, weights = call.function(*call.arguments(), **options, return_attn_probs=True)
    close((out, lse), (expected, expected_lse))
    assert (weights.shape, lse.requires_grad) == ((0,), False)


@pytest.mark.sweep(each=[], at_least=2)
@pytest.mark.parametrize("form", FORMS)
def test_each_form_compiles_whole_with_everything_by_position(form):
    call, slopes = Call(form), by_the_book.SLOPES
    options = {"softmax_scale": 0.3, "causal": True, "window_size": (4, -1), "softcap": 2.0}
    arguments = *call.arguments(), 0.0, *options.values(), slopes, True, True
    out, lse, _ = whole(call.function)(*arguments)
    expected, expected_lse = call.expected(**options, alibi_slopes=slopes)
    close((call.with_gradients(out), lse), (call.with_gradients(expected), expected_lse))


@pytest.mark.parametrize("form", FORMS)
def test_dropout_is_the_references(form):
    call = Call(form)

    def dropped():
        torch.manual_seed(1)
        return call.with_gradients(call.function(*call.arguments(), dropout_p=0.3))

    def on_the_reference(*qkv, dropout, **rest):
        return attnfuse_ops.attention(*qkv, **rest | {"dropout": 0.3, "backend": "reference"})

    actual = dropped()
    with mock.patch.object(conventions, "attention", on_the_reference):
        close(actual, dropped())
    assert not torch.allclose(actual[0], call.expected()[0], atol=0.1)


@pytest.mark.parametrize("compiled", [False, True])
def test_packed_queries_read_blocks(compiled):
    call, table = Call("varlen_func"), torch.tensor([[4, 0, 2], [5, 1, -1], [3, 6, -1]]).int()
    q, k, v, *lengths, _ = call.arguments()
    pools = torch.full((2, 7, 4, 2, 16), torch.nan)
    for pool, x in zip(pools, (k, v), strict=True):
        for blocks, tokens in zip(table, x.detach().split(call.kv_lens), strict=True):
            places = torch.arange(len(tokens))
            pool[blocks[places // 4], places % 4] = tokens
    function = whole(call.function) if compiled else call.function
    out = function(q.detach(), *pools, *lengths, 4096, causal=True, block_table=table)
    close(out, call.expected(causal=True)[0])
    with pytest.raises(attnfuse_core.UnsupportedError, match="gradients with paged"):
        call.function(q, *pools, *lengths, 12, block_table=table)


@pytest.mark.parametrize("form", FORMS)
def test_deterministic_rules_out_backends_whose_gpu_sums_vary(form):
    call = Call(form)
    off_the_cpu = [x.to("meta") if torch.is_tensor(x) else x for x in call.arguments()]
    with mock.patch.object(conventions, "attention") as attention:
        for deterministic, training in ((True, True), (False, True), (True, False)):
            with torch.set_grad_enabled(training):
                call.function(*off_the_cpu, deterministic=deterministic)
    backends = [x.kwargs["backend"] for x in attention.call_args_list]
    assert backends == ["-cudnn,-fa4,-sdpa", None, None]


def test_slopes_get_no_gradient_and_autocast_changes_no_dtype():
    x = torch.randn(1, 5, 4, 8, dtype=torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        out = fa.flash_attn_func(x, x, x, alibi_slopes=torch.ones(4, requires_grad=True))
    assert (out.dtype, out.requires_grad) == (torch.float16, False)


X, ONES = torch.zeros(2, 5, 4, 8), torch.ones(5, 4)
BAD = {
    "return_attn_probs with dropout_p=0.1": lambda: fa.flash_attn_func(
        X, X, X, 0.1, return_attn_probs=True
    ),
    r"qkv must have shape \(total, .*parts = 3": lambda: fa.flash_attn_varlen_qkvpacked_func(
        X, X, 5
    ),
    r"kv must have shape \(batch, .*got \(2, 5, 4, 8\)": lambda: fa.flash_attn_kvpacked_func(X, X),
    "window_size must be a pair": lambda: fa.flash_attn_func(X, X, X, window_size=128),
    "alibi_slopes must be a tensor": lambda: fa.flash_attn_func(X, X, X, alibi_slopes=[1.0]),
    "softcap must be positive and finite": lambda: fa.flash_attn_func(X, X, X, softcap=torch.nan),
    "attention_mask must have shape": lambda: bert_padding.unpad_input(X, ONES),
    "cos must cover each position": lambda: apply_rotary_emb(X, ONES, ONES, seqlen_offsets=-1),
    "cos must turn at most the head dim": lambda: apply_rotary_emb(X, *torch.ones(2, 5, 5)),
    "sin must have shape": lambda: apply_rotary_emb(X, ONES, ONES[:1]),
}


@pytest.mark.parametrize("message", BAD)
def test_what_cannot_be_honoured_is_named(message):
    with pytest.raises((attnfuse_core.UnsupportedError, TypeError, ValueError), match=message):
        BAD[message]()


def test_unpadding():
    x = torch.arange(12.0).view(3, 4, 1)
    used = torch.tensor([[0, 1, 1, 0], [0, 0, 0, 0], [1, 0, 0, 0]])
    spare = torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0], [0, 0, 0, 0]])
    tokens, indices, starts, longest, lengths = bert_padding.unpad_input(x, used, spare)
    assert tokens.flatten().tolist() == indices.tolist() == [1, 2, 3, 8]
    assert (starts.tolist(), longest, lengths.tolist()) == ([0, 3, 3, 4], 3, [2, 0, 1])
    assert (starts.dtype, lengths.dtype, type(longest)) == (torch.int32, torch.int32, int)
    assert torch.equal(bert_padding.pad_input(tokens, indices, 3, 4), x * (used + spare)[..., None])

    listed = torch.tensor([[2, 1, 0, 0], [0, 0, 0, 0], [4, 0, 0, 0]])
    tokens, indices, starts, longest = bert_padding.unpad_input_for_concatenated_sequences(
        x, listed
    )
    assert tokens.flatten().tolist() == indices.tolist() == [0, 1, 2, 8, 9, 10, 11]
    assert (starts.tolist(), longest) == ([0, 2, 3, 7], 4)


def test_a_residual_adds_its_gradient():
    x = torch.zeros(3, 1, requires_grad=True)
    chosen, residual = bert_padding.index_first_axis_residual(x, torch.tensor([2]))
    assert torch.autograd.grad(2 * chosen.sum() + residual.sum(), x)[0].tolist() == [[1], [1], [3]]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_padded_batch_goes_there_and_back(compiled):
    def attend(qkv, mask):
        tokens, indices, starts, longest, _ = bert_padding.unpad_input(qkv, mask)
        out = fa.flash_attn_varlen_qkvpacked_func(tokens, starts, longest)
        return bert_padding.pad_input(out, indices, *mask.shape)

    attend, qkv = whole(attend) if compiled else attend, torch.randn(2, 9, 3, 2, 8).requires_grad_()
    for mask in torch.rand(2, 2, 9) < 0.7:
        q, k, v = qkv.transpose(1, 3).unbind(2)
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None, None])
        outs = attend(qkv, mask), expected.transpose(1, 2) * mask[..., None, None]
        close(*((out, torch.autograd.grad(out.square().sum(), qkv)) for out in outs))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("starts", [0, 3, torch.tensor([4, 0])], ids=["zero", "int", "tensor"])
@pytest.mark.parametrize(("interleaved", "pairs"), [(False, 4), (True, 4), (False, 3), (True, 1)])
def test_rotary_embeddings(interleaved, pairs, starts, packed):
    lengths, angle = [2, 8] if packed else [5, 5], by_the_book.angles(12, pairs)
    leaf = torch.randn(10, 3, 8, requires_grad=True)
    each = zip(leaf.split(lengths), (starts + torch.zeros(2).int()).tolist(), strict=True)
    expected = torch.cat([by_the_book.turn(x, angle[n:][: len(x)], interleaved) for x, n in each])
    options = {"cu_seqlens": offsets(lengths), "max_seqlen": 8} if packed else {}
    for inplace in (False, True):
        x = (leaf if packed else leaf.view(2, 5, 3, 8)).clone()
        out = apply_rotary_emb(x, angle.cos(), angle.sin(), interleaved, inplace, starts, **options)
        assert (out is x) == inplace
        outs = out.view_as(leaf), expected
        close(*((y, torch.autograd.grad(y, leaf, leaf.cos(), retain_graph=True)) for y in outs))
