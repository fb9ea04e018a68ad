"""A kind of call is checked once, and no later call gets by on checks that it would have failed."""

import functools
import random
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import attnfuse
from attnfuse_core import Options, Problem, Tensors, check_call, check_values
from attnfuse_ops.runtime import plans, selection
from attnfuse_ops.runtime.arguments import pack
from attnfuse_ops.runtime.lengths import decide_with_ranges
from attnfuse_ops.runtime.memo import MEMO


@pytest.fixture
def decisions(monkeypatch):
    """Counts the calls that were checked in full, and those for which a backend was selected."""
    plans.forget()
    checks, selections = mock.Mock(wraps=check_call), mock.Mock(wraps=selection.select)
    monkeypatch.setattr(plans, "check_call", checks)
    monkeypatch.setattr(selection, "select", selections)
    return lambda: (checks.call_count, selections.call_count)


def dense(queries, keys, grad=False):
    sizes = {"q": (4, queries), "k": (2, keys), "v": (2, keys)}
    return {name: torch.randn(2, *size, 8, requires_grad=grad) for name, size in sizes.items()}


def packed(n):
    offsets = torch.tensor([0, 2, n])
    qkv = dict(zip("qkv", torch.randn(3, n, 2, 8), strict=True))
    return qkv | {"layout": "thd", "cu_seqlens_q": offsets, "cu_seqlens_kv": offsets}


def paged(n):
    table, lens = torch.tensor([[0, 1] * 4] * 2), torch.tensor([n, 1])
    return dense(1, 5) | {"page_table": table, "kv_lens": lens, "max_seqlen_kv": n}


GROWING = {
    "decode": lambda n: dense(1, n) | {"causal": True},
    "prefill": lambda n: dense(n, n),
    "masked": lambda n: dense(n, n + 3) | {"mask": torch.rand(n, n + 3) > 0.2},
    "biased": lambda n: dense(3, n) | {"bias": torch.randn(4, 1, n)},
    "window": lambda n: dense(n, n) | {"window": (2, 0)},
    "packed": packed,
    "packed_with_bounds": lambda n: packed(n) | {"max_seqlen_q": n - 1, "max_seqlen_kv": n + 1},
    "paged": paged,
}


@pytest.mark.parametrize("make", GROWING.values(), ids=GROWING)
def test_a_new_length_is_not_a_new_kind(make, decisions):
    calls = [make(n) for n in (5, 6, 40, 7, 5)]
    outs = [attnfuse.attention(**call) for call in calls]
    assert decisions() == (1, 1)
    for call, out in zip(calls, outs, strict=True):
        torch.testing.assert_close(out, attnfuse.attention(**call, backend="reference"))


def test_nor_is_it_in_backward_or_in_a_cache(decisions):
    for n in (5, 6, 7):
        attnfuse.attention(**dense(n, n, grad=True)).sum().backward()
    assert decisions() == (2, 1)  # Forward hands its choice to backward.
    cache = attnfuse.KVCache(2, 99, 2, 8, dtype=torch.float32)
    for _ in range(70):
        attnfuse.attention(**dense(1, 1), causal=True, cache=cache)
    assert decisions() == (4, 2)  # The new tokens alone, and a call over the full cache.


def python_functions_in(call):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return names


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "attend",
    [attnfuse.attention, attnfuse.scaled_dot_product_attention, F.scaled_dot_product_attention],
    ids=["attention", "drop_in", "activated"],
)
def test_a_warm_call_at_a_new_length_stays_out_of_python(attend, mode):
    with attnfuse.activate(), mode():
        attend(*torch.randn(3, 1, 2, 5, 8))
        q, k, v = torch.randn(3, 1, 2, 77, 8)
        assert 0 < len(python_functions_in(functools.partial(attend, q, k, v))) <= 3


def test_inductors_code_takes_the_same_entry():
    compiled = torch.compile(attnfuse.attention, fullgraph=True)
    call = dense(5, 5, grad=True)

    def train(attend):
        out = attend(**call, causal=True)
        return out, torch.autograd.grad(out, [*call.values()], out)

    train(compiled)  # torch watches a graph's first run.
    torch.testing.assert_close(train(compiled), train(attnfuse.attention), rtol=0, atol=0)
    names = python_functions_in(lambda: train(compiled))
    assert {"attention_forward", "attention_backward"} <= {*names}
    assert "prepare" not in names
    with torch.profiler.profile() as profile:
        train(compiled)
    events = {event.name for event in profile.events()}
    assert {"attnfuse::attention_forward", "attnfuse::attention_backward"} <= events


def test_backward_checks_a_saved_tensor_whose_data_was_swapped():
    for is_swapped in (False, False, True):
        call = dense(5, 5, grad=True)
        out = attnfuse.attention(**call)
        if not is_swapped:
            out.sum().backward()
            continue
        call["k"].data = torch.randn(2, 2, 1, 8)
        with pytest.raises(ValueError, match="v must"):
            out.sum().backward()


def test_a_window_comes_into_force_as_the_keys_grow():
    for n in range(1, 9):
        call = dense(1, n) | {"window": (4, 0)}
        expected = attnfuse.attention(call["q"], call["k"][:, :, -5:], call["v"][:, :, -5:])
        torch.testing.assert_close(attnfuse.attention(**call), expected)


def verdict(describe, tensors, options):
    try:
        return describe(tensors, options)
    except (ValueError, TypeError) as error:
        return str(error)


def from_scratch(tensors, options):
    check_call(tensors, options)
    check_values(problem := Problem.of(tensors, options), tensors)
    return problem


@pytest.mark.parametrize("make", GROWING.values(), ids=GROWING)
def test_the_memo_agrees_with_the_checks_whatever_size_changes(make):
    """Each call differs from a remembered one in a few sizes, which mostly makes it invalid."""
    draw = random.Random(0)
    good, settings = pack(make(6))
    plans.prepare(good, settings)
    for _ in range(400):
        old, new = draw.choice([1, 2, 3, 5, 6, 7, 9]), draw.choice([-1, 0, 1, 2, 4, 6, 41])

        def changed(n, old=old, new=new):
            return new if type(n) is int and n == old and draw.random() < 0.8 else n

        def resized(x):
            shape = [max(changed(n), 0) for n in x.shape]
            return x if shape == [*x.shape] else x.new_zeros(shape)

        tensors = Tensors.unflattened([x if x is None else resized(x) for x in good.flattened()])
        options = Options(*map(changed, settings))
        remembered = verdict(lambda *call: plans.prepare(*call).problem, tensors, options)
        assert remembered == verdict(from_scratch, tensors, options)


def test_an_option_that_is_a_tensor_is_read_at_each_call():
    call, scale = dense(3, 3), torch.tensor(0.5)
    for _ in range(3):
        out = attnfuse.attention(**call, scale=scale.mul_(2))
        assert torch.equal(out, attnfuse.attention(**call, scale=scale.item()))


def test_the_memo_is_bounded():
    call = dense(1, 1)
    for n in range(1500):
        attnfuse.attention(**call, scale=n / 7)
    assert len(MEMO) <= 1024


def test_a_call_keeps_no_tensor_alive():
    call = dense(3, 3)
    for _ in range(2):
        out = attnfuse.attention(**call)
        assert [x._use_count() for x in (out, *call.values())] == [1] * 4
        assert sys.getrefcount(out) == 2


PROBLEM = Problem(torch.device("cpu"), torch.float32, 1, 1, 1, 20, 100, 8, 8, 1.0)
ANY = range(2**30 + 1)


@pytest.mark.parametrize(
    ("decide", "q_lens", "kv_lens"),
    [
        (lambda p: p.head_dim, ANY, ANY),
        (lambda p: p.q_len >= 64, range(64), ANY),
        (lambda p: 16 < p.q_len <= 32, range(17, 33), ANY),
        (lambda p: 0 in (p.q_len, p.kv_len), ANY[1:], ANY[1:]),
        (lambda p: p.q_len == 20 and bool(p.kv_len), range(20, 21), ANY[1:]),
        (lambda p: f"{p.kv_len}", ANY, range(100, 101)),
        (lambda p: p.kv_len % 64, range(20, 21), range(100, 101)),
        (lambda p: p.q_len < p.kv_len, range(20, 21), ANY[21:]),
        (lambda p: p.q_len == p.kv_len, range(20, 21), ANY[21:]),
        (lambda p: p.kv_len <= p.q_len, range(100), range(100, 101)),
        (hash, range(20, 21), range(100, 101)),
    ],
)
def test_a_decision_knows_the_lengths_that_it_holds_for(decide, q_lens, kv_lens):
    assert decide_with_ranges(decide, PROBLEM) == (decide(PROBLEM), q_lens, kv_lens)
