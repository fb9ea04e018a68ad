"""`optimize` on transformers' models, against the same models as they were."""

import copy
import io
import subprocess
import sys
import weakref
from unittest import mock

import pytest
import torch
import transformers
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from attnfuse_hf import beams, forward, generation, growing
from attnfuse_ops.runtime import tally
from attnfuse_optimize import optimize, restore
from tests.hf import tiny
from tests.hf.pairs import CACHE, assert_close, left_padded, tokens

DETAILED = {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}


@pytest.fixture(autouse=True)
def _tiny_caches_grow_in_place_too(monkeypatch):
    monkeypatch.setattr(growing, "_LEAST_ELEMENTS", 1)
    monkeypatch.setattr(growing, "_SPARE_TOKENS", 2)


def twins(model_type, attention=None, **overrides):
    stock = tiny.build(model_type, attention, **overrides)
    optimize(model := copy.deepcopy(stock))
    return stock, model


def generate(model, inputs, count=12, **settings):
    torch.manual_seed(0)
    counts = {"min_new_tokens": count, "max_new_tokens": count}
    return model.generate(**inputs, **DETAILED | counts | settings)


def cache_of(result):
    return next(x for x in result.values() if isinstance(x, transformers.Cache))


def assert_same_generation(actual, expected):
    assert_close((actual.sequences, actual.logits), (expected.sequences, expected.logits))


def backends_in(function):
    calls = tally.start()
    try:
        function()
    finally:
        tally.stop(calls)
    return {kind.backend for kind in calls}


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize(
    "way",
    [{}, {"do_sample": True}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}],
    ids=lambda way: next(iter(way), "greedy"),
)
def test_generate_gives_the_same_tokens_and_cache(model_type, way):
    is_drafting = "prompt_lookup_num_tokens" in way
    inputs = {"input_ids": tokens(1, 4).repeat(1, 3)} if is_drafting else left_padded()
    expected, actual = (generate(model, inputs, **way) for model in twins(model_type))
    assert_same_generation(actual, expected)
    assert type(cache_of(actual)) is transformers.DynamicCache
    for ours, theirs in zip(cache_of(actual).layers, cache_of(expected).layers, strict=True):
        assert isinstance(ours, growing.GrowingLayer)
        assert ours.get_seq_length() == theirs.get_seq_length()
        assert_close((ours.keys[0], ours.values[0]), (theirs.keys[0], theirs.values[0]))


@pytest.mark.parametrize("model_type", ["bart", "t5"])
def test_beams_reorder_the_encoders_keys_once_and_read_one_copy(model_type):
    stock, model = twins(model_type)
    settings = {"num_beams": 3, "decoder_start_token_id": 1}
    expected = generate(stock, left_padded(), **settings)
    reorder = mock.patch.object(
        DynamicLayer, "reorder_cache", autospec=True, side_effect=DynamicLayer.reorder_cache
    )
    with reorder as reorders, mock.patch.object(beams, "attention", wraps=beams.attention) as spy:
        actual = generate(model, left_padded(), **settings)
    assert_same_generation(actual, expected)
    assert reorders.call_count == tiny.LAYERS
    assert [len(call.args[1]) for call in spy.call_args_list] == [2] * 11 * tiny.LAYERS

    caches = [cache_of(x).cross_attention_cache for x in (actual, expected)]
    for cache in caches:  # across sequences, which beam search never does
        cache.reorder_cache(torch.tensor([0, 3, 3, 1, 5, 2]))
    assert_close(*(cache.layers[1].values for cache in caches))


def step(layer, count, batch=2, dtype=torch.float32):
    generator = torch.Generator().manual_seed(layer.get_seq_length())
    new = torch.randn(2, batch, 2, count, 4, generator=generator, dtype=dtype)
    return [x.clone() for x in layer.update(*new)]


def pickled(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def overwrite(layer):
    layer.keys, layer.values = layer.keys.flip(0), layer.values[:, :, :, :]


def in_inference_mode(layer):
    with torch.inference_mode():
        step(layer, 30)


EDITS = {
    "crop": lambda layer: layer.crop(-2),
    "reorder": lambda layer: layer.reorder_cache(torch.tensor([1, 1])),
    "select": lambda layer: layer.batch_select_indices(torch.tensor([1, 0])),
    "reset": lambda layer: layer.reset(),
    "overwrite": overwrite,
    "inference_mode": in_inference_mode,
    "promote": lambda layer: step(layer, 1, dtype=torch.float64),
    "step_a_copy": lambda layer: copy.copy(layer).update(*torch.ones(2, 2, 2, 1, 4)),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("window", [None, 12])
@torch.no_grad()
def test_a_layer_acts_as_transformers_own(window, edit):
    kinds = (DynamicLayer, growing.GrowingLayer)
    if window:
        kinds = (DynamicSlidingWindowLayer, growing.GrowingWindowLayer)
    results = []
    for layer in (kind(sliding_window=window) for kind in kinds):
        seen = [step(layer, count) for count in (5, 1, 1)]
        EDITS[edit](layer)
        seen += [step(layer, count) for count in (1, 40, *[1] * 20)]
        results.append([seen, step(pickled(layer), 1), step(copy.deepcopy(layer), 1)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@torch.no_grad()
def test_a_layer_seldom_moves_and_a_window_gives_memory_back():
    layer, moves = growing.GrowingLayer(), 0
    step(layer, 800)
    for _ in range(200):
        before = layer.keys.data_ptr()
        step(layer, 1)
        moves += layer.keys.data_ptr() != before
    assert moves == 1
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        step(layer, 1, batch=1)
    layer = growing.GrowingWindowLayer(sliding_window=8)
    for count in (1, 800, 1):
        step(layer, count)
    assert layer.keys.untyped_storage().nbytes() < 2 * layer.keys.nbytes


def test_gradients_flow_through_a_cache_that_generate_made():
    gradients = []
    for model in twins("llama"):
        cache = cache_of(generate(model, {"input_ids": tokens(1, 5)}, 3))
        losses = [model(x, **{CACHE: cache}).logits.sum() for x in tokens(2, 1, 1)]
        sum(losses).backward()
        gradients.append([p.grad for p in model.parameters()])
    assert_close(*gradients)


def test_a_chosen_cache_and_other_models_are_left_alone():
    stock, model = twins("llama")
    given = transformers.DynamicCache(config=model.config)
    for result in (
        generate(stock, left_padded(), 2),
        generate(model, left_padded(), 2, cache_implementation="dynamic"),
        generate(model, left_padded(), 2, **{CACHE: given}),
    ):
        assert {type(layer) for layer in cache_of(result).layers} == {DynamicLayer}
    model.generation_config.cache_implementation = "static"
    assert "keeps the 'static' cache" in str(optimize(model))


def test_a_compiled_forward_generates_with_beams():
    stock, model = twins("bart")
    model.forward = torch.compile(model.forward, backend="eager", dynamic=True)
    settings = {"count": 3, "num_beams": 2, "decoder_start_token_id": 1}
    assert_same_generation(*(generate(x, left_padded(), **settings) for x in (model, stock)))


def test_restoring_gives_each_part_its_own_attention_back():
    model = tiny.build("clip", {"text_config": "eager", "vision_config": "sdpa"})
    configs = model.config, model.config.text_config, model.config.vision_config
    before = [copy.copy(vars(x)) for x in (*configs, model)]
    optimize(model)
    optimize(torch.nn.Sequential(model, model))
    assert {x._attn_implementation for x in configs} == {"attnfuse"}
    restore(model)
    assert [vars(x) for x in (*configs, model)] == before


def test_what_it_saves_is_what_it_saved(tmp_path):
    for name, model in zip(("stock", "ours"), twins("llava"), strict=True):
        model.save_pretrained(tmp_path / name)
    stock, ours = ({x.name: x.read_bytes() for x in y.iterdir()} for y in tmp_path.iterdir())
    assert stock == ours


LOAD = """
import sys, torch
model, prompt, expected = torch.load(sys.argv[1], weights_only=False)
result = model.generate(prompt, max_new_tokens=3, return_dict_in_generate=True)
assert torch.equal(result.sequences, expected)
assert "GrowingLayer" in repr(result.past_key_values)
"""


def test_a_pickle_runs_in_a_new_process(tmp_path):
    stock, model = twins("llama")
    expected = stock.generate(tokens(1, 5), max_new_tokens=3)
    torch.save((model, tokens(1, 5), expected), tmp_path / "model.pt")
    subprocess.run([sys.executable, "-c", LOAD, tmp_path / "model.pt"], check=True)


def test_the_model_is_freed_at_once():
    model = tiny.build("llama", None)
    optimize(model)
    assert generation.USES_OUR_LAYERS in vars(model)
    alive = weakref.ref(model)
    del model
    assert alive() is None


@pytest.mark.parametrize(
    ("attention", "overrides", "reason"),
    [
        ("flex_attention", {}, "'flex_attention' was chosen for it"),
        ("eager", {"output_attentions": True}, "its configuration asks for the weights"),
    ],
)
def test_it_says_why_it_left_a_model(attention, overrides, reason):
    model = tiny.build("llama", attention, **overrides)
    assert reason in optimize(model).left[0].text
    assert model.config._attn_implementation == attention


def test_layers_without_their_model_reach_us_through_sdpa():
    model = tiny.build("llama", "sdpa")
    optimize(model.model.layers)
    with mock.patch.object(forward, "attention") as hook:
        assert backends_in(lambda: model(tokens(1, 5))) == {"cpu"}
    assert not hook.called


def test_a_model_with_no_keys_to_cache_is_not_changed():
    assert optimize(tiny.build("mamba", None)).changed == []
