"""Second and forward-mode derivatives: each way in, their memory, and what they refuse."""

import functools
import types

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnfuse_core
import attnfuse_inductor
import attnfuse_ops
import attnfuse_reference
import attnfuse_te
from attnfuse_cli.benchmark.timing import peak
from attnfuse_core import Support
from attnfuse_ops.library import blocks
from attnfuse_ops.library.schemas import attention_derivative, attention_with_tangents
from attnfuse_ops.runtime import backends, plans
from tests.robustness.hidden_keys import KEYS, ways_to_hide

pytestmark = pytest.mark.filterwarnings("ignore::attnfuse_core.FallbackWarning")
QKV = tuple(torch.randn(3, 2, 3, 21, 8, generator=torch.Generator().manual_seed(0)))
assert_close = functools.partial(torch.testing.assert_close, rtol=2e-4, atol=2e-4)


def jvp(function, inputs):
    return func.jvp(function, inputs, tuple(x.cos() for x in inputs))


def penalty(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    gradients = torch.autograd.grad(function(*leaves).sin().sum(), leaves, create_graph=True)
    return torch.autograd.grad(sum(x.sin().sum() for x in gradients), leaves)


def through_jvp(function, inputs):
    leaves = tuple(x.detach().requires_grad_() for x in inputs)
    return torch.autograd.grad(sum(x.sin().sum() for x in jvp(function, leaves)), leaves)


def batched(function, inputs):
    out = function(*(leaves := [x.detach().requires_grad_() for x in inputs]))
    weights = torch.stack([out.detach().sin(), out.detach().cos()])
    return torch.autograd.grad(out, leaves, weights, is_grads_batched=True)


def torchs(*inputs, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*inputs, **options)


def by_hand(q, k, v, bias=0):
    hidden = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(1)
    scores = (q @ k.mT / q.shape[3] ** 0.5 + bias).masked_fill(hidden, -torch.inf)
    return scores.softmax(-1) @ v


OVER_KINDS = pytest.mark.parametrize("kind", [jvp, penalty, through_jvp, batched])


@OVER_KINDS
@pytest.mark.parametrize("order", ["bhsd", "bshd"])
def test_the_drop_in(kind, order):
    qkv = [x if order == "bhsd" else x.transpose(1, 2).contiguous().transpose(1, 2) for x in QKV]
    for inputs in (tuple(qkv), (*qkv, torch.randn(21, 21))):
        assert_close(kind(attnfuse_ops.scaled_dot_product_attention, inputs), kind(torchs, inputs))


@OVER_KINDS
def test_the_module(kind):
    module = attnfuse_te.DotProductAttention(3, 8, qkv_format="bshd", attn_mask_type="causal")

    def ours(*qkv):
        return module(*(x.transpose(1, 2) for x in qkv)).unflatten(2, (3, 8)).transpose(1, 2)

    assert_close(kind(ours, QKV), kind(functools.partial(torchs, is_causal=True), QKV))


@OVER_KINDS
def test_a_program_that_the_rewriter_fused(kind):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return by_hand(q, k, v)

    fused = torch.export.export(Model(), tuple(x.clone() for x in QKV)).module()
    assert attnfuse_inductor.fuse_attention(fused).sites and "attention_forward" in fused.code
    assert_close(kind(fused, QKV), kind(functools.partial(torchs, is_causal=True), QKV))


def test_a_graph_of_dynamos_that_the_rewriter_fused():
    def backend(graph, _):
        attnfuse_inductor.fuse_attention(graph)
        assert "attention_forward" in graph.code
        return graph

    torch.compiler.reset()
    assert_close(penalty(torch.compile(by_hand, backend=backend), QKV), penalty(by_hand, QKV))


@OVER_KINDS
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_score_mod_with_a_trained_table(kind, backend, monkeypatch):
    monkeypatch.setattr(blocks, "_CPU_SCORES", 1)
    monkeypatch.setattr(blocks, "_LEAST_QUERIES", 8)
    inputs = (*QKV, torch.randn(2, 3, 21))

    def ours(q, k, v, table):
        def score_mod(score, b, h, i, j):
            return score + table[b, h, i - j].sin()

        return attnfuse_ops.attention(q, k, v, causal=True, score_mod=score_mod, backend=backend)

    def theirs(q, k, v, table):
        distance = torch.arange(21)[:, None] - torch.arange(21)
        hidden = torch.zeros(21, 21).masked_fill(distance < 0, -torch.inf)
        return torchs(q, k, v, table[:, :, distance].sin() + hidden)

    assert_close(kind(ours, inputs), kind(theirs, inputs))


@pytest.mark.parametrize("moving", ["q", "k", "v", "bias", "sinks", "alibi"])
def test_one_tangent_alone(moving):
    call = dict(zip("qkv", QKV, strict=True)) | {"causal": True, "return_lse": True}
    call |= {"bias": torch.randn(21), "sinks": torch.randn(3), "alibi": torch.rand(3)}

    def attend(backend, x):
        return attnfuse_ops.attention(**call | {moving: x}, backend=backend)

    on = [jvp(functools.partial(attend, x), (call[moving],)) for x in ("cpu", "reference")]
    assert_close(*on)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("way", ways_to_hide(1))
def test_junk_in_hidden_keys_and_their_tangents_changes_nothing(way, dtype):
    options, seen = ways_to_hide(71)[way]
    q, (k, v) = torch.randn(2, 2, 71, 24).to(dtype), torch.randn(2, 2, 1, KEYS, 24).to(dtype)

    def attend(*qkv):
        torch.manual_seed(0)
        return attnfuse_ops.attention(*qkv, **options)

    spoilt = (q, *(x.where(seen[:, None], torch.nan) for x in (k, v)))
    for kind in (jvp, penalty):
        torch.testing.assert_close(kind(attend, spoilt), kind(attend, (q, k, v)), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [jvp, penalty, through_jvp])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_row_that_sees_no_key_gives_zeros(kind, backend):
    def attend(*qkv):
        return attnfuse_ops.attention(*qkv, mask=torch.tensor(False), backend=backend)

    assert not any(x.any() for x in kind(attend, QKV))


@pytest.mark.parametrize("kind", [penalty, through_jvp])
@pytest.mark.parametrize("layout", ["bhsd", "sbhd"])
@pytest.mark.parametrize("planes", [(1, 1), (2, 4)])
def test_keys_between_those_that_a_block_sees_are_left_out(kind, layout, planes, monkeypatch):
    monkeypatch.setattr(blocks, "_CPU_SCORES", 1)
    monkeypatch.setattr(blocks, "_LEAST_QUERIES", 32)
    i, j = torch.arange(70)[:, None], torch.arange(203)
    band = (j - 2 * i - torch.randint(60, (*planes, 1, 1))).abs() < 5
    dense = band | (j < 3) | (j % 50 == 1) | (j == 202)
    shapes = (2, 4, 70, 8), (2, 2, 203, 8), (2, 2, 203, 8)
    qkv = [torch.randn([shape["bhsd".index(x)] for x in layout]) for shape in shapes]
    inputs = *qkv, torch.randn(4, 1, 203), torch.rand(4) / 9

    def attend(mask, q, k, v, bias, alibi):
        torch.manual_seed(0)
        terms = {"bias": bias, "alibi": alibi, "window": (150, 9), "dropout": 0.2}
        return attnfuse_ops.attention(q, k, v, layout=layout, mask=mask, **terms)

    masks = attnfuse_ops.SparseMask.from_dense(dense), dense
    assert_close(*(kind(functools.partial(attend, mask), inputs) for mask in masks))


@pytest.mark.parametrize("kind", [jvp, penalty, through_jvp])
def test_memory_and_work_grow_with_the_length(kind, monkeypatch):
    scores, follow = [], blocks.Block.indices

    def counting(block):
        scores.append(len(block.heads) * len(block.queries) * len(block.keys))
        return follow(block)

    def cost(tokens):
        ends = torch.arange(tokens) + 1
        mask = attnfuse_ops.SparseMask.from_ranges((ends - 50).clamp(min=0), ends, tokens)
        mask |= attnfuse_ops.SparseMask.from_ranges(ends * 0, ends.clamp(max=4), tokens)
        # A score_mod keeps the fused pass from taking forward mode.
        attend = functools.partial(attnfuse_ops.attention, mask=mask, score_mod=lambda x, *_: 2 * x)
        scores.clear()
        return peak(lambda: kind(attend, tuple(torch.randn(3, 1, 1, tokens, 8)))), sum(scores)

    monkeypatch.setattr(blocks.Block, "indices", counting)
    (memory, work), (more_memory, more_work) = cost(600), cost(6000)
    assert more_memory < 3 * memory and 0 < more_work < 13 * work


@pytest.mark.sweep(each=[], at_least=1)
@pytest.mark.parametrize("kind", [penalty, through_jvp])
def test_the_last_block_of_a_long_sequence_fits(kind):
    """A block's memory depends on the keys alone, so a few queries show what 16,384 would take."""
    inputs = (torch.randn(1, 2, 256, 64), *torch.randn(2, 1, 2, 16384, 64))
    assert peak(lambda: kind(attnfuse_ops.attention, inputs)) < 300 * 2**20


def test_under_inference_mode_and_autocast():
    expected = jvp(functools.partial(attnfuse_ops.attention, backend="reference"), QKV)[1]
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        q, k, v = (x.clone() for x in QKV)
        directions = [x.cos() for x in (q, k, v)]
        call = "q,k,v/grad_out", directions, None, None, q, k, v, []
        (actual,) = attention_derivative(*call, backend="reference")
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("kind", [jvp, penalty])
def test_dropout_that_cannot_be_replayed_is_refused(kind, monkeypatch):
    names = ("priority", "kernel_name", "forward", "backward")
    own_dropout = types.SimpleNamespace(
        SUPPORT=Support(None, [torch.float32], attnfuse_reference.SUPPORT.features),
        **{name: getattr(attnfuse_reference, name) for name in names},
    )
    monkeypatch.setattr(backends, "_BACKENDS", attnfuse_ops.installed_backends())
    attnfuse_ops.register_backend("own", own_dropout)
    attend = functools.partial(attnfuse_ops.attention, backend="own")
    try:
        assert_close(kind(attend, QKV), kind(torchs, QKV))
        with pytest.raises(attnfuse_core.UnsupportedError, match=r"own backend's dropout.*'cpu'"):
            kind(functools.partial(attend, dropout=0.5), QKV)
    finally:
        plans.forget()


def test_fp8_has_no_tangents():
    def attend(x):
        return attnfuse_ops.attention(*[x.to(torch.float8_e4m3fn)] * 3, descale=(1.0, 1.0, 1.0))

    with pytest.raises(
        attnfuse_core.UnsupportedError, match=r"FP8 attention .* has no derivatives"
    ):
        jvp(attend, QKV[:1])


@pytest.mark.parametrize(
    ("path", "directions", "message"),
    [
        ("q/sinks", QKV[:1], "each step of path must list some of"),
        ("q,q/grad_out", QKV[:2], "each step of path must list some of"),
        ("q,k/grad_out", QKV[:1], r"directions must hold \['q.0', 'k.0'\]"),
        ("k/grad_out", [QKV[1][:, :, 1:]], "direction k.0 must have shape"),
        ("k/grad_out", [QKV[1].double()], "direction k.0 must have shape"),
    ],
)
def test_the_op_checks_its_input(path, directions, message):
    with pytest.raises(ValueError, match=message):
        attention_derivative(path, list(directions), None, None, *QKV, [])


@pytest.mark.parametrize("op", [attention_derivative, attention_with_tangents])
def test_the_fakes_match(op):
    call = "q,v/grad_out,grad_lse", [QKV[1], QKV[2]], None, None, *QKV, []
    for backend in ("cpu", "reference"):
        settings = {"out_order": "bshd", "return_lse": True, "backend": backend}
        torch.library.opcheck(op, call, settings, test_utils=("test_schema", "test_faketensor"))
