import io
import warnings

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import attnfuse_core
import attnfuse_ops
from attnfuse_ops.runtime import plans

forward = torch.ops.attnfuse.attention_forward.default
backward = torch.ops.attnfuse.attention_backward.default


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch._dynamo.reset()
    plans.forget()


def qkv(length=9, grad=False, dtype=torch.float32):
    return [
        torch.randn(2, heads, length, 8, dtype=dtype, requires_grad=grad) for heads in (4, 2, 2)
    ]


def calls(grad):
    def noise(*shape):
        return torch.randn(shape, requires_grad=grad)

    offsets = torch.tensor([0, 4, 9])
    yield (*qkv(grad=grad), []), {"causal": True, "return_lse": True}
    yield (
        (*qkv(grad=grad), [noise(4, 9, 9), noise(2, 1, 1, 9)], None, noise(4)),
        {"softcap": 2.0, "window_left": 3, "return_lse": True},
    )
    yield (
        (noise(9, 4, 8), noise(9, 2, 8), noise(9, 2, 5), [], *[None] * 5, offsets, offsets),
        {"layout": "thd", "max_seqlen_q": 5, "max_seqlen_kv": 5, "return_lse": True},
    )


@pytest.mark.parametrize("grad", [False, True])
def test_opcheck_forward(grad):
    for args, kwargs in calls(grad):
        assert set(torch.library.opcheck(forward, args, kwargs).values()) == {"SUCCESS"}


def test_opcheck_backward():
    for args, kwargs in calls(grad=False):
        kwargs["gradients"] = "q,k,v" + (",sinks,bias1" if args[3] else "")
        out, lse = forward(*args, **kwargs)
        args = (torch.randn_like(out), torch.randn_like(lse), out, lse, *args)
        assert set(torch.library.opcheck(backward, args, kwargs).values()) == {"SUCCESS"}


def test_backward_checks_what_it_is_handed():
    inputs = *qkv(), []
    out, lse = forward(*inputs)
    with pytest.raises(ValueError, match=r"grad_out must have shape \(2, 4, 9, 8\)"):
        backward(out[:1], None, out, lse, *inputs, gradients="q")
    with pytest.raises(ValueError, match=r"lse must have .* dtype torch\.float32"):
        backward(out, None, out, lse.half(), *inputs, gradients="q")


def variant(q, k, v):
    sinks = q[0, :, 0, 0]
    return attnfuse_ops.attention(q, k, v, causal=True, window=(4, None), softcap=2.0, sinks=sinks)


def results(function, inputs):
    out = function(*inputs)
    return (out, torch.autograd.grad(out.square().sum(), inputs)) if out.requires_grad else out


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_whole(dynamic, grad):
    compiled = torch.compile(variant, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    inputs = qkv(grad=grad)
    torch.testing.assert_close(results(compiled, inputs), results(variant, inputs))


@pytest.mark.parametrize("grad", [False, True])
def test_twenty_lengths_make_at_most_two_graphs(grad):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(variant, fullgraph=True, backend=counter)
    for length in range(3, 203, 10):
        inputs = qkv(length, grad)
        torch.testing.assert_close(results(compiled, inputs), results(variant, inputs))
    assert counter.frame_count <= 2


def test_dropout_repeats_under_inductor_and_checkpointing():
    def dropped(*inputs):
        return attnfuse_ops.attention(*inputs, dropout=0.4)

    def seeded(function):
        torch.manual_seed(5)
        return results(function, inputs)

    inputs = qkv(grad=True)
    expected = seeded(dropped)
    torch.testing.assert_close(seeded(torch.compile(dropped, fullgraph=True)), expected)
    torch.testing.assert_close(
        seeded(lambda *x: checkpoint(dropped, *x, use_reentrant=False)), expected
    )


def test_an_exported_program_saves_loads_and_trains():
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return variant(q, k, v)

    shapes = [{2: torch.export.Dim("length", max=4096)}] * 3
    file = io.BytesIO()
    torch.export.save(torch.export.export(Model(), tuple(qkv()), dynamic_shapes=shapes), file)
    file.seek(0)
    loaded, inputs = torch.export.load(file).module(), qkv(30, grad=True)
    assert forward in [node.target for node in loaded.graph.nodes]
    torch.testing.assert_close(results(loaded, inputs), results(variant, inputs))


def test_explain_names_the_backend_and_each_refusal():
    assert attnfuse_ops.explain(*qkv()).backend == "cpu"
    explanation = attnfuse_ops.explain(*qkv(dtype=torch.float64), softcap=2.0)
    assert explanation.backend == "reference"
    assert explanation.refused["cpu"] == ["does not support torch.float64"]
    assert "cpu refuses: does not support torch.float64" in str(explanation)


def test_selection_knows_whether_gradients_are_needed():
    q, k, v = qkv(grad=True)
    paged = {"page_table": torch.tensor([[0], [1]]), "kv_lens": torch.tensor([9, 4])}
    with torch.no_grad():
        assert attnfuse_ops.attention(q, k, v, **paged).shape == q.shape
    with pytest.raises(attnfuse_core.UnsupportedError, match="gradients with paged keys"):
        attnfuse_ops.attention(q, k, v, **paged)


def test_falling_back_warns_once_with_the_reasons():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in (5, 6, 7):
            attnfuse_ops.attention(*qkv(length, dtype=torch.float64), softcap=2.0)
        attnfuse_ops.attention(*qkv(), backend="reference")
    assert [warning.category for warning in caught] == [attnfuse_core.FallbackWarning]
    assert "cpu refuses: does not support torch.float64" in str(caught[0].message)


def test_a_forced_backend_never_falls_back():
    with pytest.raises(attnfuse_core.UnsupportedError, match=r"does not support torch\.float64"):
        attnfuse_ops.attention(*qkv(dtype=torch.float64), backend="cpu")
    with pytest.raises(ValueError, match=r"backend must be .* got 'flash'"):
        attnfuse_ops.attention(*qkv(), backend="flash")


def test_a_repeated_call_is_still_seen_by_modes_profilers_and_autograd():
    inputs = qkv()
    expected = [variant(*inputs) for _ in range(2)][-1]
    traced = make_fx(variant)(*inputs)
    assert forward in [node.target for node in traced.graph.nodes]
    with torch.profiler.profile() as profile:
        variant(*inputs)
    assert "attnfuse::attention_forward" in [event.name for event in profile.events()]
    with FakeTensorMode() as mode:
        assert variant(*map(mode.from_tensor, inputs)).shape == expected.shape
    assert torch.equal(variant(*(torch._neg_view(-x) for x in inputs)), expected)
    assert variant(*(x.requires_grad_() for x in inputs)).requires_grad


def test_a_repeated_call_still_checks_values():
    inputs = qkv()
    attnfuse_ops.attention(*inputs, kv_lens=torch.tensor([9, 4]))
    with pytest.raises(ValueError, match="kv_lens must lie between 0 and 9"):
        attnfuse_ops.attention(*inputs, kv_lens=torch.tensor([10, 4]))


def test_dropout_may_be_false():
    x = torch.randn(1, 2, 5, 8)
    assert torch.equal(
        attnfuse_ops.attention(x, x, x, dropout=False), attnfuse_ops.attention(x, x, x)
    )


def test_autocast_casts_as_for_sdpa():
    inputs = qkv(grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        out = attnfuse_ops.attention(*inputs)
    assert torch.equal(out, attnfuse_ops.attention(*(x.bfloat16() for x in inputs)))
    assert torch.autograd.grad(out.sum(), inputs)[0].dtype == torch.float32
