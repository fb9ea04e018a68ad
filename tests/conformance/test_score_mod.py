"""`score_mod` as a function. test_score_programs.py has it traced, on the CPU kernel."""

import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.nn.attention.flex_attention import flex_attention

import attnfuse_core
import attnfuse_flex
import attnfuse_ops
from attnfuse_flex import torch_private, translation
from attnfuse_ops.runtime import plans
from tests.conformance.score_mod_cases import ROWS, check_score_mod

pytestmark = [
    pytest.mark.filterwarnings("ignore::attnfuse_core.FallbackWarning"),
    pytest.mark.filterwarnings("ignore:flex_attention called without"),
]


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    plans.forget()


def qkv(length=9, grad=False):
    return [torch.randn(2, heads, length, 16, requires_grad=grad) for heads in (4, 2, 2)]


def bent(score, b, h, i, j):
    return torch.where(i + 2 >= j, score.sin() * (h + 1) + b, -torch.inf)


def untraceable(score, b, h, i, j):
    return score + (j + 1.0).lgamma()


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_it_combines_with_every_argument(row):
    training = not row.page_size and 0 not in (row.batch, *row.lengths)
    check_score_mod(row, torch.float32, training, "reference")


@pytest.mark.sweep(each=[], always=lambda compiler, **_: compiler != "inductor")
@pytest.mark.parametrize(
    ("name", "compiler"),
    [("everything", "aot_eager"), ("paged_packed", "eager"), ("grouped", "inductor")],
)
def test_the_reference_traces(name, compiler):
    compiled = torch.compile(attnfuse_ops.attention, fullgraph=True, backend=compiler)
    check_score_mod(ROWS[name], torch.float32, "paged" not in name, "-cpu", attention=compiled)


@pytest.mark.parametrize(
    "name",
    [
        "sbhd",
        "softcap_window",
        "mask",
        "sinks_alone",
        "packed_with_gaps",
        "paged_packed",
        "sparse_packed",
    ],
)
def test_the_translation_for_flex(name, monkeypatch):
    """On FlexAttention's unfused twin, which unlike its CPU kernel has an lse."""
    monkeypatch.setattr(attnfuse_flex, "refusals", lambda problem: [])
    monkeypatch.setattr(translation, "_compiled", lambda device: translation._flex)
    monkeypatch.setattr(translation, "_BLOCK_MASK_DEVICES", ["cpu"])
    check_score_mod(ROWS[name], torch.float32, False, "flex")


@pytest.mark.skipif(not torch_private.HAS_CPU_KERNEL, reason="torch has no such kernel")
def test_flex_attentions_cpu_kernel():
    check_score_mod(ROWS["lengths_causal"], torch.float32, False, "flex")


def test_it_means_what_it_does_to_flex_attention():
    features = torch.randn(9, 3)

    def score_mod(score, b, h, i, j):
        return bent(score, b, h, i, j) + (features[i] * features[j]).amax()

    inputs = qkv()
    for function in (score_mod, bent):
        torch.testing.assert_close(
            attnfuse_ops.attention(*inputs, score_mod=function),
            flex_attention(*inputs, function, enable_gqa=True),
        )


def test_it_comes_after_the_cap_and_before_a_bias():
    (q, k, v), bias = (torch.randn(1, 1, 5, 4) * 3 for _ in range(3)), torch.randn(5, 5)
    out = attnfuse_ops.attention(q, k, v, softcap=2.0, bias=bias, score_mod=lambda s, *_: s * s)
    torch.testing.assert_close(out, ((2 * (q @ k.mT / 4).tanh()) ** 2 + bias).softmax(-1) @ v)


def test_nan_at_a_hidden_key_reaches_nothing():
    inputs = qkv(grad=True)
    out = attnfuse_ops.attention(
        *inputs, causal=True, score_mod=lambda s, b, h, i, j: s * (i - j + 1).log()
    )
    assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out.sum(), inputs)))


def test_a_captured_tensor_that_trains_counts_in_the_choice():
    gain = torch.ones(4, requires_grad=True)
    with pytest.raises(
        attnfuse_core.UnsupportedError, match="flex refuses: has no backward on a CPU"
    ):
        attnfuse_ops.attention(*qkv(), score_mod=lambda s, b, h, i, j: s * gain[h], backend="flex")


def test_a_compiled_call_on_a_gpu_is_flex_attention():
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return lambda *inputs: inputs[:1]

    with FakeTensorMode():
        x, sinks = torch.empty(2, 4, 200, 64, device="cuda"), torch.empty(4, device="cuda")
        compiled = torch.compile(attnfuse_ops.attention, fullgraph=True, backend=record)
        compiled(x, x, x, causal=True, sinks=sinks, score_mod=bent)
    assert "higher_order.flex_attention" in graphs[0].code


@pytest.mark.parametrize("score_mod", [bent, untraceable])
def test_changing_lengths_make_two_graphs(score_mod):
    counter = CompileCounterWithBackend("eager")
    attend = functools.partial(attnfuse_ops.attention, causal=True, score_mod=score_mod)
    compiled = torch.compile(attend, fullgraph=True, backend=counter)
    for length in (5, 6, 7, 40):
        inputs = qkv(length, grad=True)
        torch.testing.assert_close(compiled(*inputs), attend(*inputs))
    assert counter.frame_count == 2


def test_explain_and_the_warning_say_why():
    assert attnfuse_ops.explain(*qkv(grad=True), score_mod=bent).backend == "cpu"
    explanation = attnfuse_ops.explain(*qkv(grad=True), score_mod=untraceable, dropout=0.5)
    assert explanation.backend == "reference"
    assert explanation.refused["cpu"] == ["does not support score_mod with `lgamma`"]
    assert explanation.refused["flex"] == ["does not support dropout"]
    refused = attnfuse_ops.explain(*qkv(grad=True), score_mod=untraceable).refused
    assert "has no backward on a CPU" in refused["flex"]
    compiled = torch.compile(attnfuse_ops.attention, fullgraph=True, backend="eager")
    for attention in (attnfuse_ops.attention, compiled):
        plans.forget()
        with pytest.warns(
            attnfuse_core.FallbackWarning, match="flex refuses: on a CPU it compiles"
        ):
            attention(*qkv(), score_mod=untraceable)


def test_autocast_leaves_the_scores_in_float32():
    inputs = qkv()
    with torch.autocast("cpu", torch.bfloat16):
        out = attnfuse_ops.attention(*inputs, score_mod=bent)
    assert torch.equal(out, attnfuse_ops.attention(*(x.bfloat16() for x in inputs), score_mod=bent))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"backend": "cpu"}, "cpu refuses: does not support score_mod"),
        ({"backend": "triton,cpu"}, "cpu refuses: does not support score_mod"),
        ({"backend": "flex", "dropout": 0.1}, "flex refuses: does not support dropout"),
        ({"backward": "flash"}, "backward='flash' does not support score_mod"),
    ],
)
def test_refusals(other, message):
    with pytest.raises(attnfuse_core.UnsupportedError, match=message):
        attnfuse_ops.attention(*qkv(), score_mod=untraceable, **other)
