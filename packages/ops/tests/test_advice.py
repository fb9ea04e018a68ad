"""A call that was written for another library fails with an error that names the fix."""

import inspect
import re

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from attnfuse_ops import attention, attention_weights, explain
from attnfuse_ops.calls import keywords

Q, K = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 5, 8)
CALLS = {
    "attention": lambda **given: attention(Q, K, K, **given),
    "explain": lambda **given: explain(Q, K, K, **given),
    "attention_weights": lambda **given: attention_weights(Q, K, **given),
}


@pytest.mark.parametrize("function", CALLS)
@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ({"is_causal": True}, "'is_causal'. For is_causal, pass causal=True"),
        ({"attn_mask": None, "enable_gqa": True}, "as bias=. For enable_gqa, leave it out"),
        ({"softmax_scale": 1.0}, 'pass scale=. If the tensors were for flash-attn, pass layout="b'),
        ({"colour": 1}, r"'colour'\.$"),
        ({"unknown": 1}, r"'unknown'\.$"),
    ],
)
def test_a_foreign_keyword_points_to_ours(function, given, advice):
    CALLS[function]()  # A warm call checks too.
    with pytest.raises(TypeError, match=rf"^{function}\(\) got an unexpected keyword .*{advice}"):
        CALLS[function](**given)


@pytest.mark.parametrize("function", CALLS)
@pytest.mark.parametrize(
    ("name", "dtype", "advice"),
    [
        ("mask", torch.float32, "as bias="),
        ("mask", torch.bfloat16, "as bias="),
        ("mask", torch.int64, r"mask.bool\(\)"),
        ("bias", torch.bool, "as mask="),
    ],
)
def test_a_mask_or_a_bias_of_the_wrong_dtype(function, name, dtype, advice):
    with pytest.raises(TypeError, match=f"{name} must have dtype .*{advice}"):
        CALLS[function](**{name: torch.ones(3, 5, dtype=dtype)})


def test_the_advice_names_only_keywords_that_exist():
    ours = inspect.signature(attention).parameters.keys()
    advice = keywords._FROM_SDPA | keywords._FROM_FLASH_ATTN
    assert not advice.keys() & ours
    assert set(re.findall(r"(\w+)=", " ".join(advice.values()))) <= ours


def test_the_advice_for_is_causal_gives_sdpas_result():
    out = attention(Q, K, K, causal=True, align="top_left")
    torch.testing.assert_close(out, sdpa(Q, K, K, is_causal=True))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_code_traces_a_good_call_and_advises_on_a_bad_one(fullgraph):
    torch.compiler.reset()
    compiled = torch.compile(attention, backend="aot_eager", fullgraph=fullgraph)
    torch.testing.assert_close(compiled(Q, K, K, causal=True), attention(Q, K, K, causal=True))
    with pytest.raises(Exception, match="For is_causal, pass causal=True"):
        compiled(Q, K, K, is_causal=True)
    with pytest.raises(Exception, match="as bias="):
        compiled(Q, K, K, mask=torch.zeros(3, 5))
