"""What holds for any model, shown on one that calls SDPA."""

import copy
import functools
import gc
import inspect
import io
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as renamed
from torch.utils.checkpoint import checkpoint

import attnfuse_optimize
from attnfuse_ops.calls.activation import state
from attnfuse_ops.runtime import tally
from attnfuse_optimize import optimize, restore


class Attention(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.qkv, self.dropout = nn.Linear(16, 48), dropout

    def forward(self, x, causal=True):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return self.attend(q, k, v, causal).transpose(1, 2).flatten(2)

    def attend(self, q, k, v, causal):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=causal)


def helper(q, k, v, causal):
    return renamed(q, k, v, is_causal=causal)


class Processor:
    def __call__(self, *arguments):
        return helper(*arguments)


class Delegating(nn.Module):
    forward = Attention.forward

    def __init__(self, attend):
        super().__init__()
        self.qkv, self.attend = nn.Linear(16, 48), attend


def network(dropout=0.0):
    return nn.Sequential(Attention(dropout), nn.Linear(16, 16), Attention(dropout))


def our_calls(function, *arguments):
    counts = tally.start()
    try:
        function(*arguments)
    finally:
        tally.stop(counts)
    return sum(total.calls for kind, total in counts.items() if kind.backend == "cpu")


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.fixture
def x():
    return torch.randn(2, 9, 16)


def test_results_gradients_and_state_are_as_before(x):
    stock = network()
    optimize(model := copy.deepcopy(stock))
    assert our_calls(lambda: model(x).square().sum().backward()) == 4
    stock(x).square().sum().backward()
    torch.testing.assert_close(model(x), stock(x))
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, stock)))
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert repr(model) == repr(stock)
    assert inspect.signature(model[0].forward) == inspect.signature(stock[0].forward)


def test_the_report_groups_like_modules():
    assert str(optimize(network())) == (
        "Sequential:\n  changed 2 x Attention (*): its calls of torch's SDPA go to attnfuse"
    )
    assert str(optimize(nn.Linear(2, 2))) == "Linear: found no attention, and changed nothing"


@pytest.mark.parametrize("attend", [helper, functools.partial(helper), Processor()])
def test_a_call_is_found_in_what_a_module_holds(attend, x):
    optimize(model := Delegating(attend))
    assert our_calls(model, x) == 1


def test_no_other_model_or_thread_is_activated(x):
    model, other, seen = network(), network(), []
    optimize(model)

    def in_another_thread(*_):
        thread = threading.Thread(target=lambda: seen.append(our_calls(other, x)))
        thread.start()
        thread.join()

    model[0].qkv.register_forward_hook(in_another_thread)
    model(x)
    assert seen == [0]
    with pytest.raises(RuntimeError):
        model(x[..., :3])
    assert our_calls(other, x) == 0


def test_restoring_leaves_no_trace_however_often_it_was_optimized(x):
    model = network()
    gc.collect()
    attributes = [dict(vars(module)) for module in model.modules()]
    holders = state.registration.holders if state.registration else 0
    assert str(optimize(model)) == str(optimize(model))
    assert our_calls(model, x) == 2
    restore(model)
    restore(model)
    assert [vars(module) for module in model.modules()] == attributes
    assert state.registration.holders == holders


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_optimized_and_stands_alone(duplicate, x):
    optimize(model := network())
    twin, expected = duplicate(model), model(x)
    nn.init.zeros_(model[0].qkv.weight)
    torch.testing.assert_close(twin(x), expected)
    assert our_calls(twin, x) == 2
    restore(twin)
    assert (our_calls(twin, x), our_calls(model, x)) == (0, 2)


def test_hooks_and_other_libraries_wrappers_stay(x):
    module, log = Attention(), []

    def wrap(name):
        inner = module.forward
        module.forward = lambda x: log.append(name) or inner(x)

    module.register_forward_hook(lambda *_: log.append("hook"))
    wrap("earlier")
    optimize(module)
    wrap("later")
    assert our_calls(module, x) == 1
    restore(module)
    assert our_calls(module, x) == 0
    assert log == ["later", "earlier", "hook"] * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_the_module_drops_the_same_weights_again(reentrant, x):
    class Checkpointed(Attention):
        def attend(self, *arguments):
            return checkpoint(super().attend, *arguments, use_reentrant=reentrant)

    plain, saving = Attention(0.5), Checkpointed(0.5)
    saving.load_state_dict(plain.state_dict())
    for module in (plain, saving):
        optimize(module)
        torch.manual_seed(0)
        module(x).square().sum().backward()
    torch.testing.assert_close(saving.qkv.weight.grad, plain.qkv.weight.grad)


@pytest.mark.parametrize("build", [network, Attention])
def test_it_compiles_to_one_graph_and_exports(build, x):
    expected = (model := build())(x)
    optimize(model)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), expected)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), expected)


def test_a_pass_that_raises_leaves_the_model_as_it_was(monkeypatch, x):
    monkeypatch.setattr(attnfuse_optimize, "PASSES", (*attnfuse_optimize.PASSES, lambda _: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        optimize(model := network())
    assert our_calls(model, x) == 0


def test_it_takes_only_modules():
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module, got function"):
        optimize(helper)
