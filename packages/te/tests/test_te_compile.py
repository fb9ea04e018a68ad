"""`DotProductAttention` trains in one graph."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.testing import assert_close

from attnfuse_te import DotProductAttention
from packages.te.tests.te_cases import FORMATS_AND_MASKS, Case

BUSY = {"window": (3, 0), "softmax_type": "learnable"}
CASES = {
    "bias": {"bias_type": "pre_scale_bias", "bias_shape": "1hqk", "padding": "holes"},
    "alibi": {"bias_type": "alibi", "cross": False},
    "lengths": {"padding": "lengths"},
    "gaps": {"qkv_format": "thd", "padding": "gaps"},
    "checkpoint": {"more": {"checkpoint_core_attention": True}},
}


@pytest.mark.sweep
@pytest.mark.parametrize(("qkv_format", "mask_type"), FORMATS_AND_MASKS)
def test_every_format_and_mask_type(qkv_format, mask_type):
    Case(qkv_format, mask_type).check("aot_eager")


@pytest.mark.parametrize("name", CASES)
def test_variants(name):
    Case(**BUSY, **CASES[name]).check("aot_eager")


@pytest.mark.sweep(each=[])
@pytest.mark.parametrize("name", ["alibi", "gaps"])
def test_inductor(name):
    Case(**BUSY, **CASES[name]).check("inductor")


def test_new_padding_lengths_and_other_variables_share_a_graph(monkeypatch):
    torch._dynamo.reset()
    module, counter = DotProductAttention(2, 8, attn_mask_type="padding_causal"), CompileCounter()
    compiled = torch.compile(module, backend=counter, fullgraph=True, dynamic=True)
    for length in (5, 9, 30):
        monkeypatch.setenv(f"UNRELATED_{length}", "1")
        q, k, v = (torch.randn(length, 3, 2, 8) for _ in "qkv")
        settings = {"core_attention_bias_type": "alibi"}
        hidden = torch.rand(3, 1, 1, length) < 0.3
        assert_close(compiled(q, k, v, hidden, **settings), module(q, k, v, hidden, **settings))
    assert counter.frame_count == 1


def test_export():
    module = DotProductAttention(2, 8, attn_mask_type="padding", softmax_type="learnable")
    first, second = [(torch.randn(5, 3, 3, 2, 8), torch.rand(3, 1, 1, 5) < 0.3) for _ in range(2)]
    first, second = ({"qkv_layer": x, "attention_mask": mask} for x, mask in (first, second))
    assert_close(torch.export.export(module, (), first).module()(**second), module(**second))
