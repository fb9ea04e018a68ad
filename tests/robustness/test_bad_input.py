"""Every way in names the argument, what it expects and what it got, eager and compiled."""

import contextlib
import re

import numpy as np
import pytest
import torch

import attnfuse_core
import attnfuse_ops
from attnfuse_core import Tensors
from tests.robustness.bad_inputs import GOOD, KV, LOOKALIKES, PACKED, ROUTES, TYPES, VALUES, Q

pytestmark = pytest.mark.filterwarnings("ignore::attnfuse_core.FallbackWarning")
BOTH_MODES = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
ops = torch.ops.attnfuse


def over(cases):
    return pytest.mark.parametrize(("change", "message"), cases.values(), ids=cases)


def assert_refused(function, call, message, compiled, errors=(ValueError, TypeError)):
    """Dynamo wraps what is raised while it traces in errors of its own, and quotes it."""
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="eager")
        errors = (*errors, torch._dynamo.exc.TorchDynamoException)
    with pytest.raises(errors) as caught:
        function(**call)
    said = str(caught.value).partition("from user code")[0].replace("\\'", "'")
    assert re.search(message, said), said


def as_the_op_takes_it(call):
    call = dict(call)
    biases = [call.pop("bias")] if "bias" in call else []
    call["window_left"], call["window_right"] = call.pop("window", (None, None))
    named = {name: call.pop(name) for name in Tensors._fields if name in call}
    return Tensors(**named, biases=biases, seed=torch.tensor(0)), call


@BOTH_MODES
@over(VALUES | TYPES | ROUTES)
def test_attention(change, message, compiled):
    assert_refused(attnfuse_ops.attention, GOOD | change, message, compiled)


@over(VALUES | TYPES | ROUTES)
def test_explain(change, message):
    assert_refused(attnfuse_ops.explain, GOOD | change, message, False)


@pytest.mark.parametrize(("good", "bad", "message"), LOOKALIKES.values(), ids=LOOKALIKES)
def test_after_a_good_call_that_looks_the_same(good, bad, message):
    for _ in range(2):
        attnfuse_ops.attention(**GOOD | good)
    assert_refused(attnfuse_ops.attention, GOOD | bad, message, False)


@pytest.mark.parametrize("name", ["lens_long", "offsets_overrun", "page_high"])
def test_values_are_checked_again_by_a_warm_call_and_under_inductor(name):
    change, message = VALUES[name]
    integers = {n: x for n, x in change.items() if torch.is_tensor(x) and not x.is_floating_point()}
    good = GOOD | change | {name: torch.zeros_like(x) for name, x in integers.items()}
    for attention in (
        attnfuse_ops.attention,
        torch.compile(attnfuse_ops.attention, fullgraph=True),
    ):
        for _ in range(2):
            attention(**good)
        assert_refused(attention, GOOD | change, message, False)


@BOTH_MODES
@over(VALUES)
def test_the_forward_op(change, message, compiled):
    tensors, settings = as_the_op_takes_it(GOOD | change)
    assert_refused(lambda: ops.attention_forward(*tensors, **settings), {}, message, compiled)


@over(VALUES)
def test_the_backward_op(change, message):
    tensors, settings = as_the_op_takes_it(GOOD | change)
    out, lse = tensors.q, tensors.q[..., 0]
    with pytest.raises((ValueError, TypeError), match=message):
        ops.attention_backward(out, None, out, lse, *tensors, **settings, gradients="q")


@BOTH_MODES
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gradients": "sinks"}, r"gradients must list some of \['q', 'k', 'v'\] .* got 'sinks'"),
        ({"gradients": "q,q"}, "gradients must list .* once, got 'q,q'"),
        ({"dropout": 0.5}, "dropout=0.5 needs a seed, got None"),
        ({"scale": "1"}, r"Optional\[float\]' for argument 'scale' but instead found type 'str'"),
        ({"window_left": 1.5}, "for argument 'window_left' but instead found type 'float'"),
    ],
)
def test_what_only_an_op_takes(settings, message, compiled):
    def backward():
        return ops.attention_backward(Q, None, Q, Q[..., 0], Q, KV, KV, [], **settings)

    assert_refused(backward, {}, message, compiled, (ValueError, RuntimeError))


# A cache has pages of its own.
CACHED = {name: case for name, case in (VALUES | TYPES).items() if "page" not in name} | {
    "not_a_cache": ({"cache": (KV, KV)}, "cache must be an attnfuse.KVCache, got tuple"),
    "slots_floats": ({"slots": [0.0, 1.0]}, "slots must hold integers, got torch.float32"),
    "slots_high": ({"slots": torch.tensor([0, 4])}, "slots must be .* 0 and 3, got .*4"),
    "slots_twice": ({"slots": torch.tensor([1, 1])}, "slots must be distinct .* got .*1, 1"),
    "cache_dtype": (
        {n: x.half() for n, x in GOOD.items()},
        "k .* cache's dtype.* got torch.float16",
    ),
    "cache_full": (dict.fromkeys("kv", KV.repeat(1, 1, 2, 1)), "cache is full.* 12 .* got .*14"),
}


@pytest.mark.parametrize(("page_size", "compiled"), [(None, False), (4, False), (4, True)])
@over(CACHED)
def test_the_cache(change, message, page_size, compiled):
    cache = attnfuse_ops.KVCache(4, 12, 2, 8, dtype=torch.float32, page_size=page_size)
    assert_refused(attnfuse_ops.attention, {"cache": cache} | GOOD | change, message, compiled)
    assert not cache.lengths.any()


DROP_IN = {
    "query_list": ({"query": [1.0]}, "query must be a tensor, got list"),
    "dtype": ({"key": Q.half()}, "key, and value to have the same .* got .*torch.float16"),
    "device": ({"key": Q.to("meta")}, "key, and value to be on the same device, got cpu, meta"),
    "head_dim": ({"key": Q[..., :4]}, r"key, and value to be .*S, E.* got .*\(2, 4, 5, 4\)"),
    "heads": ({"key": KV, "value": KV}, r"key, and value .* must match .* got .*\(2, 2, 7, 8\)"),
    "gqa": ({"key": Q[:, :3], "enable_gqa": True}, "heads in key and value must divide .* got"),
    "mask_shape": ({"attn_mask": KV}, r"attn_mask must broadcast to \(2, 4, 5, 5\), got \(2, 2"),
    "mask_dtype": ({"attn_mask": Q.long()}, "attn_mask dtype to be bool.* got torch.int64"),
    "mask_list": ({"attn_mask": [True]}, "attn_mask must be a tensor or None, got list"),
    "dropout_high": ({"dropout_p": 1.5}, "dropout_p must lie between 0 and 1, got 1.5"),
    "dropout_str": ({"dropout_p": "0"}, "dropout_p must be a float, got str"),
    "dropout_bool": ({"dropout_p": True}, "dropout_p must be a float, got bool"),
    "causal_str": ({"is_causal": "no"}, "is_causal must be a bool, got str"),
    "gqa_float": ({"enable_gqa": 0.5}, "enable_gqa must be a bool, got float"),
    "scale_str": TYPES["scale_str"],
    "scale_nan": VALUES["scale_nan"],
}


@BOTH_MODES
@over(DROP_IN)
def test_the_drop_in(change, message, compiled):
    call = dict.fromkeys(("query", "key", "value"), Q) | change
    errors = (RuntimeError, TypeError, ValueError)
    assert_refused(attnfuse_ops.scaled_dot_product_attention, call, message, compiled, errors)


def test_a_sparse_tensor():
    call = GOOD | {"bias": torch.zeros(4, 1, 7).to_sparse()}
    assert_refused(attnfuse_ops.attention, call, "bias must be a dense tensor, got .*sparse", False)


def test_numbers_of_other_classes_are_numbers():
    call = {name: torch.randn_like(x) for name, x in PACKED.items() if name in "qkv"}
    plain = {"scale": 0.5, "softcap": 2.0, "window": (2, 0), "causal": True}
    other = {"scale": np.float32(0.5), "softcap": 2, "window": [np.int64(2), 0], "causal": np.True_}
    other |= {"max_seqlen_q": torch.tensor(5), "dropout": 0}
    assert torch.equal(*(attnfuse_ops.attention(**PACKED | call | x) for x in (plain, other)))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_loose_bound_on_packed_lengths_costs_nothing(backend):
    call = PACKED | {name: torch.randn_like(PACKED[name]) for name in "qkv"} | {"backend": backend}
    loose = call | {"max_seqlen_q": 2**30, "max_seqlen_kv": 2**62}
    torch.testing.assert_close(attnfuse_ops.attention(**loose), attnfuse_ops.attention(**call))


def test_off_the_cpu_values_are_asserted_on_the_device(monkeypatch):
    rules = []
    monkeypatch.setattr(torch, "_assert_async", lambda valid, rule: rules.append(rule))
    call = {name: x.to("meta") for name, x in (GOOD | VALUES["page_high"][0]).items()}
    with contextlib.suppress(attnfuse_core.UnsupportedError):
        attnfuse_ops.explain(**call)
    assert [rule.split()[0] for rule in rules] == ["kv_lens", "page_table"]
