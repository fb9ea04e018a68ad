"""A traced `score_mod` on the CPU kernel, against the function itself on autograd."""

import io
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import attnfuse_core
import attnfuse_ops
from attnfuse_core.score_program import OPERATIONS, OUTPUTS
from attnfuse_cpu import _native
from attnfuse_ops import attention_forward
from attnfuse_ops.masks.tracing import signatures
from attnfuse_ops.masks.tracing.functions import FUNCTIONS
from attnfuse_ops.masks.tracing.rows import REDUCTIONS
from attnfuse_ops.runtime import plans
from tests.conformance.check import DTYPES, on_threads
from tests.conformance.score_mod_cases import ROWS, check_score_mod
from tests.conformance.score_program_checks import BUILDS, by_hand, compare, on_the_reference, qkv

pytestmark = pytest.mark.filterwarnings("error::attnfuse_core.FallbackWarning")


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    plans.forget()


@pytest.mark.sweep(at_least=200)
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_it_combines_with_every_argument(row, build, dtype, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_CPU_ISA", build)
    check_score_mod(row, dtype, not row.page_size and 0 not in (row.batch, *row.lengths), "cpu")


# Each gets a score, a trained float from 0.5 to 1.5, and two integers that may be negative.
SMOOTH = ["exp", "expm1", "tanh", "sigmoid", "sin", "cos", "atan", "erf", "sinh", "cosh", "exp2"]
ONE = torch.ones(())
EACH = {
    **{name: lambda s, w, m, n, name=name: getattr(torch, name)(s * 0.3) for name in SMOOTH},
    **{
        name: lambda s, w, m, n, name=name: getattr(s * s + w, name)()
        for name in ["log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal"]
    },
    **{
        name: lambda s, w, m, n, name=name: getattr(F, name)(s * w)
        for name in ["relu", "leaky_relu", "elu", "silu", "softplus", "logsigmoid", "gelu"]
    },
    **{
        name: lambda s, w, m, n, name=name: s + getattr(torch, name)(m / 4) / 8 + getattr(n, name)()
        for name in ["floor", "ceil", "trunc", "round", "sign", "abs", "neg"]
    },
    **{
        name: lambda s, w, m, n, name=name: s + getattr(torch, name)(m, n) + getattr(n, name)(m / 2)
        for name in ["lt", "le", "gt", "ge", "eq", "ne", "logical_and", "logical_or", "logical_xor"]
    },
    "tan": lambda s, w, m, n: s.tanh().tan(),
    "arithmetic": lambda s, w, m, n: (1 - s) / (2 + w) * 3 - 2 / w + (-s).square() / 9 + abs(s),
    "alpha": lambda s, w, m, n: torch.add(s, w, alpha=2).sub(n, alpha=0.1),
    "powers": lambda s, w, m, n: s**2 / 4 + w**0.5 + w ** s.tanh() + 1.5**w + w**-1.5 + n**3 / 99,
    "floor division": lambda s, w, m, n: s + m // 7 / 4 + m // -3 / 9 + 9 // (n * n + 1),
    "truncation": lambda s, w, m, n: s + torch.div(m, -7, rounding_mode="trunc") + m.fmod(3),
    "remainder": lambda s, w, m, n: s + m % 5 + m % -3 + (m / 4) % 1.5 + 7 % (n * n + 1),
    "bits": lambda s, w, m, n: s + ((m & 6 | 1) ^ ~n) / 8 + (m >> 4) + (n << 1) / 4,
    "64 bits": lambda s, w, m, n: s + (m * 2654435761 + n * 2**40) % 5,
    "booleans": lambda s, w, m, n: s + (~(m > 0) & (n < 2) | (m == n)) + ((m > 0) + (n > 0)),
    "logical_not": lambda s, w, m, n: s + torch.logical_not(n),
    "where": lambda s, w, m, n: (
        torch.where(m > n, s, w)
        + s.where(n > 0, 0)
        + torch.where(m > 0, 1, n)
        + ONE.where(m > 0, s)
    ),
    "masked_fill": lambda s, w, m, n: s.masked_fill(m % 3 == 0, -math.inf),
    "ties": lambda s, w, m, n: torch.maximum(s, s) + torch.min(w, s) + torch.max(m, n) / 50,
    "clamp": lambda s, w, m, n: s.clamp(-w, w) + m.clip(max=2).clamp_min(-1) + s.clamp_max(0),
    "lerp": lambda s, w, m, n: torch.lerp(s, w, 0.25),
    "options": lambda s, w, m, n: F.gelu(s, approximate="tanh") + F.softplus(s * 9, 2, 5) / 9,
    "casts": lambda s, w, m, n: s + (m / 16).long() + n.bool().int() + n.to(s.dtype).type_as(s),
    "constants": lambda s, w, m, n: s + torch.full_like(s, 2) * s.new_ones(()) + s.new_zeros(()),
    "finite": lambda s, w, m, n: s + (1 / n).isinf() + (n / n).isnan() * 2 + (1 / m).isfinite(),
    "large": lambda s, w, m, n: s + (m * 9.0).sigmoid() + 1 / (1 + (m * 9.0).exp()),
    "operators": lambda s, w, m, n: +s + abs(m) / 50 + 9 // (n + 4.6) + (n > 1) + (1 & n),
    "float remainder": lambda s, w, m, n: s + (m / 4).fmod(w) + (m / 4) % w,
    "other tensors' types": lambda s, w, m, n: (
        s + n.type_as(FEATURES) * ONE.to(s) + s.new_tensor(2)
    ),
    "no score": lambda s, w, m, n: w * n,
}


@pytest.mark.parametrize(
    "attend", [attnfuse_ops.attention, on_the_reference], ids=["cpu", "reference"]
)
@pytest.mark.parametrize("name", EACH)
def test_each_function(name, attend):
    def make(w):
        return lambda s, b, h, i, j: EACH[name](s, w[h, j], i - j, j % 9 - 4 + b)

    compare(make, [torch.rand(4, 101) + 0.5], attend)


def random_function(rng):
    """Makes a score_mod of three captured tensors. Its branches never hinge on a rounded value."""
    buckets = torch.randint(-6, 6, (300,))

    def integer(depth):
        if depth == 0:
            n = rng.choice([1, 2, 3, 3, 4, 4])
            return lambda x: x[n]
        a, b, n = integer(depth - 1), integer(rng.randrange(depth)), rng.randint(2, 9)
        return rng.choice([
            lambda x: a(x) + b(x), lambda x: a(x) - b(x), lambda x: a(x) * b(x) % 31,
            lambda x: a(x) // n, lambda x: (a(x) - n).abs(), lambda x: torch.minimum(a(x), b(x)),
            lambda x: buckets[a(x) % 300], lambda x: torch.where(a(x) > n, b(x), n),
        ])  # fmt: skip

    def real(depth):
        m, n, c = integer(rng.randrange(3)), integer(rng.randrange(3)), rng.uniform(-2, 2)
        if depth == 0:
            return rng.choice([
                lambda x: x[0], lambda x: x[0] * c, lambda x: x[5], lambda x: x[6][m(x) % 7 - 7],
                lambda x: x[7][m(x) % 5, n(x) % 11], lambda x: x[7][x[2], n(x).clamp(-11, 10)],
                lambda x: (m(x) % 13) * (c / 8) + x[5],
            ])  # fmt: skip
        a, b, name = real(depth - 1), real(rng.randrange(depth)), rng.choice(SMOOTH)
        return rng.choice([
            lambda x: a(x) + b(x), lambda x: c - a(x) - b(x), lambda x: a(x).tanh() * b(x),
            lambda x: a(x) / (1 + b(x) ** 2), lambda x: getattr(torch, name)(a(x).sin()),
            lambda x: torch.where(m(x) % 3 < n(x) % 4, a(x), b(x)), lambda x: F.silu(a(x)),
            lambda x: (a(x) ** 2 + 1).log(),
        ])  # fmt: skip

    body = real(rng.randint(1, 4))
    return lambda *captured: lambda *x: x[0] * 0.5 + body((*x, *captured))


@pytest.mark.sweep(each=[], at_least=90)
@pytest.mark.parametrize("seed", range(1000))
def test_a_random_function(seed, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setenv("ATTNFUSE_CPU_ISA", BUILDS[seed % len(BUILDS)])
    kv_len = rng.randint(1, 250)
    inputs = qkv(rng.choice([1, rng.randint(1, kv_len)]), kv_len)
    captured = torch.randn(()), torch.randn(7), torch.randn(11, 5).T
    attend = on_the_reference if seed % 7 == 0 else attnfuse_ops.attention
    with on_threads(rng.choice([1, 2])):
        compare(random_function(rng), captured, attend, inputs, causal=rng.random() < 0.5)


def relative(table):
    return lambda s, b, h, i, j: s + table[h, i - j]


def test_a_captured_gradient_has_the_same_bits_every_time():
    inputs, table = qkv(700, 700), torch.randn(4, 700, requires_grad=True)
    with on_threads(2):
        out = attnfuse_ops.attention(*inputs, score_mod=relative(table))
        runs = [torch.autograd.grad(out, table, inputs[0], retain_graph=True)[0] for _ in range(4)]
    assert all(torch.equal(runs[0], x) for x in runs)


@pytest.mark.parametrize(
    "attend", [attnfuse_ops.attention, on_the_reference], ids=["cpu", "reference"]
)
def test_bad_indices_raise_unless_their_scores_are_hidden(attend):
    table = torch.randn(4, 100)
    for score_mod in (
        relative(table[:, 1:]),
        lambda s, b, h, i, j: s + table[0, j],
        lambda s, b, h, i, j: s * table[h + b, 0],
        lambda s, b, h, i, j: s + table[4, i],
    ):
        with pytest.raises(IndexError, match=r"index (-100|100|4) is out of bounds for an axis of"):
            attend(*qkv(), score_mod=score_mod)
    with pytest.raises(IndexError, match="axis of size 0"):
        attend(*qkv(), score_mod=relative(table[:, :0]))
    with pytest.raises(ZeroDivisionError):
        attend(*qkv(), score_mod=lambda s, b, h, i, j: s + 5 // (i - j))

    def make(gain, guarded):
        def score_mod(s, b, h, i, j):
            near = (i - j).clamp(0, 7) if guarded else i - j
            return torch.where(i - j < 8, s * gain[near] + 9 // (near + 1), -torch.inf)

        return score_mod

    inputs, gain = qkv(70, 70), torch.randn(8)
    expected = by_hand(*inputs, make(gain, True), causal=True)
    torch.testing.assert_close(attend(*inputs, score_mod=make(gain, False), causal=True), expected)


def test_nan_at_a_hidden_score_reaches_no_gradient():
    leaves = [x.requires_grad_() for x in (*qkv(9, 9), torch.ones(4))]
    out = attnfuse_ops.attention(
        *leaves[:3],
        causal=True,
        score_mod=lambda s, b, h, i, j: s * ((i - j + 1) * leaves[3][h]).log(),
    )
    assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out.sum(), leaves)))


class StraightThrough(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.round())
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda ctx, grad: grad)


def test_a_custom_gradient_is_not_traced_away():
    with pytest.warns(attnfuse_core.FallbackWarning, match="score_mod with a gradient of its own"):
        compare(lambda: lambda s, *_: StraightThrough.apply(s * 1e6) / 1e6)


def catching(s, b, h, i, j):
    try:
        return s.sinc()
    except Exception:
        return s


FEATURES = torch.randn(101, 3)
UNTRACEABLE = {
    "`lgamma`": lambda s, b, h, i, j: s + torch.lgamma(j + 1.0) / 99,
    "`digamma`": lambda s, b, h, i, j: s + (j + 1.0).digamma(),
    "`mul` of more than one row": lambda s, b, h, i, j: s + (FEATURES * FEATURES[j]).mean(),
    "a cast to torch.float64": lambda s, b, h, i, j: s.to(torch.float64),
    "a tensor of torch.float64": lambda s, b, h, i, j: s + FEATURES.double()[j, 0],
    "an operand of type slice": lambda s, b, h, i, j: s + FEATURES[j, 1:][0],
    "`detach`": lambda s, b, h, i, j: s + s.detach(),
    "`sinc`": catching,
    "these arguments of `round`": lambda s, b, h, i, j: s + torch.round(j / 7, decimals=1),
}


@pytest.mark.parametrize("cause", UNTRACEABLE)
def test_what_a_program_cannot_express_falls_back_and_is_named(cause):
    inputs, score_mod = qkv(), UNTRACEABLE[cause]
    expected = attnfuse_ops.attention(*inputs, score_mod=score_mod, backend="reference")
    reason = f"cpu refuses: does not support score_mod with {cause}"
    compiled = torch.compile(attnfuse_ops.attention, fullgraph=True, backend="eager")
    for attend in (attnfuse_ops.attention, compiled):
        plans.forget()
        with pytest.warns(attnfuse_core.FallbackWarning, match=reason):
            torch.testing.assert_close(attend(*inputs, score_mod=score_mod), expected)
    with pytest.raises(attnfuse_core.UnsupportedError, match=reason):
        attnfuse_ops.attention(*inputs, score_mod=score_mod, backend="cpu")


@pytest.mark.sweep(each=[], always=lambda compiler: compiler != "inductor")
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_it_compiles_whole_and_new_lengths_and_numbers_make_two_graphs(compiler):
    counter = CompileCounterWithBackend(compiler)

    def attend(q, k, v, table, gain):
        def score_mod(s, b, h, i, j):
            s = torch.where(i >= j - 9, gain * F.silu(s).tanh(), -1 / (1 + j))
            return s + table[h][(i - j + k.shape[2]).clamp(max=40)]

        return attnfuse_ops.attention(q, k, v, score_mod=score_mod)

    compiled, table = torch.compile(attend, fullgraph=True, backend=counter), torch.randn(4, 41)
    for length, gain in ((5, 2.0), (6, 2.5), (7, 3.0), (90, 0.5)):
        leaves = [x.requires_grad_() for x in (*qkv(length, length + 30), table)]
        outs = compiled(*leaves, gain), attend(*leaves, gain)
        torch.testing.assert_close(*outs)
        torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), leaves) for x in outs))
    assert counter.frame_count == 2


@pytest.mark.sweep(each=[], at_least=12)
@pytest.mark.parametrize("name", EACH)
def test_dynamo_traces_each_function(name):
    inputs, w = qkv(), torch.rand(4, 101) + 0.5

    def attend(*inputs):
        def score_mod(s, b, h, i, j):
            return EACH[name](s, w[h, j], i - j, j % 9 - 4 + b)

        return attnfuse_ops.attention(*inputs, score_mod=score_mod)

    compiled = torch.compile(attend, fullgraph=True, backend="eager")
    assert torch.equal(compiled(*inputs), attend(*inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_the_op_and_trains(strict):
    class Attend(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(torch.randn(4, 101))

        def forward(self, q, k, v):
            return attnfuse_ops.attention(q, k, v, score_mod=relative(self.table))

    model, file, axis = Attend(), io.BytesIO(), {2: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, (*qkv(),), dynamic_shapes=[axis] * 3, strict=strict)
    assert "score_program" in program.graph_module.code
    torch.export.save(program, file)
    loaded, inputs = torch.export.load(file).module(), qkv(20, 50)
    gradients = [torch.autograd.grad(x(*inputs).square().sum(), x.table) for x in (loaded, model)]
    torch.testing.assert_close(*gradients)


def test_vmap_keeps_each_samples_heads_and_tensors():
    x, tables = torch.randn(3, 1, 4, 9, 8), torch.randn(3, 4, 9)
    for dims, table in (((0, 0), tables), ((0, None), tables[0]), ((None, 0), tables)):
        mapped = [
            torch.vmap(lambda x, t, f=f: f(x, x, x, score_mod=relative(t)), dims)(
                x if dims[0] == 0 else x[0], table
            )
            for f in (attnfuse_ops.attention, by_hand)
        ]
        torch.testing.assert_close(*mapped)


@pytest.mark.parametrize(
    "text",
    ["", "score", "score;result 1", "key;result 0", "score;add 0;result 1", "score;slope 0",
     "score;result 0;result 0", "whole 1.5", "score;result -1", "score;nothing 0;result 1"],
)  # fmt: skip
def test_the_op_refuses_a_program_that_is_not_sound(text):
    pools = {"score_floats": torch.zeros(1), "score_ints": torch.zeros(1).long()}
    with pytest.raises(ValueError, match="score_program must"):
        attention_forward(*qkv(), [], score_program=text, **pools)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tensor 1;load 0;result 1", r"reads captured\[1\], got 1 tensors"),
        ("tensor 0;load 0;result 1", "load after 0 indices must fit"),
        ("tensor 0;key;select 0 1;int_load 2;to_float 3;result 4", "int_load after 1 indices"),
        ("tensor 0;key;select 0 1;size 2;to_float 3;result 4", "size after 1 indices"),
        ("tensor -1;load 0;result 1", "valid steps"),
    ],
)
def test_the_op_refuses_a_program_that_does_not_fit_its_tensors(text, message):
    pools = {"score_floats": torch.zeros(0), "score_ints": torch.zeros(0).long()}
    with pytest.raises(ValueError, match=message):
        attention_forward(*qkv(), [], score_program=text, captured=[torch.ones(3)], **pools)


def test_a_program_reads_zero_outside_its_pools():
    pools = {"score_floats": torch.ones(2), "score_ints": torch.zeros(0).long()}
    text = "key;whole 1;int_sub 0 1;element 2;integer 2;to_float 4;add 3 5;result 6"
    inputs = qkv()
    expected = by_hand(*inputs, lambda s, b, h, i, j: (j == 1) | (j == 2))
    for backend in ("cpu", "reference"):
        out, _ = attention_forward(*inputs, [], score_program=text, **pools, backend=backend)
        torch.testing.assert_close(out, expected)


def test_the_kernel_and_torch_know_every_name():
    lowered_away = {"tensor", "number", "element", "integer"}
    assert {*OPERATIONS, *OUTPUTS} - lowered_away <= {*_native.OPERATIONS}
    names = set(signatures._names().values())
    assert {FUNCTIONS[name] for name in names - REDUCTIONS} == set(FUNCTIONS.values())
    assert names >= REDUCTIONS
