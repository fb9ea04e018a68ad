"""For --config=oldest_transformers."""

from importlib import metadata

import pytest
import torch
import transformers

import attnfuse
from attnfuse_hf import versions


def test_this_is_the_oldest_transformers_that_is_declared_and_accepted():
    wheels = [x for x in metadata.distributions() if x.name.startswith("attnfuse")]
    declared = {x for wheel in wheels for x in wheel.requires if x.startswith("transformers")}
    oldest = transformers.__version__.removesuffix(".0")
    assert declared == {"transformers", f'transformers>={oldest}; extra == "hf"'}
    assert versions.installed() == versions.OLDEST


def test_the_newer_keyword_for_a_cache_is_refused_and_not_dropped():
    attnfuse.register_transformers()
    sizes = {"hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
    model = transformers.LlamaModel(transformers.LlamaConfig(**sizes))
    model.set_attn_implementation("attnfuse")
    with pytest.raises(TypeError, match="past_key_values"):
        model(torch.tensor([[3]]), cache=attnfuse.hf.TransformersCache(model.config, 8))


def test_continuous_batching_is_refused():
    attnfuse.register_transformers()
    sizes = {"hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    model.set_attn_implementation("attnfuse")
    with pytest.raises(
        attnfuse.UnsupportedError, match=r"transformers 5\.27 does, and found 5\.14"
    ):
        model.generate_batch([[3]])
