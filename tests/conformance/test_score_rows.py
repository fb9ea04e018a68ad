"""Sums over rows of captured tensors in a `score_mod`, as for MLA's rotary part."""

import io

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close

import attnfuse_core
import attnfuse_ops
from attnfuse_ops.masks import tracing
from attnfuse_ops.masks.tracing.rows import MAX_LENGTH
from attnfuse_ops.runtime import plans
from tests.conformance.score_program_checks import BUILDS, compare, on_the_reference, qkv

pytestmark = [
    pytest.mark.filterwarnings("error::attnfuse_core.FallbackWarning"),
    pytest.mark.filterwarnings("ignore:flex_attention called without"),
]


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    plans.forget()


def rows(length=5, q_len=37, kv_len=101):
    """One for each query, and one for each key that all heads share."""
    return torch.randn(2, 4, q_len, length), torch.randn(2, 1, kv_len, length)


def with_term(term, of_queries, of_keys):
    return lambda s, b, h, i, j: s + 0.25 * term(of_queries[b, h, i], of_keys[b, h // 4, j])


def torchs(q, k, v, score_mod):
    return flex_attention(q, k, v, score_mod, enable_gqa=True)


def text_of(score_mod):
    return tracing._traced(score_mod, torch.device("cpu"))[0]


SPELLINGS = {
    "dot": torch.dot,
    "method": lambda x, y: x.dot(y),
    "keyword": lambda x, y: torch.dot(x, tensor=y),
    "@": lambda x, y: x @ y,
    "matmul": torch.matmul,
    "inner": torch.inner,
    "vdot": torch.vdot,
    "vecdot": lambda x, y: torch.linalg.vecdot(x, y, dim=-1),
    "einsum": lambda x, y: torch.einsum("d,d->", x, y),
    "einsum with dots": lambda x, y: torch.einsum("...d, ...d -> ...", x, y),
    "sum": lambda x, y: (x * y).sum(),
    "sum(-1)": lambda x, y: (x * y).sum(-1),
    "sum(dim)": lambda x, y: torch.sum(x * y, dim=[0], keepdim=False),
    "slices": lambda x, y: x[:] @ y[...],
    "casts": lambda x, y: x.float() @ y.to(x.dtype).contiguous(),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_of_a_dot_product_is_the_same_program(name):
    inputs, captured = qkv(), rows()
    score_mod = with_term(SPELLINGS[name], *captured)
    assert text_of(score_mod) == text_of(with_term(torch.dot, *captured))
    assert_close(attnfuse_ops.attention(*inputs, score_mod=score_mod), torchs(*inputs, score_mod))


def in_place(x, y):
    product = x * y
    same = product
    product += x
    return same.tanh_().sum()


WEIGHTS = torch.linspace(-1, 1, 5)
# Each works on whole tensors too, which `compare` needs.
TERMS = {
    "product": lambda x, y: (x * y).sum(-1),
    "distance": lambda x, y: -(x - y).square().mean(-1),
    "additive": lambda x, y: (WEIGHTS * (x + y).tanh()).sum(-1),
    "cosine": lambda x, y: (x * y).sum(-1) * ((x * x).sum(-1) * (y * y).sum(-1)).rsqrt(),
    "centered": lambda x, y: ((x - x.mean(-1, keepdim=True)) * y).sum(-1),
    "counts": lambda x, y: ((x > 0) == (y > 0)).sum(-1) * torch.where(x > y, x, 0.5).sum(-1) / 4,
}


@pytest.mark.parametrize(
    "attend", [attnfuse_ops.attention, on_the_reference], ids=["cpu", "reference"]
)
@pytest.mark.parametrize("name", TERMS)
def test_gradients_reach_the_rows(name, attend):
    compare(lambda *captured: with_term(TERMS[name], *captured), rows(), attend, causal=True)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize(("q_len", "length", "key_heads"), [(1, 1, 1), (37, 3, 4), (70, 16, 1)])
def test_gradients_of_ragged_tiles_and_strided_rows(build, q_len, length, key_heads, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_CPU_ISA", build)

    def make(x, y):
        x, y = x.mT, y[..., ::2]
        return lambda s, b, h, i, j: s + (x[b, h, i] * y[h % key_heads, j]).sum(-1) / 4

    captured = torch.randn(2, 4, length, q_len), torch.randn(key_heads, 101, 2 * length)
    compare(make, captured, inputs=qkv(q_len))


def test_dynamo_traces_the_spellings():
    inputs, (x, y) = qkv(), rows()
    names = "method", "inner", "vecdot", "einsum", "sum(dim)", "slices"
    terms = [*[SPELLINGS[name] for name in names], TERMS["centered"], in_place]

    def score_mod(s, b, h, i, j):
        row, other = x[b, h, i, :], y[b, 0, j, ...]
        return s + sum([term(row, other) for term in terms]) / 16 + WEIGHTS @ other

    compiled = torch.compile(attnfuse_ops.attention, fullgraph=True, backend="eager")
    out = attnfuse_ops.attention(*inputs, score_mod=score_mod)
    assert torch.equal(compiled(*inputs, score_mod=score_mod), out)
    assert_close(out, attnfuse_ops.attention(*inputs, score_mod=score_mod, backend="reference"))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_the_drop_in_trains_latent_attention(compiled):
    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, 40, 40, device="cpu")

    def attend(q, k, v, x, y):
        score_mod = with_term(torch.dot, x, y)
        return attnfuse_ops.flex_attention(q, k, v, score_mod, blocks, 0.25, enable_gqa=True)

    def concatenated(q, k, v, x, y):
        q, k = torch.cat([q, x], -1), torch.cat([k, y.expand(-1, 2, -1, -1)], -1)
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=0.25, enable_gqa=True
        )

    inputs = [*qkv(40, 40), *rows(64, 40, 40)]
    expected = flex_attention(
        *inputs[:3], with_term(torch.dot, *inputs[3:]), blocks, 0.25, enable_gqa=True
    )
    leaves, upstream = [x.requires_grad_() for x in inputs], torch.randn_like(expected)
    out = torch.compile(attend, fullgraph=True, backend="aot_eager", disable=not compiled)(*leaves)
    assert_close(out, expected)
    assert_close(*[torch.autograd.grad(x, leaves, upstream) for x in (out, concatenated(*leaves))])


class Latent(torch.nn.Module):
    def forward(self, q, k, v, x, y):
        return attnfuse_ops.attention(q, k, v, score_mod=with_term(torch.dot, x, y))


def test_only_a_new_length_of_the_rows_recompiles():
    graphs = []
    compiled = torch.compile(
        Latent(), fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g
    )
    for length, q_len, count in ((5, 9, 1), (5, 12, 1), (7, 12, 2)):
        inputs = *qkv(q_len, q_len + 20), *rows(length, q_len, q_len + 20)
        assert_close(compiled(*inputs), torchs(*inputs[:3], with_term(torch.dot, *inputs[3:])))
        assert len(graphs) == count


def test_one_graph_holds_two_programs():
    def both(q, k, v, x, y):
        return Latent()(q, k, v, x, y), Latent()(q, k, v, x[..., :2], y[..., :2])

    inputs = *qkv(), *rows()
    assert_close(torch.compile(both, fullgraph=True, backend="eager")(*inputs), both(*inputs))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_it_exports_with_any_number_of_tokens_and_a_jit_trace_refuses_it():
    file, shapes = io.BytesIO(), [{2: torch.export.Dim.DYNAMIC}] * 5
    torch.export.save(torch.export.export(Latent(), (*qkv(), *rows()), dynamic_shapes=shapes), file)
    inputs = *qkv(9, 20), *rows(5, 9, 20)
    assert_close(torch.export.load(file).module()(*inputs), Latent()(*inputs))
    with pytest.raises(attnfuse_core.UnsupportedError, match="a row of a tensor"):
        torch.jit.trace(Latent(), inputs)


def test_it_decodes_from_a_cache():
    (q, k, v), (x, y) = qkv(1, 30), rows(5, 1, 30)
    score_mod = with_term(torch.dot, x, y)
    cache = attnfuse_ops.KVCache(2, 32, 2, 16, dtype=torch.float32)
    attnfuse_ops.attention(q, k[:, :, :-1], v[:, :, :-1], cache=cache)
    out = attnfuse_ops.attention(q, k[:, :, -1:], v[:, :, -1:], cache=cache, score_mod=score_mod)
    assert_close(out, torchs(q, k, v, score_mod))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8], ids=str)
@pytest.mark.parametrize(
    "term",
    [
        lambda x, y: x.contiguous() @ y.to(x.dtype),
        SPELLINGS["sum"],
        lambda x, y: (x * y).sum(dtype=torch.float32),
    ],
    ids=["dot", "sum", "wide sum"],
)
def test_narrow_rows_round_and_wrap_as_in_torch(term, dtype):
    # Whole numbers have exact sums in any order, and these need more than the dtype's bits.
    x, y = [torch.randint(-90, 90, (n, 5)).to(dtype) for n in (9, 11)]
    expected = torch.tensor([[float(term(a, b)) for b in y] for a in x])
    q, k = torch.zeros(1, 1, 9, 11), torch.eye(11)[None, None]

    def score_mod(s, b, h, i, j):
        return s + (term(x[i], y[j]).float() - expected[i, j])

    out = attnfuse_ops.attention(q, k, k, score_mod=score_mod)
    assert_close(out, torch.full_like(out, 1 / 11))


def test_backward_saves_nothing_of_the_size_of_the_scores():
    leaves, saved = [x.requires_grad_() for x in (*qkv(200, 200), *rows(5, 200, 200))], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        Latent()(*leaves)
    assert max(x.numel() for x in saved) == leaves[0].numel()


def test_a_row_outside_its_tensor_raises():
    with pytest.raises(IndexError, match="index 100 is out of bounds"):
        Latent()(*qkv(), *rows(kv_len=100))


@pytest.mark.filterwarnings("ignore::attnfuse_core.FallbackWarning")
@pytest.mark.parametrize(
    "term",
    [
        lambda x, y: x @ torch.ones(4),
        lambda x, y: x @ torch.ones(1),
        lambda x, y: x @ y.half(),
        lambda x, y: (x * y).sum(1),
        lambda x, y: x[:, :].sum(),
        lambda x, y: x * y,
    ],
    ids=["lengths", "no broadcast", "dtypes", "axis", "slices", "no sum"],
)
def test_what_torch_refuses_is_refused(term):
    score_mod = with_term(term, *rows())
    with pytest.raises(tracing.Untraceable):
        text_of(score_mod)
    with pytest.raises((RuntimeError, IndexError, ValueError)):
        attnfuse_ops.attention(*qkv(), score_mod=score_mod)


FALLBACKS = {
    "an `einsum` that is not a dot product": lambda x, y: torch.einsum("c,d->", x, y),
    "`einsum` that is not": lambda x, y: torch.einsum("d", x) @ y,
    "`matmul` of more than one row": lambda x, y: x @ torch.eye(5) @ y,
    "an index into a row that it computed": lambda x, y: (x * y)[0],
    "a row that is empty or longer": lambda x, y: (x[0] * torch.ones(MAX_LENGTH + 1)).mean(),
    "a 0-dim tensor of a wider dtype": lambda x, y: (x.half() * y[0]).sum(),
    "a write to a tensor that it did not compute": lambda x, y: x.mul_(2) @ y,
}


@pytest.mark.parametrize("cause", FALLBACKS)
def test_other_uses_of_rows_fall_back_and_are_named(cause):
    inputs, score_mod = qkv(), with_term(FALLBACKS[cause], *rows())
    with pytest.warns(attnfuse_core.FallbackWarning, match=cause):
        out = attnfuse_ops.attention(*inputs, score_mod=score_mod)
    assert torch.equal(
        out, attnfuse_ops.attention(*inputs, score_mod=score_mod, backend="reference")
    )
