"""transformers 4.57's ModernBERT, which subclasses flash-attn's `RotaryEmbedding`."""

import importlib
from unittest import mock

import torch
import transformers
from torch.testing import assert_close

import attnfuse_flash
from attnfuse_ops import kernels_in_profile


def test_it_imports_and_trains_as_its_eager_attention_does():
    """transformers also asks for a GPU, which is the one thing that this pretends."""
    assert transformers.__version__.startswith("4.57.")
    attnfuse_flash.stand_in()
    importlib.import_module("transformers.modeling_utils")
    with mock.patch.object(transformers.utils, "is_flash_attn_2_available", lambda: True):
        bert = importlib.import_module("transformers.models.modernbert.modeling_modernbert")
    assert bert.RotaryEmbedding is attnfuse_flash.layers.rotary.RotaryEmbedding

    def results(implementation):
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        config = transformers.ModernBertConfig(
            **sizes, num_hidden_layers=2, vocab_size=50, pad_token_id=0, local_attention=6
        )
        config.update({"reference_compile": False, "initializer_range": 0.3})
        torch.manual_seed(0)
        with mock.patch.object(
            bert.ModernBertModel,
            "_check_and_adjust_attn_implementation",
            lambda *_, **__: implementation,
        ):
            model = bert.ModernBertModel(config)
        tokens, mask = torch.randint(1, 50, (2, 12)), torch.arange(12) < torch.tensor([[12], [9]])
        out = model(tokens, mask.long()).last_hidden_state[mask]
        weights = [layer.attn.Wqkv.weight for layer in model.layers]
        return out, *torch.autograd.grad(out, weights, torch.randn(out.shape))

    with torch.profiler.profile() as profile:
        actual = results("flash_attention_2")
    assert sum(kernels_in_profile(profile).values()) == 4
    for x, y in zip(actual, results("eager"), strict=True):  # It attends in bfloat16.
        assert_close(x, y, rtol=0, atol=0.02 * y.abs().max().item())
