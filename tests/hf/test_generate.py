"""`generate` with our attention and our cache, against transformers' own of both."""

import copy

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend

import attnfuse_core
import attnfuse_ops
from attnfuse_hf import TransformersCache
from tests.hf.pairs import (
    CACHE,
    DECODERS,
    T5,
    assert_close,
    decoders,
    left_padded,
    no_square_mask,
    pair,
    tokens,
)

SETTINGS = {
    "max_new_tokens": 10,
    "min_new_tokens": 10,
    "do_sample": False,
    "output_logits": True,
    "return_dict_in_generate": True,
}
CACHES = {
    "default": lambda config: None,
    "static": lambda config: transformers.StaticCache(config, 40),
    "ours": lambda config: TransformersCache(config, 40),
}


def generate(model, inputs, cache=None, **settings):
    cached = {} if cache is None else {CACHE: cache}
    result = model.generate(**inputs, **cached, **SETTINGS, **settings)
    return result.sequences, result.logits


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("name", [*DECODERS, "deepseek_v3"])
@pytest.mark.parametrize(
    "inputs", [left_padded(), {"input_ids": tokens(1, 3)}], ids=["left", "one"]
)
def test_greedy(name, cache, inputs):
    eager, ours = decoders(name)
    assert_close(generate(ours, inputs, CACHES[cache](ours.config)), generate(eager, inputs))


@pytest.mark.parametrize("cache", ["default", "ours"])
@pytest.mark.parametrize("name", DECODERS)
def test_beam_search(name, cache):
    eager, ours = decoders(name)
    with no_square_mask():
        actual = generate(ours, left_padded(), CACHES[cache](ours.config), num_beams=3)
    assert_close(actual, generate(eager, left_padded(), num_beams=3))


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_assisted_decoding(name, monkeypatch):
    eager, ours = decoders(name)
    draft = decoders("llama", intermediate_size=16)[1]
    inputs, cache, dropped = {"input_ids": tokens(1, 9)}, TransformersCache(ours.config, 64), []
    rollback = attnfuse_ops.KVCache.rollback
    monkeypatch.setattr(
        attnfuse_ops.KVCache, "rollback", lambda self, n: (dropped.append(n), rollback(self, n))
    )
    assert_close(generate(ours, inputs, cache, assistant_model=draft), generate(eager, inputs))
    assert any(dropped)


@pytest.mark.parametrize("name", ["bart", T5])
def test_an_encoder_decoder(name):
    eager, ours = pair(name, kind=transformers.AutoModelForSeq2SeqLM, decoder_start_token_id=1)
    expected = generate(eager, left_padded())
    assert_close(generate(ours, left_padded()), expected)
    caches = TransformersCache(ours.config, 16), transformers.DynamicCache()
    assert_close(generate(ours, left_padded(), transformers.EncoderDecoderCache(*caches)), expected)


def test_our_cache_under_their_attention():
    eager, _ = decoders("gemma2")
    actual = generate(eager, left_padded(), TransformersCache(eager.config, 40))
    assert_close(actual, generate(eager, left_padded()))


def test_a_prompt_is_copied_and_continued_and_the_cache_reused():
    eager, ours = decoders("mistral")
    inputs, cache = {"input_ids": tokens(1, 9).repeat(2, 1)}, TransformersCache(ours.config, 40)
    expected = generate(eager, inputs)
    with torch.no_grad():
        ours(inputs["input_ids"][:1, :5], **{CACHE: cache})
    cache.batch_repeat_interleave(2)
    assert_close(generate(ours, inputs, copy.deepcopy(cache)), expected)
    assert cache.get_seq_length() == 5
    cache.reset()
    assert_close(generate(ours, inputs, cache), expected)
    alone = {"input_ids": tokens(1, 30)}
    with pytest.raises(ValueError, match="holds 2 sequences, got a batch of 1"):
        generate(ours, alone, cache)
    cache.reset()
    assert_close(generate(ours, alone, cache), generate(eager, alone))


@pytest.mark.parametrize("max_len", [5, 12])
def test_a_full_cache_raises(max_len):
    _, ours = decoders("llama")
    with pytest.raises(ValueError, match="the cache is full"):
        generate(ours, left_padded(), TransformersCache(ours.config, max_len))


def test_other_kinds_of_layer_are_refused():
    with pytest.raises(attnfuse_core.UnsupportedError, match="linear_attention"):
        TransformersCache(transformers.AutoConfig.for_model("qwen3_next"), 8)


def test_under_autocast():
    _, ours = decoders("llama")
    with torch.autocast("cpu", torch.bfloat16):
        actual = generate(ours, left_padded(), TransformersCache(ours.config, 40))
        assert_close(actual, generate(ours, left_padded()))


def test_generate_compiles_one_step():
    torch._dynamo.reset()
    eager, ours = decoders("gemma2")
    counter = CompileCounterWithBackend("aot_eager")
    # `generate` copies its configuration, but not a function in it.
    config = transformers.CompileConfig(fullgraph=True, backend=lambda *x: counter(*x), mode=None)
    config._compile_all_devices = True
    for _ in range(2):
        cache = TransformersCache(ours.config, 40)
        actual = generate(ours, left_padded(), cache, compile_config=config)
        assert_close(actual, generate(eager, left_padded()))
    assert counter.frame_count == 1


@torch.no_grad()
def test_a_compiled_prefill_chunk_and_steps_make_three_graphs():
    torch._dynamo.reset()
    eager, ours = decoders("mistral")
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(ours, backend=counter, fullgraph=True)
    text, cache = tokens(2, 31), TransformersCache(ours.config, 40)
    parts = [x.clone() for x in text.split([8, 3, *[1] * 20], dim=1)]
    logits = [compiled(part, **{CACHE: cache}).logits for part in parts]
    assert_close(torch.cat(logits, dim=1), eager(text).logits)
    assert counter.frame_count <= 3
