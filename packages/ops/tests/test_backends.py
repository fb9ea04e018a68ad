"""A backend that attnfuse has never heard of is treated like any of its own."""

from importlib.metadata import EntryPoint
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import attnfuse_core
import attnfuse_ops
import attnfuse_reference
import attnfuse_te
from attnfuse_core import Feature, Priority, Support
from attnfuse_ops import kernels_in_profile, register_backend
from attnfuse_ops.runtime import backends, plans

X = torch.randn(2, 2, 5, 8)


def throwaway(features=(Feature.CAUSAL, Feature.BACKWARD), **changes):
    functions = {
        "priority": lambda problem: Priority.VENDOR + 1,
        "kernel_name": lambda problem: "borrowed",
        "forward": mock.Mock(wraps=attnfuse_reference.forward),
        "backward": mock.Mock(wraps=attnfuse_reference.backward),
    }
    support = Support(["cpu"], [torch.float32], features)
    return SimpleNamespace(**{"SUPPORT": support} | functions | changes)


@pytest.fixture(autouse=True)
def restored():
    backends.backend_names()
    with mock.patch.dict(backends._BACKENDS):
        yield
    plans.forget()


def test_it_is_selected_even_for_a_call_that_has_run_before():
    expected = attnfuse_ops.attention(X, X, X, causal=True)
    register_backend("throwaway", backend := throwaway())
    q = X.clone().requires_grad_()
    torch.testing.assert_close(attnfuse_ops.attention(X, X, X, causal=True), expected)
    attnfuse_ops.attention(q, X, X, causal=True).sum().backward()
    assert (backend.forward.call_count, backend.backward.call_count) == (2, 1)


def test_it_is_explained_and_profiled():
    register_backend("throwaway", throwaway())
    assert str(attnfuse_ops.explain(X, X, X)).startswith("runs on throwaway (borrowed)")
    with torch.profiler.profile() as profile:
        attnfuse_ops.attention(X, X, X)
    assert kernels_in_profile(profile) == {("throwaway", "borrowed"): 1}


def test_it_is_refused_a_feature_that_it_did_not_declare():
    register_backend("throwaway", backend := throwaway(refusals=lambda problem: []))
    explanation = attnfuse_ops.explain(X, X, X, softcap=2.0)
    assert explanation.backend == "cpu"
    assert explanation.refused["throwaway"] == ["does not support softcap"]
    attnfuse_ops.attention(X, X, X, softcap=2.0)
    with pytest.raises(
        attnfuse_core.UnsupportedError, match="throwaway refuses: does not support soft"
    ):
        attnfuse_ops.attention(X, X, X, softcap=2.0, backend="throwaway")
    backend.forward.assert_not_called()


@pytest.mark.parametrize(
    ("asked", "chosen"),
    [
        (None, "throwaway"),
        ("-throwaway", "cpu"),
        ("-throwaway,-cpu", "sdpa"),
        ("sdpa,throwaway", "sdpa"),
        ("triton,throwaway", "throwaway"),
        ("throwaway,sdpa,-throwaway", "sdpa"),
    ],
)
def test_names_put_backends_in_order_or_rule_them_out(asked, chosen):
    register_backend("throwaway", throwaway())
    assert attnfuse_ops.explain(X, X, X, backend=asked).backend == chosen


def test_a_hook_that_it_leaves_out_has_its_default():
    refusals = mock.Mock()
    hooks = attnfuse_core.hooks_of(throwaway(refusals=refusals))
    assert (hooks.refusals, hooks.tangents, hooks.BACKWARDS) == (refusals, None, {})
    assert hooks.bookkeeper(X.device) is None


@pytest.mark.parametrize("compiled", [False, True])
def test_it_may_take_a_score_mod(compiled):
    def doubled(problem, tensors):
        out, lse = attnfuse_reference.forward(problem, tensors)
        return 2 * out, lse

    def attend(x):
        return attnfuse_ops.attention(x, x, x, score_mod=lambda score, *_: score, backend="-cpu")

    register_backend("throwaway", throwaway([Feature.SCORE_MOD], forward=doubled))
    attend = torch.compile(attend, fullgraph=True, backend="eager") if compiled else attend
    torch.testing.assert_close(attend(X), 2 * attnfuse_ops.attention(X, X, X, backend="cpu"))


def test_transformer_engines_switches_cover_it(monkeypatch):
    register_backend("throwaway", backend := throwaway())
    module = attnfuse_te.DotProductAttention(5, 8)
    for switch, calls in (("NVTE_FLASH_ATTN", 1), ("NVTE_FUSED_ATTN", 1)):
        monkeypatch.setenv(switch, "0")
        module(X, X, X)
        assert backend.forward.call_count == calls


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("cpu", {}, "two backends are called 'cpu'"),
        ("a,b", {}, "must be an identifier, got 'a,b'"),
        ("bare", {"SUPPORT": None}, "'bare' must have an attnfuse_core.Support"),
        ("bare", {"priority": 3}, "'bare' must have the functions priority"),
    ],
)
def test_a_malformed_one_is_named(name, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        register_backend(name, throwaway(**changes))


def test_one_that_fails_to_load_is_named(monkeypatch):
    broken = EntryPoint("broken", "no_such_module", backends.GROUP)
    monkeypatch.setattr(backends.metadata, "entry_points", lambda group: [broken])
    monkeypatch.setattr(backends, "_searched", False)
    with pytest.raises(ModuleNotFoundError, match="attnfuse's backend 'broken'"):
        backends.installed_backends()
