"""The reference against attention that transformers wrote."""

from types import SimpleNamespace

import torch
from transformers.masking_utils import eager_mask, sliding_window_causal_mask_function
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.gpt_oss import modeling_gpt_oss

import attnfuse_ops

LENGTH, WINDOW = 19, 6


def compare(eager_attention, theirs, ours, sinks=None):
    torch.manual_seed(0)
    q, k, v = (3 * torch.randn(2, heads, LENGTH, 8, requires_grad=True) for heads in (4, 2, 2))
    window = sliding_window_causal_mask_function(WINDOW)
    mask = eager_mask(batch_size=2, q_length=LENGTH, kv_length=LENGTH, mask_function=window)
    module = SimpleNamespace(num_key_value_groups=2, training=False, sinks=sinks)

    expected, _ = eager_attention(module, q, k, v, mask, scaling=0.3, **theirs)
    actual = attnfuse_ops.attention(
        q, k, v, scale=0.3, causal=True, window=(WINDOW - 1, 0), backend="reference", **ours
    ).transpose(1, 2)
    inputs, upstream = [x for x in (q, k, v, sinks) if x is not None], torch.randn_like(actual)
    results = [(out, torch.autograd.grad(out, inputs, upstream)) for out in (actual, expected)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_gemma2_cap_and_window():
    compare(modeling_gemma2.eager_attention_forward, {"softcap": 2.0}, {"softcap": 2.0})


def test_gpt_oss_sinks():
    sinks = torch.tensor([-3.0, 0.0, 8.0, 20.0], requires_grad=True)
    compare(modeling_gpt_oss.eager_attention_forward, {}, {"sinks": sinks}, sinks)
