"""`DotProductAttention` computes what TransformerEngine documents."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.testing import assert_close

from attnfuse_te import DotProductAttention
from packages.te.tests.te_cases import FORMATS_AND_MASKS, MASK_TYPES, Case, one_sequence

PADDING_TYPES = [name for name in MASK_TYPES if "padding" in name]


@pytest.mark.parametrize("cross", [False, True])
@pytest.mark.parametrize(("qkv_format", "mask_type"), FORMATS_AND_MASKS)
def test_formats_and_mask_types(qkv_format, mask_type, cross):
    Case(qkv_format, mask_type, cross=cross).check()


@pytest.mark.parametrize("cross", [False, True])
@pytest.mark.parametrize("mask_type", PADDING_TYPES)
@pytest.mark.parametrize(
    ("qkv_format", "padding"),
    [("thd", "gaps")]
    + [(f, p) for f in ("sbhd", "bshd") for p in ("left", "right", "holes", "lengths")],
)
def test_positions_count_real_tokens(qkv_format, padding, mask_type, cross):
    window = (2, 0) if "causal" in mask_type else (2, 1)
    Case(qkv_format, mask_type, padding, cross, window, bias_type="alibi").check()


@pytest.mark.parametrize("bottom_right", [None, False, True])
@pytest.mark.parametrize("mask_type", MASK_TYPES)
def test_only_types_that_are_not_causal_let_the_diagonal_move(mask_type, bottom_right):
    Case("sbhd", mask_type, window=(3, 0), bottom_right=bottom_right, bias_type="alibi").check()


@pytest.mark.parametrize("window", [(0, 0), (2, -1), (-1, 2), (50, 50)])
def test_windows(window):
    Case(mask_type="no_mask", window=window).check()


@pytest.mark.parametrize("mask_type", ["causal", "padding_causal_bottom_right"])
@pytest.mark.parametrize("shape", ["bhqk", "1hqk", "b1qk", "11qk", "111k"])
@pytest.mark.parametrize("bias_type", ["pre_scale_bias", "post_scale_bias"])
def test_biases(bias_type, shape, mask_type):
    Case("sbhd", mask_type, "holes", bias_type=bias_type, bias_shape=shape, scale=0.4).check()


@pytest.mark.parametrize("shape", ["h", "bh"])
def test_given_slopes(shape):
    Case(bias_type="alibi", bias_shape=shape).check()


@pytest.mark.parametrize("qkv_format", ["sbhd", "thd"])
@pytest.mark.parametrize("softmax_type", ["off-by-one", "learnable"])
def test_softmax_types(softmax_type, qkv_format):
    Case(qkv_format, softmax_type=softmax_type).check()


@pytest.mark.filterwarnings("ignore::attnfuse_core.FallbackWarning")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_dtypes(dtype):
    Case(
        bias_type="pre_scale_bias", bias_shape="1hqk", softmax_type="learnable", dtype=dtype
    ).check()


def test_checkpointing():
    more = {"checkpoint_core_attention": True}
    Case(
        bias_type="post_scale_bias", bias_shape="1hqk", softmax_type="learnable", more=more
    ).check()


@pytest.mark.parametrize(
    ("mask_type", "settings"),
    [
        ("no_mask", {}),
        ("causal", {"is_causal": True}),
        ("causal_bottom_right", {"attn_mask": causal_lower_right(5, 9)}),
        ("arbitrary", {"attn_mask": torch.arange(9)[None] % 3 > 0}),
    ],
)
def test_against_sdpa(mask_type, settings):
    q, k, v = torch.randn(5, 2, 4, 16), torch.randn(9, 2, 2, 16), torch.randn(9, 2, 2, 16)
    hidden = (torch.arange(9) % 3 == 0).expand(1, 1, 5, 9)  # Read by "arbitrary" alone.
    out = DotProductAttention(4, 16, 2)(q, k, v, hidden, attn_mask_type=mask_type)
    bhsd = (x.permute(1, 2, 0, 3) for x in (q, k, v))
    expected = F.scaled_dot_product_attention(*bhsd, **settings, enable_gqa=True)
    assert_close(out, expected.permute(2, 0, 1, 3).flatten(2))


@pytest.mark.parametrize("spelling", ["padding,causal", "causal,padding", "causal_padding"])
def test_spellings(spelling):
    assert DotProductAttention(2, 8, attn_mask_type=spelling).attn_mask_type == "padding_causal"
    Case(more={"attn_mask_type": spelling}).check()


def test_the_mask_type_overrules_the_window():
    with pytest.warns(UserWarning, match="window_size"):
        Case(mask_type="causal", window=(2, 3)).check()
    with pytest.warns(UserWarning, match="window_size"):
        Case(mask_type="no_mask", more={"window_size": (-1, 0)}).check()


@pytest.mark.parametrize("dim", [-3, -2])
@pytest.mark.parametrize("name", ["qkv_layer", "kv_layer"])
def test_declared_packing(name, dim):
    qkv = torch.randn(3, 6, 4, 8, requires_grad=True)
    q, k, v = qkv[:, :, None]
    given = {"query_layer": q} if name == "kv_layer" else {}
    packed = torch.stack([k, v] if given else [q, k, v], dim)
    out = DotProductAttention(4, 8)(**given, **{name: packed}, qkv_interleave_dim=dim)[:, 0]
    expected = one_sequence(*qkv, "causal")[0].float()
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(x.square().sum(), qkv) for x in (out, expected)))


@pytest.mark.parametrize("gain", [0.0, 1e-3, 1.0, 1000.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_max_logit_at_any_size(gain, dtype):
    q, k, v = torch.randn(3, 300, 1, 4, 16).to(dtype)
    q = q * gain
    _, largest = DotProductAttention(4, 16, return_max_logit=True)(q, k, v)
    expected = one_sequence(q[:, 0], k[:, 0], v[:, 0], "causal")[1].amax(dim=(1, 2))
    ties = torch.tensor(300).log().item() / 2**16
    assert_close(largest.double(), expected, atol=ties * 1.01, rtol=4 * torch.finfo(dtype).eps)


def test_max_logit_holds_no_square_of_scores():
    q = torch.randn(2048, 1, 1, 8)
    with torch.profiler.profile(profile_memory=True) as profile:
        DotProductAttention(1, 8, return_max_logit=True)(q, q, q)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 2048**2 / 4


@pytest.mark.filterwarnings("ignore::attnfuse_core.FallbackWarning")
@pytest.mark.parametrize(("compiler", "fused"), [(None, "1"), (None, "0"), ("aot_eager", "1")])
def test_score_mod_indexes_the_tensors_as_given(compiler, fused, monkeypatch):
    monkeypatch.setenv("NVTE_FUSED_ATTN", fused)
    case = Case(bias_type="post_scale_bias", bias_shape="bhqk")
    case.more = {
        "core_attention_bias_type": "no_bias",
        "core_attention_bias": None,
        "score_mod": lambda score, b, h, i, j: score + case.bias[b, h, i, j],
    }
    case.check(compiler)


@pytest.mark.filterwarnings("ignore::attnfuse_core.FallbackWarning")
def test_fp8_inputs():
    q, k, v = torch.randn(3, 1, 6, 2, 16).to(torch.float8_e4m3fn)
    hidden = (torch.arange(6) < 2).view(1, 1, 1, 6)
    module = DotProductAttention(2, 16, qkv_format="bshd", attn_mask_type="padding_causal")
    out = module(q, k, v, hidden, descale=(0.5, 2.0, 0.25))
    real = (x.float()[0, 2:] * scale for x, scale in ((q, 0.5), (k, 2.0), (v, 0.25)))
    expected = F.pad(one_sequence(*real, "causal")[0], (0, 0, 2, 0))
    assert_close(out[0], expected.bfloat16(), atol=5e-3, rtol=2e-2)
