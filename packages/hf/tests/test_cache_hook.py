"""The private method of transformers that makes the cache of `generate`."""

import torch
import transformers

from attnfuse_hf.torch_private import wrap_making_of_caches


def test_each_cache_that_generate_makes_is_seen_while_it_is_empty(monkeypatch):
    mixin, name, seen = transformers.GenerationMixin, "_prepare_cache_for_generation", []
    monkeypatch.setattr(mixin, name, getattr(mixin, name))
    wrap_making_of_caches(lambda model, _, cache: seen.append((model, cache.get_seq_length())))
    config = transformers.GPT2Config(n_embd=4, n_head=1, n_layer=1, vocab_size=8)
    model = transformers.GPT2LMHeadModel(config)
    for given in ({}, {"past_key_values": transformers.DynamicCache()}):
        model.generate(torch.tensor([[1, 2]]), max_new_tokens=2, **given)
    assert seen == [(model, 0)]
