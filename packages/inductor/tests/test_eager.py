"""The rewriter on eager code, against the same code with no recorder."""

import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from attnfuse_inductor.eager import Recorder, fusion
from packages.inductor.tests.harness import noise, results

B, H, L, D = 2, 3, 20, 8
FUTURE = torch.ones(L, L, dtype=torch.bool).triu(1)


class Recorded:
    def __init__(self, function):
        self.function, self.late_uses = function, []

    def __call__(self, *args):
        recorder = Recorder(1000, lambda: self.late_uses.append(True))
        result = recorder.run(self.function, args, {})
        self.recorder = recorder  # A checkpoint's recomputation stops before this.
        return result


def inputs():
    return *noise(B, H, L, D, count=3), noise(H, L, L)


def assert_same(function, fused, training=True, around=lambda f: f):
    recorded = Recorded(function)
    with torch.set_grad_enabled(training):
        expected = results(around(function), inputs(), training)
        for _ in range(2):  # The second follows the steps that the first traced.
            actual = results(around(recorded), inputs(), training)
            torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4)
            assert recorded.recorder.fused == fused, recorded.recorder.refusals
    assert actual[0][0].stride() == expected[0][0].stride()
    return recorded


def plain(q, k, v, bias):
    return (q @ k.mT / 3 + bias).softmax(-1) @ v


def with_weights(q, k, v, bias):
    scores = q @ k.mT + bias
    weights = scores.softmax(-1)
    return weights @ v, weights, scores.clone(), weights.mean(1)


def in_place(q, k, v, bias):
    scores = torch.einsum("bhid,bhjd->bhij", q, k)
    scores *= 0.5
    scores += bias
    scores.masked_fill_(FUTURE, torch.finfo(scores.dtype).min)
    return torch.einsum("bhij,bhjd->bihd", functional.softmax(scores, dim=-1), v)


def folded_heads(q, k, v, bias):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    scores = bias[:, :1].repeat(B, 1, 1).baddbmm(batch1=q, batch2=k.mT, alpha=0.3)
    weights = (scores.view(B, H, L, -1) + bias).softmax(-1, dtype=torch.float32).to(q.dtype)
    return torch.bmm(functional.dropout(weights, 0.5, training=False).view(B * H, L, -1), v)


def transposed_weights(q, k, v, bias):
    return v.mT @ (q @ k.mT).softmax(-1).transpose(-1, -2)


def by_exp(q, k, v, bias):
    scores = q @ k.mT
    e = (scores - scores.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True) @ v


def sinks(q, k, v, bias):
    column = bias[:, :1, :1].expand(B, H, L, 1)
    return torch.cat([column, q @ k.mT], -1).softmax(-1)[..., 1:] @ v


def expanded_mask(q, k, v, bias):
    return (q @ k.mT).masked_fill(FUTURE.expand(B, H, L, L), -1e9).softmax(-1) @ v


def looks_at_the_scores(q, k, v, bias):
    scores = q @ k.mT
    scores = torch.max(scores + bias.type_as(scores), scores.new_tensor(torch.finfo().min))
    hidden = torch.ones_like(scores, dtype=torch.bool) & FUTURE.expand_as(scores)
    return scores.masked_fill(hidden, -torch.inf).softmax(-1).type_as(scores) @ v


def edited_part(q, k, v, bias):
    scores = q @ k.mT
    part = scores[:, :, 2:, 2:].view(B, H, 18, 3, 6) + bias[:, 2:, :3, None]
    scores[:, :, 2:, 2:] = (part + bias[:, 2:, None, :6]).view(B, H, 18, 18)
    return scores.softmax(-1) @ v


def two_products(q, k, v, bias):
    return (q @ k.mT + q @ v.mT).softmax(-1) @ v


def inputs_change_on_the_way(q, k, v, bias):
    bias = bias * 1
    scores = q @ k.mT + bias
    bias.zero_()
    return scores.softmax(-1) @ v


def result_changes(q, k, v, bias):
    return plain(q, k, v, bias).add_(q)


FUSED = [
    *(plain, with_weights, in_place, folded_heads, transposed_weights, by_exp, sinks),
    looks_at_the_scores,
    *(expanded_mask, edited_part, two_products, inputs_change_on_the_way, result_changes),
]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("function", FUSED)
def test_fused(function, training):
    assert bool(assert_same(function, 1, training).late_uses) == (function is with_weights)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def through_a_function(q, k, v, bias):
    scores = q @ k.mT
    scores += bias
    return Doubled.apply(scores).softmax(-1) @ v


def through_another_step(q, k, v, bias):
    return (q @ k.mT).sin().softmax(-1) @ v


def squared_weights(q, k, v, bias):
    return (q @ k.mT).softmax(-1).square() @ v


def over_the_queries(q, k, v, bias):
    return (q @ k.mT).softmax(-2) @ v


def a_view_changes(q, k, v, bias):
    scores = q @ k.mT
    scores[:, 0].mul_(0)
    return scores.softmax(-1) @ v


def changes_under_a_view(q, k, v, bias):
    scores = q @ k.mT
    flat = scores.view(B * H, L, L)
    scores += bias
    return flat.softmax(-1) @ v.flatten(0, 1)


def gradients_stop(q, k, v, bias):
    scores = q @ k.mT
    with torch.no_grad():
        weights = scores.softmax(-1)
    return weights @ v


def no_attention(q, k, v, bias):
    return (q @ k.mT).relu() @ v


def checkpoint_inside(q, k, v, bias):
    whole = checkpoint(plain, q, k, v, bias, use_reentrant=False)
    scores = (q @ k.mT).tanh()
    return whole + checkpoint(lambda x: x.softmax(-1) @ v, scores, use_reentrant=False)


LEFT = {
    through_a_function: "scores pass through mul",
    through_another_step: "scores pass through sin",
    squared_weights: "weights pass through square",
    over_the_queries: "does not run over the keys",
    a_view_changes: "scores pass through mul",
    changes_under_a_view: "scores pass through",
    gradients_stop: "scores pass through softmax",
    checkpoint_inside: "scores pass through softmax",
    no_attention: "",
}


@pytest.mark.parametrize("function", LEFT)
def test_left(function):
    refusals = assert_same(function, 0).recorder.refusals
    assert LEFT[function] in "".join(refusals) and bool(refusals) == bool(LEFT[function])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("function", [plain, with_weights, through_another_step])
def test_inside_a_checkpoint(function, reentrant):
    def around(inner):
        return lambda *args: checkpoint(inner, *args, use_reentrant=reentrant)

    assert_same(function, function is not through_another_step, around=around)


def test_weights_that_are_read_later_are_those_of_the_call():
    q, k, v, bias = inputs()
    expected = with_weights(q, k, v, bias)
    with torch.inference_mode():
        recorded = Recorded(with_weights)
        out, weights, *others = recorded(q, k, v, bias)
    assert (weights.shape, weights.dtype, weights.size(-1)) == ((B, H, L, L), q.dtype, L)
    assert not recorded.late_uses
    for x in (q, k, v, bias):
        x.zero_()
    with torch.autocast("cpu"):
        assert weights.numpy().shape == (B, H, L, L)
    torch.testing.assert_close((out, weights, *others), expected)
    assert repr(weights) == repr(expected[1])
    for twin in (copy.deepcopy(weights), pickle.loads(pickle.dumps(weights))):
        assert type(twin) is torch.Tensor and torch.equal(twin, weights)


def test_weights_after_dropout_are_those_that_made_the_output():
    def attend(q, k, v, bias):
        weights = functional.dropout((q @ k.mT + bias).flatten(0, 1).softmax(-1), 0.4)
        return weights @ v.flatten(0, 1), weights

    leaves = [x.requires_grad_() for x in inputs()]
    recorded = Recorded(attend)
    out, weights = recorded(*leaves)
    assert recorded.recorder.fused == 1
    again = weights @ leaves[2].flatten(0, 1)
    assert 0.35 < (weights == 0).float().mean() < 0.45
    gradients = [torch.autograd.grad(x.square().sum(), leaves) for x in (out, again)]
    torch.testing.assert_close((out, gradients[0]), (again, gradients[1]), rtol=2e-4, atol=2e-4)


def test_autocast():
    exact = in_place(*inputs()).double()
    recorded = Recorded(in_place)
    with torch.autocast("cpu"):
        stock, ours = in_place(*inputs()), recorded(*inputs())
    assert recorded.recorder.fused == 1 and ours.dtype == stock.dtype
    assert (ours - exact).norm() <= 1.25 * (stock - exact).norm()


def test_one_graph_serves_every_length(monkeypatch):
    def attend(q, k, v):
        batch, heads, tokens, _ = q.shape
        weights = (q @ k.mT).view(batch * heads, tokens, -1).softmax(-1) * 1.25
        return weights.view(batch, heads, tokens, -1) @ v

    traces, trace = [], fusion._trace
    monkeypatch.setattr(fusion, "_trace", lambda *args: traces.append(args) or trace(*args))
    for batch, tokens in [(2, 21), (5, 33), (4, 64), (7, 19)]:
        qkv, recorded = noise(batch, H, tokens, D, count=3), Recorded(attend)
        torch.testing.assert_close(recorded(*qkv), attend(*qkv), rtol=2e-4, atol=2e-4)
        assert recorded.recorder.fused == 1
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("batch", "windows", "heads"), [(2, 16, 2), (4, 4, 4), (2, 8, 16), (1, 4, 3)]
)
def test_sizes_that_happen_to_be_equal(batch, windows, heads):
    def attend(q, k, v, mask):
        scores = (q @ k.mT).view(-1, windows, heads, 16, 16) + mask[:, None]
        return scores.view(-1, heads, 16, 16).softmax(-1) @ v

    call = *noise(batch * windows, heads, 16, 16, count=3), noise(windows, 16, 16)
    recorded = Recorded(attend)
    torch.testing.assert_close(recorded(*call), attend(*call), rtol=2e-4, atol=2e-4)
    assert recorded.recorder.fused == 1


def test_small_calls_and_float64_run_as_they_are_written():
    q, k, v, bias = inputs()
    for call in [(q[:, :, :1], k, v, bias[:, :1]), [x.double() for x in inputs()]]:
        recorded = Recorded(plain)
        assert torch.equal(recorded(*call), plain(*call)) and not recorded.recorder.fused


def test_bad_input_raises_torchs_error():
    q, k, v, bias = inputs()
    for call in [(q, k[..., 1:], v, bias), (q, k, v, bias[:, 1:]), (q, k, v[:, :, 1:], bias)]:
        with pytest.raises(RuntimeError) as stock:
            plain(*call)
        with pytest.raises(RuntimeError) as ours:
            Recorded(plain)(*call)
        assert str(ours.value) == str(stock.value)


def test_a_row_that_is_hidden_by_a_finite_fill_stays_uniform():
    def attend(q, k, v, bias):
        return (q @ k.mT).masked_fill(~FUTURE, -math.exp(80)).softmax(-1) @ v

    assert_same(attend, 1)


def test_tracing_shows_in_no_profile_and_no_mode():
    call = *noise(B, H, 41, D, count=3), noise(H, 41, 41)
    with torch.profiler.profile() as profile, FlopCounterMode(display=False) as flops:
        Recorded(lambda q, k, v, bias: (q @ k.mT / 7 - bias).softmax(-1) @ v)(*call)
    names = {event.name for event in profile.events()}
    assert "attnfuse::attention_forward" in names and not any("softmax" in x for x in names)
    assert flops.get_total_flops() == 4 * B * H * 41 * 41 * D


def test_threads():
    def attend(tokens):
        call = *noise(B, H, tokens, D, count=3), noise(H, tokens, tokens)
        torch.testing.assert_close(Recorded(plain)(*call), plain(*call), rtol=2e-4, atol=2e-4)

    with ThreadPoolExecutor(4) as pool:
        assert len([*pool.map(attend, [30, 31, 32] * 4)]) == 12
