"""A `score_mod` can't tell its stand-ins from tensors, and what it captures is read in place."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import attnfuse_core
import attnfuse_ops
from tests.conformance.score_program_checks import BUILDS, by_hand, compare, on_the_reference, qkv

pytestmark = [
    pytest.mark.filterwarnings("error::attnfuse_core.FallbackWarning"),
    pytest.mark.filterwarnings("ignore:flex_attention called without"),
]
ROWS = torch.randn(4, 101, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


class Attend(torch.nn.Module):
    def __init__(self, score_mod):
        super().__init__()
        self.score_mod = score_mod

    def forward(self, q, k, v):
        return attnfuse_ops.attention(q, k, v, score_mod=self.score_mod)


WAYS = {
    "eager": lambda model, inputs: model,
    "compiled": lambda model, inputs: torch.compile(model, fullgraph=True, backend="aot_eager"),
    "exported": lambda model, inputs: torch.export.export(model, inputs).module(),
    "strict": lambda model, inputs: torch.export.export(model, inputs, strict=True).module(),
    "jit": lambda model, inputs: torch.jit.trace(model, inputs),
}


def asking(s, b, h, i, j):
    row = ROWS[h]
    answers = [
        *(s.is_cuda, s.is_cpu, s.is_meta, s.requires_grad, s.is_sparse, s.device.type == "cpu"),
        *(torch.is_tensor(s), isinstance(i, torch.Tensor), isinstance(i, int), callable(s)),
        *(hasattr(s, "weight"), getattr(s, "weight", None) is None, hasattr(s, "exp")),
        *(s.is_floating_point(), torch.is_floating_point(i), (i > j).dtype == torch.bool),
        *(j.to(torch.int8).dtype == torch.int8, (s.half() * 2).dtype == torch.float16),
        *(s.dim() == 0, s.shape == (), row.ndim == 1, torch.is_tensor(row)),
    ]
    return s + sum([(j == n) * 3.0 for n, answer in enumerate(answers) if answer])


def aliasing(s, b, h, i, j):
    d = i - j
    same, cast, copy, converted = d, d.long(), d.clone(), d.float()
    d += 3
    d *= 2
    d //= 3
    same.clamp_(-9, 9).abs_()
    return s + same / 4 + cast % 3 + copy % 5 + converted / 50


def in_place_options(s, b, h, i, j):
    x, y, z = s * 2, s + 1, ROWS[h, j]
    F.relu(x, inplace=True)
    torch.nn.LeakyReLU(0.2, inplace=True)(y)
    F.silu(z, True)
    y.masked_fill_(j % 3 == 0, 1.0)
    torch.tanh_(y)
    return x + y + z + ROWS[h, j]


def reflected(s, b, h, i, j):
    return 1 - s + 8 // (j / 5 + 1.6) + 4095 / (j + 1) % 1 + 2 ** (h / 2) + (j > 3) + abs(i - j) / 9


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("score_mod", [asking, aliasing, in_place_options, reflected])
def test_it_means_what_it_does_on_real_tensors(score_mod, way):
    mapped = attnfuse_ops.attention(
        *(inputs := tuple(qkv())), score_mod=score_mod, backend="reference"
    )
    assert_close(WAYS[way](Attend(score_mod), inputs)(*inputs), mapped)
    if way == "eager" and score_mod is not asking:
        assert_close(mapped, by_hand(*inputs, score_mod))


def test_dynamo_traces_builtins_and_misses_no_write():
    def assigning(s, b, h, i, j):
        x = s * 2
        x[...] = s * 3
        return x

    inputs = qkv()
    with pytest.warns(attnfuse_core.FallbackWarning):
        out = WAYS["compiled"](Attend(assigning), inputs)(*inputs)
    assert_close(out, by_hand(*inputs, lambda s, *_: s * 3))
    if torch.__version__ >= (2, 14):  # Before that, Dynamo takes no `pow` of a tensor subclass.
        model = Attend(lambda s, b, h, i, j: +s + pow(j / 99, 2) + pow(2.0, h))
        assert_close(WAYS["compiled"](model, inputs)(*inputs), by_hand(*inputs, model.score_mod))


def test_compiling_does_not_drop_a_custom_gradient():
    class StraightThrough(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, grad: grad)

    inputs = [x.requires_grad_() for x in qkv()]
    model = torch.compile(Attend(lambda s, *_: s + StraightThrough.apply(s * 0)), backend="eager")
    with pytest.raises(Exception, match=r"would drop the backward of an autograd\.Function"):
        model(*inputs)
    with torch.no_grad():
        assert_close(model(*inputs), attnfuse_ops.attention(*inputs))


def test_it_takes_the_branches_that_flex_attention_does():
    def score_mod(s, b, h, i, j):
        s = s * 2 if s.is_cuda or s.requires_grad else s
        return s + j / 9 if torch.is_tensor(s) else s

    inputs = qkv()
    assert_close(Attend(score_mod)(*inputs), flex_attention(*inputs, score_mod, enable_gqa=True))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_it_may_change_its_own_arguments(backend):
    def score_mod(s, b, h, i, j):
        i += 5
        j *= 2
        s += (i - j) % 3
        return s

    inputs = [x.requires_grad_() for x in qkv()]
    options = {"backend": backend, "dropout": 0.5, "causal": True}
    results = []
    for function in (score_mod, lambda s, b, h, i, j: s + (i + 5 - 2 * j) % 3):
        torch.manual_seed(0)
        out = attnfuse_ops.attention(*inputs, score_mod=function, **options)
        results.append((out, torch.autograd.grad(out.sum(), inputs)))
    assert_close(*results)


@pytest.mark.filterwarnings("ignore::attnfuse_core.FallbackWarning")
@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        (lambda s, b, h, i, j: s + (i - j).add_(0.5), "can't be cast to the desired output type"),
        (lambda s, b, h, i, j: s + ((i > j) - (h > 0)), "two bool tensors is not supported"),
        (lambda s, b, h, i, j: s + ROWS[h.short(), j], "tensors used as indices"),
        (lambda s, b, h, i, j: s + torch.randn(()), "random operation"),
        (lambda s, b, h, i, j: s * s.gain, "no attribute 'gain'"),
        (lambda s, b, h, i, j: s if i > j else -s, "data-dependent control flow"),
    ],
)
def test_what_torch_refuses_is_refused(score_mod, message):
    with pytest.raises((RuntimeError, IndexError, AttributeError), match=message):
        Attend(score_mod)(*qkv())


@torch.library.custom_op("scores::exp", mutates_args=())
def not_exp(x: torch.Tensor) -> torch.Tensor:
    return x * 2


not_exp.register_vmap(lambda info, dims, x: (x * 2, dims[0]))


def test_code_that_tracing_cannot_see_into_gets_real_tensors():
    inputs, scripted = qkv(), torch.jit.CompilationUnit("def twice(x):\n    return x * 2\n").twice
    for twice in (scripted, torch.ops.scores.exp):
        with pytest.warns(attnfuse_core.FallbackWarning):
            out = Attend(lambda s, *_, twice=twice: twice(s))(*inputs)
        assert_close(out, by_hand(*inputs, lambda s, *_: s * 2))


def test_a_graph_break_inside_the_function():
    def score_mod(s, b, h, i, j):
        d = abs(i - j)
        torch._dynamo.graph_break()
        d += 1
        return s + ROWS[h, j] / d

    inputs = qkv()
    out = torch.compile(Attend(score_mod), backend="eager")(*inputs)
    assert_close(out, by_hand(*inputs, score_mod))


@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_each_call_sees_new_numbers_and_values(way):
    state = {"gain": 2.0, "table": torch.randn(4, 101), "shift": torch.tensor(1)}

    def score_mod(s, b, h, i, j):
        return s * state["gain"] + state["table"][h, j - state["shift"]]

    inputs = qkv()
    model = WAYS[way](Attend(score_mod), inputs)
    for change in (
        lambda: None,
        lambda: state.update(gain=0.5),
        lambda: state["table"].neg_(),
        lambda: state["shift"].add_(4),
        lambda: state.update(table=torch.randn(200, 5).T),
    ):
        change()
        assert_close(model(*inputs), by_hand(*inputs, score_mod))


LAYOUTS = {
    "contiguous": lambda x: x[:4, :37, :101].contiguous(),
    "sliced": lambda x: x[1:, 3::2, 2:103],
    "permuted": lambda x: x.permute(2, 0, 1).contiguous().permute(1, 2, 0),
    "expanded": lambda x: x[:1, :1, :101].expand(4, 37, 101),
    "overlapping": lambda x: x.flatten()[:140].unfold(0, 101, 1)[None].expand(4, -1, -1),
}
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32]


@pytest.mark.sweep(each=["layout", "dtype", "build"])
@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_captured_tensor_is_read_and_saved_where_it_lies(layout, dtype, build, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_CPU_ISA", build)
    table = LAYOUTS[layout](torch.randint(-128, 128, (5, 80, 110)).to(dtype))
    inputs, saved = [x.requires_grad_() for x in qkv()], []

    def score_mod(s, b, h, i, j):
        return s + table[h, i, j].float() / 99 + table[-h, j % 37, i - 37].float() / 99

    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out = Attend(score_mod)(*inputs)
    known = {x.untyped_storage().data_ptr() for x in (*inputs, out, table)}
    others = [x for x in saved if x.untyped_storage().data_ptr() not in known]
    assert sum(x.numel() for x in others) < out[..., 0].numel() + 20  # lse, and the numbers
    expected = by_hand(*inputs, score_mod)
    assert_close(out, expected)
    assert_close(on_the_reference(*inputs, score_mod), expected)
    assert_close(*[torch.autograd.grad(x.square().sum(), inputs) for x in (out, expected)])


@pytest.mark.parametrize(
    "attend", [attnfuse_ops.attention, on_the_reference], ids=["cpu", "reference"]
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gradient_of_a_tensor_with_any_strides(layout, attend):
    def make(gain, whole):
        table, frozen = LAYOUTS[layout](whole), ROWS.to(whole.dtype)
        return lambda s, b, h, i, j: s * gain * frozen[h, j] + table[h, i, j] * table[0, 0, i]

    compare(make, [torch.randn(()), torch.randn(5, 80, 110)], attend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_16_bit_table_trains(dtype):
    inputs, table = qkv(), ROWS.to(dtype).requires_grad_()
    wide = table.detach().float().requires_grad_()
    ours = Attend(lambda s, b, h, i, j: s + table[h, i - j])(*inputs)
    expected = by_hand(*inputs, lambda s, b, h, i, j: s + wide[h, i - j])
    (got,), (want,) = (
        torch.autograd.grad(ours.sum(), table),
        torch.autograd.grad(expected.sum(), wide),
    )
    assert_close(got, want.to(dtype))


def test_a_view_that_negates_lazily():
    table = torch.randn(4, 101, dtype=torch.complex64).conj().imag
    model, inputs = Attend(lambda s, b, h, i, j: s + table[h, j]), qkv()
    assert table.is_neg()
    assert_close(model(*inputs), by_hand(*inputs, model.score_mod))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.vmap(torch.func.grad(f)),
        lambda f: torch.compile(torch.vmap(f), fullgraph=True, backend="aot_eager"),
        lambda f: torch.vmap(torch.func.hessian(f)),
        lambda f: torch.vmap(torch.func.jacrev(torch.func.jacrev(f))),
    ],
    ids=["gradients", "compiled", "hessians", "twice in reverse"],
)
def test_transforms_over_a_captured_tensor_alone(transform):
    x, groups = torch.randn(1, 2, 9, 8), torch.randint(3, (9,), dtype=torch.uint8)

    def loss(attend):
        def of(table):
            def score_mod(s, b, h, i, j):
                return s * table.T[h, groups[j].long()].sin()

            return attend(x, x, x, score_mod=score_mod).square().mean()

        return of

    tables = torch.rand(4, 3, 2)
    assert_close(*[transform(loss(x))(tables) for x in (attnfuse_ops.attention, by_hand)])


def test_a_call_allocates_nothing_like_a_captured_tensor():
    seen, x = torch.ones(1, dtype=torch.bool).expand(2**24, 2**24), torch.randn(1, 1, 9, 8)
    out = Attend(lambda s, b, h, i, j: s.where(seen[i, j], -torch.inf))(x, x, x)
    assert_close(out, F.scaled_dot_product_attention(x, x, x))


def test_training_with_a_counter_and_a_tensor_from_inference_mode():
    with torch.inference_mode():
        table = ROWS.clone()
    inputs, offset = [x.requires_grad_() for x in qkv()], torch.tensor(3)

    def score_mod(s, b, h, i, j):
        return s + table[h, j - offset]

    outs = Attend(score_mod)(*inputs), by_hand(*inputs, score_mod)
    offset += 1
    assert_close(*[torch.autograd.grad(x.square().sum(), inputs) for x in outs])


@pytest.mark.parametrize(("reentrant", "compiled"), [(False, False), (True, False), (False, True)])
def test_it_trains_under_checkpointing(reentrant, compiled):
    inputs, table = [x.requires_grad_() for x in qkv()], ROWS.clone().requires_grad_()
    model = Attend(lambda s, b, h, i, j: s + table[h, i - j])

    def loss(*inputs):
        return checkpoint(model, *inputs, use_reentrant=reentrant).square().sum()

    torch.compile(loss, fullgraph=True, backend="aot_eager", disable=not compiled)(
        *inputs
    ).backward()
    expected = by_hand(*inputs, model.score_mod).square().sum()
    assert_close(table.grad, *torch.autograd.grad(expected, table))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_jit_trace_follows_its_inputs_and_parameters():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(ROWS.clone())

        def forward(self, q, k, v, groups):
            def score_mod(s, b, h, i, j):
                return s + self.table[h, groups[j]] + 0.1 * (j - i) / k.shape[2]

            return attnfuse_ops.attention(q, k, v, score_mod=score_mod)

    model, file = Model(), io.BytesIO()
    torch.jit.save(torch.jit.trace(model, (*qkv(), torch.arange(101))), file)
    file.seek(0)
    loaded, inputs = torch.jit.load(file), (*qkv(5, 20), torch.arange(20) // 3)
    assert_close(loaded(*inputs), model(*inputs))
    assert_close(
        *[torch.autograd.grad(x(*inputs).square().sum(), x.table) for x in (loaded, model)]
    )


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_jit_trace_takes_any_backend_and_names_what_it_cannot_record():
    def on_reference(*inputs):
        return attnfuse_ops.attention(*inputs, score_mod=aliasing, backend="reference")

    traced, inputs = torch.jit.trace(on_reference, qkv()), qkv(5, 20)
    assert_close(traced(*inputs), by_hand(*inputs, aliasing))
    with pytest.raises(attnfuse_core.UnsupportedError, match=r"stays a function \(`sinc`\)"):
        torch.jit.trace(Attend(lambda s, *_: s.sinc()), qkv())
