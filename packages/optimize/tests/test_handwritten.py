"""Modules that spell attention out, optimized, against copies that are not."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from attnfuse_ops.runtime import tally
from attnfuse_optimize import optimize, restore

B, L, E = 2, 520, 16


class ByHand(nn.Module):
    def __init__(self, after_softmax=None):
        super().__init__()
        self.qkv, self.drop = nn.Linear(E, 3 * E), after_softmax or nn.Dropout(0.0)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        weights = self.drop((q @ k.mT / 2).softmax(-1))
        return (weights @ v).transpose(1, 2).flatten(2), weights


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pair(module):
    twin = copy.deepcopy(module)
    return module, twin, optimize(twin)


def fused_calls(function, *args, **kwargs):
    totals = tally.start()
    try:
        function(*args, **kwargs)
    finally:
        tally.stop(totals)
    return sum(x.calls for kind, x in totals.items() if kind[3:5] == ("forward", "cpu"))


def results(module, call, used):
    outputs = call(module)[:used]
    loss = sum(x.square().mean() for x in outputs)
    return *outputs, *(torch.autograd.grad(loss, module.parameters()) if loss.requires_grad else ())


def assert_same(stock, ours, call):
    assert fused_calls(call, ours) == 1
    for used in (1, 2):
        expected, got = results(stock, call, used), results(ours, call, used)
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)
        assert got[0].stride() == expected[0].stride()


X, MEMORY = torch.randn(B, L, E), torch.randn(B, 300, E)
FUTURE, PADDING = (
    torch.ones(L, L, dtype=torch.bool).triu(1),
    torch.arange(L) > torch.tensor([[99], [L]]),
)
MULTIHEAD = {
    "self": ({}, lambda m: m(X, X, X)),
    "masks": ({}, lambda m: m(X, X, X, PADDING, True, FUTURE)),
    "each_head": ({}, lambda m: m(X, X, X, attn_mask=FUTURE * -2.0, average_attn_weights=False)),
    "cross": ({"add_bias_kv": True, "add_zero_attn": True}, lambda m: m(X, MEMORY, MEMORY)),
    "tokens_first": ({"batch_first": False}, lambda m: m(*[X.transpose(0, 1)] * 3)),
    "unbatched": ({}, lambda m: m(X[0], X[1], X[1])),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", MULTIHEAD)
def test_multihead_attention(name, training):
    options, call = MULTIHEAD[name]
    module = nn.MultiheadAttention(E, 4, **{"batch_first": True, **options}).train(training)
    with torch.set_grad_enabled(training):
        assert_same(*pair(module)[:2], call)


def test_multihead_weights_outlast_a_step_of_the_optimizer():
    stock, ours, _ = pair(nn.MultiheadAttention(E, 4, batch_first=True))
    x = X.clone()
    weights = ours(x, x, x)[1]
    with torch.no_grad():
        x.zero_()
        ours.in_proj_weight.zero_()
    torch.testing.assert_close(weights, stock(X, X, X)[1])


def test_multihead_dropout_gives_the_weights_that_it_used():
    module = nn.MultiheadAttention(E, 4, dropout=0.3, batch_first=True)
    optimize(module)
    out, weights = module(X, X, X, average_attn_weights=False)
    v = nn.functional.linear(X, module.in_proj_weight[-E:]).view(B, L, 4, -1).transpose(1, 2)
    torch.testing.assert_close(out, module.out_proj((weights @ v).transpose(1, 2).flatten(2)))


def test_torchs_fast_paths_stay():
    layer = nn.TransformerEncoderLayer(E, 4, 16, batch_first=True)
    stock, ours, _ = pair(nn.TransformerEncoder(layer, 1).eval())
    with torch.no_grad():
        assert fused_calls(ours, X) == 1
        torch.testing.assert_close(*[m(X, src_key_padding_mask=PADDING) for m in (ours, stock)])


def test_by_hand():
    stock, ours, report = pair(ByHand())
    assert [entry.kind for entry in report.changed] == ["ByHand"]
    assert_same(stock, ours, lambda m: m(X))
    assert ours.state_dict().keys() == stock.state_dict().keys()


def test_copies_are_optimized_and_restore_undoes_it():
    stock, ours, _ = pair(ByHand())
    ours(X)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), ours):
        assert fused_calls(twin, X) == 1
        restore(twin)
        assert fused_calls(twin, X) == 0 and vars(twin).keys() == vars(stock).keys()


def test_short_inputs_run_as_they_are_written():
    stock, ours, _ = pair(ByHand())
    for _ in range(2):
        out, weights = ours(X[:, :30])
        assert type(weights) is torch.Tensor and torch.equal(out, stock(X[:, :30])[0])
    assert fused_calls(ours, X) == 1


def test_a_caller_that_keeps_reading_the_weights_is_not_made_to_pay_twice():
    _, ours, _ = pair(ByHand())
    assert fused_calls(lambda: [ours(X)[1].sum() for _ in range(10)]) == 2


def test_a_hook_on_the_weights_gets_the_tensor_that_the_output_depends_on():
    stock, ours, _ = pair(ByHand())

    def relevance(module):
        seen = []
        module.drop.register_forward_hook(lambda *call: seen.append(call[-1]))
        return torch.autograd.grad(module(X)[0].sum(), seen)

    torch.testing.assert_close(relevance(ours), relevance(stock))


def test_the_report_learns_why_attention_was_left():
    stock, ours, report = pair(ByHand(nn.Softplus()))
    for _ in range(2):
        assert torch.equal(ours(X)[0], stock(X)[0])
    assert [entry.text for entry in report.left] == ["its weights pass through softplus"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_drops_the_same_elements(reentrant):
    _, ours, _ = pair(ByHand(nn.Dropout(0.5)))

    def gradient(call):
        torch.manual_seed(1)
        x = X.clone().requires_grad_()
        call(x)[0].square().sum().backward()
        return x.grad

    expected = gradient(ours)
    torch.testing.assert_close(
        gradient(lambda x: checkpoint(ours, x, use_reentrant=reentrant)), expected
    )


def test_compilers_and_transforms_see_the_code_itself():
    stock, ours, _ = pair(ByHand().eval())
    expected = stock(X)
    torch.testing.assert_close(torch.compile(ours, backend="eager", fullgraph=True)(X), expected)
    torch.testing.assert_close(torch.export.export(ours, (X,)).module()(X), expected)
    torch.testing.assert_close(torch.vmap(ours)(X[None])[0][0], expected[0])


def test_a_stack_of_layers_is_not_recorded_as_a_whole():
    class Matcher(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([ByHand()])

        def forward(self, x):
            x = self.layers[0](x)[0]
            return (x @ x.mT).softmax(-1)

    assert [entry.kind for entry in optimize(Matcher()).changed] == ["ByHand"]
