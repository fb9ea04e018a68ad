"""`softcap`, `thd_attention_policies` and `load_balancing_strategy`."""

import enum

import pytest
import torch
from torch.testing import assert_close

from attnfuse_core import UnsupportedError
from attnfuse_te import DotProductAttention, InferenceParams
from packages.te.tests.te_cases import Case, cumulative

pytestmark = pytest.mark.filterwarnings("error::attnfuse_core.FallbackWarning")


def policy(ids, mask_type="padding", window=None, **more):
    ids = torch.tensor(ids, dtype=torch.int32)
    return {"sequence_ids": ids, "mask_type": mask_type, "window_size": window, **more}


POLICIES = {
    "one": [policy([0, 1, 2], "padding_causal_bottom_right")],
    "two": [policy([0, 2], "padding_causal", (2, 0)), policy([1])],
    "diagonals": [
        policy([1], window=(1, 2), bottom_right_diagonal=False),
        policy([]),
        policy([0, 2], window=(1, 2)),
    ],
}


@pytest.mark.parametrize("qkv_format", ["sbhd", "thd"])
@pytest.mark.parametrize("more", [{}, {"softcap": 0.5}, {"softcap": 0.0}])
def test_a_call_may_override_the_softcap(qkv_format, more):
    Case(qkv_format, softcap=1.5, softmax_type="learnable", more=more).check()


@pytest.mark.parametrize(
    ("bias_type", "shape"),
    [("alibi", ""), ("post_scale_bias", "1hqk")]
    + [("pre_scale_bias", shape) for shape in ("bhqk", "1hqk", "111k")],
)
def test_only_a_pre_scale_bias_is_capped(bias_type, shape):
    Case("sbhd", padding="holes", bias_type=bias_type, bias_shape=shape, softcap=0.8).check()


def test_softcap_with_a_cache():
    core = DotProductAttention(2, 8, attn_mask_type="padding_causal", softcap=0.5)
    q, k, v = torch.randn(3, 6, 1, 2, 8)
    params = InferenceParams(1, 16, 2, 8, q.dtype, device=q.device)
    params.allocate_memory(1)
    whole = core(q, k, v, attn_mask_type="causal")
    for new in (slice(0, 5), slice(5, 6)):
        params.pre_step({0: new.stop - new.start})
        assert_close(core(q[new], k[new], v[new], inference_params=params), whole[new])


def test_a_module_that_was_pickled_without_a_softcap_has_none():
    case = Case()
    del vars(case.module)["softcap"]
    case.check()


@pytest.mark.parametrize("padding", ["left", "gaps"])
@pytest.mark.parametrize("name", POLICIES)
def test_each_sequence_follows_its_policy(name, padding):
    more = {"thd_attention_policies": POLICIES[name], "thd_attention_policy_dispatch": "grouped"}
    Case("thd", padding=padding, window=(1, 0), softmax_type="learnable", more=more).check()


def test_they_compile_whole():
    more = {"thd_attention_policies": POLICIES["two"]}
    Case("thd", padding="gaps", softcap=1.5, more=more).check("eager")
    Case(bias_type="pre_scale_bias", bias_shape="1hqk", softcap=0.8).check("eager")


X, OFFSETS = torch.ones(6, 2, 8), cumulative([3, 3])
DENSE = X[:, None]


def packed(*policies, dropout=0.0, **more):
    core = DotProductAttention(2, 8, None, dropout, "thd", "padding")
    more = {"thd_attention_policies": list(policies)} | more
    return core(X, X, X, cu_seqlens_q=OFFSETS, cu_seqlens_kv=OFFSETS, **more)


def test_policies_drop_different_elements():
    torch.manual_seed(0)
    first, second = packed(policy([0]), policy([1]), dropout=0.5).split(3)
    assert not torch.equal(first, second)


class Strategy(enum.Enum):
    DUAL_CHUNK_SWAP = "dual_chunk_swap"
    NO_LOAD_BALANCE = "no_load_balance"


def test_only_the_default_load_balancing_is_taken():
    core = DotProductAttention(2, 8)
    core.set_context_parallel_group(None, None, None, "a2a", Strategy.DUAL_CHUNK_SWAP)
    with pytest.raises(UnsupportedError, match="load_balancing_strategy NO_LOAD_BALANCE"):
        core.set_context_parallel_group(None, load_balancing_strategy=Strategy.NO_LOAD_BALANCE)
    assert core.cp_comm_type == "a2a"


PRE = {"core_attention_bias_type": "pre_scale_bias", "softcap": 1.0}
BAD = {
    "softcap must be finite and at least 0, got -1": lambda: DotProductAttention(2, 8, softcap=-1),
    "softcap must be finite and at least 0, got nan": lambda: packed(
        policy([0, 1]), softcap=torch.nan
    ),
    "sequence_parallel .* softcap by keyword": lambda: DotProductAttention(
        2, 8, None, 0.0, "sbhd", "causal", None, None, 30.0
    ),
    "checkpoint_core_attention .* softcap by keyword": lambda: DotProductAttention(2, 8)(
        DENSE, DENSE, DENSE, *[None] * 11, 30.0
    ),
    "core_attention_bias must broadcast": lambda: DotProductAttention(2, 8)(
        DENSE, DENSE, DENSE, core_attention_bias=torch.ones(1, 2, 6, 7), **PRE
    ),
    "softcap is not supported: with a pre_scale_bias": lambda: packed(
        policy([0, 1]), core_attention_bias=torch.ones(1, 2, 3, 3), **PRE
    ),
    "must be a list of one dict or more": packed,
    r"each sequence once .* \[1, 0\]": lambda: packed(policy([0])),
    r"each sequence once .* \[1, 2\]": lambda: packed(policy([0, 1]), policy([1])),
    "sequence_ids must lie within": lambda: packed(policy([0, 1, 2])),
    "needs padding mask types": lambda: packed(policy([0, 1], "causal")),
    "may have 'bottom_right_diagonal'": lambda: packed(policy([0, 1], softcap=1.0)),
    "no attn_mask_type or window_size": lambda: packed(policy([0, 1]), window_size=(1, 1)),
    "a cache takes one mask type": lambda: packed(policy([0, 1]), inference_params=object()),
    "thd_attention_policy_dispatch": lambda: packed(thd_attention_policy_dispatch="padded"),
}


@pytest.mark.parametrize("message", BAD)
def test_what_cannot_be_honoured_is_named(message):
    with pytest.raises((UnsupportedError, TypeError, ValueError), match=message):
        BAD[message]()
