"""A score program rounds as torch does, so it picks the same buckets and branches."""

import itertools
import math
import operator

import pytest
import torch
import torch.nn.functional as F

import attnfuse_ops
from attnfuse_ops import attention_forward
from attnfuse_ops.masks import tracing
from tests.conformance.score_program_checks import BUILDS

pytestmark = pytest.mark.filterwarnings("error::attnfuse_core.FallbackWarning")
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
DTYPES = (*FLOATS, *INTEGERS, torch.bool)
RUNNERS = pytest.mark.parametrize("runner", ["reference", *BUILDS])


@pytest.fixture
def check(runner, monkeypatch):
    """Holds `function` of each element of the inputs to torch's result, in value and in dtype."""
    if runner != "reference":
        monkeypatch.setenv("ATTNFUSE_CPU_ISA", runner)

    def check(function, *inputs):
        expected = function(*inputs)

        def differs(score, b, h, i, j):
            got, want = function(*[x[i] for x in inputs]), expected[i]
            assert got.dtype == want.dtype
            return (got != want) & ~(got.isnan() & want.isnan())

        # With one key, a query's lse is its score.
        q, k = torch.zeros(1, 1, len(expected), 1), torch.zeros(1, 1, 1, 1)
        text, reads = tracing._traced(differs, q.device)
        backend = "reference" if runner == "reference" else "cpu"
        _, lse = attention_forward(q, k, k, [], **reads, score_program=text, backend=backend)
        wrong = lse.flatten() != 0
        dtypes = [x.dtype for x in inputs]
        assert not wrong.any(), (dtypes, int(wrong.sum()), [x[wrong][:4] for x in inputs])

    return check


def samples(dtype, seed=0):
    """4,096 of them, so that torch's vector code takes them all."""
    generator = torch.Generator().manual_seed(seed)
    whole = torch.randint(-300, 300, (4096,), generator=generator)
    if dtype == torch.bool:
        return whole > 0
    if dtype.is_floating_point:
        special = [0, -0.0, 0.5, 1.5, 2.5, -0.5, 1e-3, 6e4, 3e9, math.inf, -math.inf, math.nan]
        x = torch.cat([whole[:2048] / 10, whole[2048:].float()])
        x[: 8 * len(special)] = torch.tensor(special * 8)
    else:
        x, limits = whole, torch.iinfo(dtype)
        x[:1024] = torch.randint(limits.min // 2, limits.max // 2, (1024,), generator=generator) * 2
    return x[torch.randperm(4096, generator=generator)].to(dtype)


def torch_takes(function, *inputs):
    try:
        function(*inputs)
    except (RuntimeError, TypeError, AttributeError):
        return False
    return True


DIVISIONS = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "fmod": torch.fmod,
    "trunc division": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "floor division": lambda x, y: torch.div(x, y, rounding_mode="floor"),
}
OPERATORS = ["add", "sub", "mul", "truediv", "lt", "le", "gt", "ge", "eq", "ne", "and_", "xor"]
BINARY = {
    **{name: getattr(operator, name) for name in OPERATORS},
    **DIVISIONS,
    "alpha": lambda x, y: torch.add(x, y, alpha=3),
    "fractional alpha": lambda x, y: torch.sub(x, y, alpha=0.3),
    "maximum": torch.maximum,
    "clamp": lambda x, y: torch.clamp(x, min=y),
    "where": lambda x, y: torch.where(x > y, x, y),
    "logical_or": torch.logical_or,
    "lerp": lambda x, y: torch.lerp(x, y, 0.3),
    "far lerp": lambda x, y: torch.lerp(x, y, 0.7),
    "in place": lambda x, y: x.clone().mul_(y),
}


@pytest.mark.sweep(each=["name"])
@RUNNERS
@pytest.mark.parametrize("name", BINARY)
def test_two_operands_of_any_dtypes(name, check):
    function = BINARY[name]
    cases = []
    for first, second in itertools.product(DTYPES, DTYPES):
        x, y = samples(first), samples(second, seed=1)
        if name in DIVISIONS and not (first.is_floating_point or second.is_floating_point):
            y = y.masked_fill((y == 0) | (y == -1), 1)
        cases.append((function, x, y))
    for dtype, number in itertools.product(DTYPES, (3, -7, 200, 2049, 0.1, 1.6, -0.3, 257.0)):
        x = samples(dtype)
        cases.append((lambda x, n=number: function(x, n), x))
        cases.append((lambda x, n=number: function(n, x), x.masked_fill((x == 0) | (x == -1), 1)))
    taken = [case for case in cases if torch_takes(*case)]
    assert taken
    for case in taken:
        check(*case)


UNARY = {
    **{x: getattr(torch, x) for x in ["neg", "abs", "sign", "square", "reciprocal", "frac"]},
    **{x: getattr(torch, x) for x in ["floor", "ceil", "trunc", "round", "isinf", "isfinite"]},
    **{f"to {x}": lambda y, x=x: y.to(x) for x in DTYPES},
    **{f"power {n}": lambda x, n=n: x**n for n in (0, 1, 2, 3, 2.0, -1, -2)},
    "invert": operator.invert,
    "shifts": lambda x: (x << 3) ^ (x >> 2),
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "masked_fill": lambda x: x.masked_fill(x > 3, 2.7),
}


@pytest.mark.sweep(each=["name"])
@RUNNERS
@pytest.mark.parametrize("name", UNARY)
def test_one_operand_of_any_dtype(name, check):
    taken = [x for x in map(samples, DTYPES) if torch_takes(UNARY[name], x)]
    assert taken
    for x in taken:
        check(UNARY[name], x)


def t5_bucket(distance, buckets, farthest):
    exact = buckets // 2
    scaled = torch.log(distance.float() / exact) / math.log(farthest / exact) * (buckets - exact)
    far = torch.min(exact + scaled.to(torch.long), torch.full_like(distance, buckets - 1))
    return torch.where(distance < exact, distance, far)


BUCKETS = {
    **{
        f"T5 {buckets} {farthest}": lambda n, x=(buckets, farthest): t5_bucket(n, *x)
        for buckets in (8, 16, 32, 64)
        for farthest in (128, 256, 1000, 1024, 4096)
    },
    "log2": lambda n: n.log2().floor(),
    "log2 up": lambda n: n.log2().ceil(),
    "log2 of a half": lambda n: n.bfloat16().log2().int(),
    "log2 by log": lambda n: (n.log() / math.log(2)).floor(),
    "log3": lambda n: (n.log() / math.log(3)).floor(),
    "log10": lambda n: n.log10().long(),
    "log10 of a fraction": lambda n: (1 / n).log10().floor(),
    "log1p": lambda n: (n.log1p() / math.log(2)).int(),
    "log of 0": lambda n: n.log().int().clamp(min=-5),
    "sqrt": lambda n: n.sqrt().floor(),
    "half power": lambda n: (n**0.5).ceil(),
    "rsqrt": lambda n: (1 / n.rsqrt()).floor(),
    "cube root": lambda n: (n ** (1 / 3)).floor(),
    "fourth root": lambda n: (n**0.25).floor(),
    "fourth power": lambda n: (n % 60).float() ** 4 % 7,
    "integer power": lambda n: n**5 % 7,
    "exp2": lambda n: (n % 30).exp2().long(),
    "power of 10": lambda n: (10.0 ** (n % 9)).long(),
    "exp": lambda n: ((n % 900) / 100).exp().floor(),
    "exp of log": lambda n: (n % 200).log().exp().floor(),
    "subnormal": lambda n: (-n / 8).exp() > 0,
    "log7": lambda n: (n.log() / math.log(7)).ceil(),
    "tanh": lambda n: ((n / 64).tanh() * 16).floor(),
    "sigmoid": lambda n: ((n / 64 - 20).sigmoid() * 16).floor(),
    "sin": lambda n: (n * (math.pi / 8)).sin() > 0,
    "cos": lambda n: ((n * (math.pi / 6)).cos() * 2).floor(),
    "tan": lambda n: ((n % 8) * (math.pi / 16)).tan().floor(),
    "atan": lambda n: ((n / 64).atan() * (4 / math.pi)).floor(),
    "8 // 1.6": lambda n: n // 1.6,
    "a number over it": lambda n: (4095 / n).floor(),
    "a huge quotient": lambda n: (n * 1e9) % 0.7,
    "a hash in int32": lambda n: (n.int() * 1103515245 + 12345) % 17,
}


@pytest.mark.sweep(each=["name"])
@RUNNERS
@pytest.mark.parametrize("name", BUCKETS)
def test_each_distance_has_torchs_bucket(name, check):
    powers = [base**n for base in (2, 3, 10) for n in range(24) if base**n < 2**24]
    edges = (torch.tensor(powers)[:, None] + torch.arange(-1, 2)).flatten()
    check(BUCKETS[name], torch.cat([edges, torch.arange(2**16 - len(edges))]))


def test_buckets_of_a_whole_call():
    torch.manual_seed(0)
    q, (k, v) = torch.randn(1, 2, 3, 8), torch.randn(2, 1, 2, 8200, 8)
    table = torch.randn(2, 14, 5, requires_grad=True)

    def bias(h, distance):
        return table[h, (distance + 1.0).log2().floor().long(), (distance % 8 // 1.6).long()]

    out = attnfuse_ops.attention(q, k, v, score_mod=lambda s, b, h, i, j: s + bias(h, j))
    dense = bias(torch.arange(2)[:, None, None], torch.arange(8200))
    expected = F.scaled_dot_product_attention(q, k, v, dense)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*[torch.autograd.grad(x.sum(), table) for x in (out, expected)])
