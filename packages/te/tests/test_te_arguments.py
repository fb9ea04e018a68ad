"""`DotProductAttention`'s signature, errors, state dict and environment switches."""

import inspect

import pytest
import torch
from torch.testing import assert_close

from attnfuse_core import UnsupportedError
from attnfuse_ops import kernels_in_profile
from attnfuse_te import DotProductAttention, InferenceParams
from packages.te.tests.te_cases import Case, cumulative

X = torch.randn(4, 2, 2, 8)
PACKED = dict.fromkeys(["query_layer", "key_layer", "value_layer"], X.flatten(0, 1))
PACKED |= {"qkv_format": "thd", "attn_mask_type": "padding"}
OFFSETS = {"cu_seqlens_q": cumulative([3, 3]), "cu_seqlens_kv": cumulative([3, 3])}
HIDDEN = torch.zeros(2, 1, 1, 4, dtype=torch.bool)


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (
            DotProductAttention,
            """num_attention_heads kv_channels num_gqa_groups attention_dropout qkv_format
            attn_mask_type window_size bottom_right_diagonal sequence_parallel tp_size
            get_rng_state_tracker tp_group layer_number attention_type cp_group cp_global_ranks
            cp_stream cp_comm_type softmax_scale softmax_type return_max_logit name""",
        ),
        (
            DotProductAttention.forward,
            """self query_layer key_layer value_layer attention_mask qkv_format cu_seqlens_q
            cu_seqlens_kv cu_seqlens_q_padded cu_seqlens_kv_padded max_seqlen_q max_seqlen_kv
            attn_mask_type window_size bottom_right_diagonal checkpoint_core_attention
            core_attention_bias_type core_attention_bias alibi_slopes fast_zero_fill
            inference_params pad_between_seqs fp8_output bf16_backward num_splits score_mod
            score_mod_bprop score_mod_tensors score_mod_bprop_tensors qkv_layer kv_layer
            qkv_interleave_dim""",
        ),
        (
            InferenceParams,
            """max_batch_size max_sequence_length num_heads_kv head_dim_k dtype head_dim_v is_paged
            total_num_pages page_size max_ctx_len qkv_format custom_cache_manager""",
        ),
    ],
)
def test_positional_order(function, names):
    parameters = inspect.signature(function).parameters.values()
    assert [x.name for x in parameters if x.kind != x.KEYWORD_ONLY] == names.split()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_attention_heads", 0),
        ("kv_channels", (8, 8, 8)),
        ("kv_channels", 8.0),
        ("num_gqa_groups", 4),
        ("attention_dropout", 1.0),
        ("qkv_format", "bhsd"),
        ("attn_mask_type", "future"),
        ("window_size", 5),
        ("window_size", (-2, 0)),
        ("tp_size", 4),
        ("tp_group", "world"),
        ("get_rng_state_tracker", 1),
        ("attention_type", "other"),
        ("cp_group", "world"),
        ("cp_comm_type", "ring"),
        ("softmax_type", "sinks"),
    ],
)
def test_the_constructor_names_a_bad_argument(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        DotProductAttention(**{"num_attention_heads": 6, "kv_channels": 8, name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("fp8_output", True),
        ("num_splits", 4),
        ("score_mod", lambda graph, score, tensors: score),
        ("score_mod_bprop", lambda graph, grad, tensors: grad),
        ("score_mod_tensors", {"cap": torch.ones(())}),
        ("score_mod_bprop_tensors", {"cap": torch.ones(())}),
    ],
)
def test_refusals_name_the_argument(name, value):
    with pytest.raises(UnsupportedError, match=f"^{name} "):
        DotProductAttention(2, 8)(X, X, X, **{name: value})


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("query_layer", {"query_layer": None}),
        ("query_layer", {"query_layer": X[0]}),
        ("num_gqa_groups", {"key_layer": X[:, :, :1]}),
        ("value_layer", {"value_layer": X[..., :4]}),
        ("attention_mask", {"attn_mask_type": "padding"}),
        ("attention_mask", {"attn_mask_type": "arbitrary"}),
        ("attention_mask", {"attn_mask_type": "padding", "attention_mask": HIDDEN.long()}),
        ("attention_mask", {"attn_mask_type": "padding", "attention_mask": HIDDEN[..., :3]}),
        ("attn_mask_type", PACKED | OFFSETS | {"attn_mask_type": "causal"}),
        ("cu_seqlens_q", PACKED),
        ("cu_seqlens_kv", {"attn_mask_type": "padding", "cu_seqlens_q": cumulative([3, 3])}),
        ("cu_seqlens_q_padded", PACKED | OFFSETS | {"cu_seqlens_q_padded": cumulative([2, 6])}),
        ("cu_seqlens_q_padded", PACKED | OFFSETS | {"cu_seqlens_q_padded": cumulative([6, 6])}),
        (
            "pad_between_seqs",
            PACKED
            | OFFSETS
            | {"cu_seqlens_kv_padded": cumulative([4, 4]), "pad_between_seqs": False},
        ),
        ("core_attention_bias_type", {"core_attention_bias_type": "bias"}),
        ("core_attention_bias", {"core_attention_bias_type": "post_scale_bias"}),
        ("core_attention_bias", {"core_attention_bias": torch.zeros(1, 1, 4, 4)}),
        ("alibi_slopes", {"alibi_slopes": torch.ones(2)}),
        ("inference_params", {"attn_mask_type": "padding", "inference_params": object()}),
        ("qkv_layer", {"qkv_layer": torch.stack([X] * 3, 2)}),
        ("kv_layer", {"key_layer": None, "value_layer": None, "kv_layer": torch.stack([X] * 3, 2)}),
        ("qkv_interleave_dim", {"qkv_interleave_dim": -1}),
    ],
)
def test_forward_names_a_bad_argument(name, given):
    with pytest.raises((TypeError, ValueError), match=name):
        DotProductAttention(2, 8)(**{"query_layer": X, "key_layer": X, "value_layer": X} | given)


def test_hints_change_no_result():
    hints = {"fast_zero_fill": False, "bf16_backward": True, "pad_between_seqs": True}
    Case("thd", padding="gaps", more=hints).check()
    offsets = {"cu_seqlens_q_padded": cumulative([4, 7, 5]), "pad_between_seqs": False}
    Case("thd", more=offsets).check()


@pytest.mark.parametrize("softmax_type", ["vanilla", "off-by-one", "learnable"])
def test_it_loads_a_state_dict_of_transformer_engine(softmax_type):
    core = DotProductAttention(4, 8, tp_size=2, softmax_type=softmax_type)
    model = torch.nn.ModuleDict({"core_attention": core})
    weights = (
        {"core_attention.softmax_offset": torch.zeros(2)} if softmax_type == "learnable" else {}
    )
    assert_close(dict(model.state_dict()), weights, check_device=False)

    weights = {name: x + 3 for name, x in weights.items()}
    saved = weights | {"core_attention._extra_state": torch.empty(0, dtype=torch.uint8)}
    model.load_state_dict(saved, strict=True)
    assert_close(dict(model.state_dict()), weights, check_device=False)
    assert "core_attention._extra_state" in saved
    with pytest.raises(RuntimeError, match="Unexpected"):
        model.load_state_dict(saved | {"core_attention.weight": torch.ones(1)})


def kernels_of(module, x=X, **arguments):
    x = x.clone().requires_grad_()
    module(x, x, x, **arguments)  # Compiles.
    with torch.profiler.profile() as profile:
        module(x, x, x, **arguments).sum().backward()
    return set(kernels_in_profile(profile))


def backends_of(module, x=X):
    return {backend for backend, _ in kernels_of(module, x)}


@pytest.mark.filterwarnings("ignore::attnfuse_core.FallbackWarning")
@pytest.mark.parametrize("compiled", [False, True])
def test_the_switches_remove_backends(compiled, monkeypatch):
    torch._dynamo.reset()
    eager = DotProductAttention(2, 8)
    module = torch.compile(eager, backend="aot_eager", fullgraph=True) if compiled else eager
    assert (backends_of(module), backends_of(module, X.double())) == ({"cpu"}, {"sdpa"})
    monkeypatch.setenv("NVTE_FLASH_ATTN", "0")
    assert (backends_of(module), backends_of(module, X.double())) == ({"cpu"}, {"reference"})
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
    assert backends_of(module) == {"reference"}
    monkeypatch.setenv("NVTE_FLASH_ATTN", "1")
    assert backends_of(module) == {"cpu"}
    monkeypatch.delenv("NVTE_FUSED_ATTN")
    assert backends_of(module, X.double()) == {"sdpa"}


def test_switches_that_leave_nothing(monkeypatch):
    module = DotProductAttention(2, 8)
    monkeypatch.setenv("NVTE_UNFUSED_ATTN", "0")
    monkeypatch.setenv("NVTE_FLASH_ATTN_V2", "0")
    with pytest.raises(UnsupportedError, match="float64"):
        backends_of(module, X.double())
    for name in ("NVTE_FUSED_ATTN", "NVTE_FLASH_ATTN_V3", "NVTE_FLASH_ATTN_V4"):
        monkeypatch.setenv(name, "0")
    with pytest.raises(UnsupportedError, match="NVTE_UNFUSED_ATTN"):
        module(X, X, X)
    monkeypatch.setenv("NVTE_FLASH_ATTN", "off")
    with pytest.raises(ValueError, match="NVTE_FLASH_ATTN"):
        module(X, X, X)


def test_the_switch_for_flash_attentions_backward(monkeypatch):
    def uses_flash(**arguments):
        return any("flash backward" in kernel for _, kernel in kernels_of(module, **arguments))

    torch._dynamo.reset()
    module = torch.compile(DotProductAttention(2, 8), backend="aot_eager", fullgraph=True)
    assert not uses_flash()
    monkeypatch.setenv("NVTE_FUSED_ATTN_USE_FAv2_BWD", "1")
    assert uses_flash()
    assert not uses_flash(window_size=(1, 0))
    for mask_type in ("no_mask", "causal", "causal_bottom_right", "padding"):
        for cross in (False, True):
            Case(mask_type=mask_type, cross=cross).check()


def test_debug_says_why(monkeypatch, capsys):
    monkeypatch.setenv("NVTE_DEBUG", "1")
    monkeypatch.setenv("NVTE_DEBUG_LEVEL", "2")
    DotProductAttention(2, 8, name="core")(X, X, X)
    printed = capsys.readouterr().err
    assert "core runs on cpu" in printed and "cudnn refuses" in printed
