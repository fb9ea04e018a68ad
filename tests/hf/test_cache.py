"""`TransformersCache` in fewer bits, behind a window, and wherever it acts as `DynamicCache`."""

import io
from unittest import mock

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend

import attnfuse_core
from attnfuse_hf import TransformersCache
from attnfuse_hf.held import CacheView
from tests.hf.pairs import CACHE, assert_close, decoders, left_padded, pair, tokens
from tests.models import zoo

STEPS = [3, 40, 1, 1, 2, 20, *[1] * 20, 3]  # Long ones push out keys that they need.


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def in_steps(model, cache, steps=STEPS):
    """The logits of a padded batch's real tokens."""
    ids, mask = left_padded(sum(steps)).values()
    logits, end = [], 0
    for part in ids.split(steps, dim=1):
        end += part.shape[1]
        inputs = {"attention_mask": mask[:, :end].clone(), CACHE: cache}
        logits.append(model(part.clone(), **inputs).logits)
    return torch.cat(logits, dim=1)[mask.bool()]


def never_copied():
    return mock.patch.object(
        CacheView, "full_length", side_effect=AssertionError("the cache was copied")
    )


def held_bytes(layer):
    return sum(x.nbytes for x in layer.held.buffers())


class Rounding(transformers.DynamicCache):
    """transformers' own cache, of keys and values that have been through a narrower dtype."""

    def __init__(self, storage):
        super().__init__()
        self.storage, self.centers = storage, {}

    def update(self, keys, values, layer, *args, **kwargs):
        rounded = self.rounded(keys)
        if self.storage.itemsize == 1:
            samples = keys[:, :, [min(n, keys.shape[2] - 1) for n in (1, 2, 3)]]
            center = self.centers.setdefault(layer, samples.median(2, keepdim=True).values)
            is_near = 2 * (keys - center).abs().amax(3, True) < keys.abs().amax(3, True)
            rounded = (self.rounded(keys - center) + center).where(is_near, rounded)
        return super().update(rounded, self.rounded(values), layer, *args, **kwargs)

    def rounded(self, x):
        if self.storage.itemsize == 2:
            return x.to(self.storage).float()
        largest = 127 if self.storage == torch.int8 else 448
        scale = (x.abs().amax(dim=-1, keepdim=True) / largest).clamp(min=1e-30)
        scaled = (x / scale).round() if self.storage == torch.int8 else x / scale
        return scaled.to(self.storage).float() * scale


@pytest.mark.parametrize("storage", [torch.int8, torch.float8_e4m3fn, torch.bfloat16], ids=str)
def test_storage(storage):
    eager, ours = decoders("llama")
    expected, cache = in_steps(eager, Rounding(storage)), TransformersCache(ours.config, 99)
    assert (in_steps(ours, cache) - expected).abs().max() > 1e-3
    with never_copied():
        cache = TransformersCache(ours.config, 99, storage=storage)
        assert_close(in_steps(ours, cache), expected)
    assert cache.layers[0].held.keys.dtype == storage
    assert_close(in_steps(eager, TransformersCache(ours.config, 99, storage=storage)), expected)


@pytest.mark.parametrize("max_rollback", [0, 2, 24])
@pytest.mark.parametrize("name", ["mistral", "gemma2", "gpt_oss"])
def test_a_window_is_read_in_place(name, max_rollback):
    eager, ours = decoders(name)
    cache = TransformersCache(ours.config, sum(STEPS), max_rollback=max_rollback)
    with never_copied():
        assert_close(in_steps(ours, cache), in_steps(eager, transformers.DynamicCache()))
    assert cache.layers[0].held.dropped.min() > 0


@pytest.mark.parametrize("theirs", ["eager", "sdpa"])
def test_a_window_under_their_attention(theirs):
    model, _ = pair("mistral", theirs, transformers.AutoModelForCausalLM)
    cache = TransformersCache(model.config, 99, max_rollback=2)
    assert_close(in_steps(model, cache), in_steps(model, transformers.DynamicCache()))


def test_a_model_that_works_on_its_keys():
    eager, ours = decoders("deepseek_v3")
    cache = TransformersCache(ours.config, 99, storage=torch.int8)
    assert_close(in_steps(ours, cache), in_steps(eager, Rounding(torch.int8)))


def test_a_sliding_layer_does_not_grow_with_max_len():
    _, ours = decoders("gemma2")
    short, long = (TransformersCache(ours.config, n) for n in (200, 20_000))
    for cache in (short, long):
        ours(tokens(1, 3), **{CACHE: cache})
    assert held_bytes(long.layers[0]) == held_bytes(short.layers[0])
    assert held_bytes(long.layers[1]) > 99 * held_bytes(short.layers[1])


def test_a_layer_that_looks_past_its_window_is_refused():
    _, ours = decoders("llama")
    config = transformers.MistralConfig(num_hidden_layers=1, sliding_window=4)
    with pytest.raises(attnfuse_core.UnsupportedError, match="sliding_window of 4"):
        ours(tokens(1, 3), **{CACHE: TransformersCache(config, 99)})


def test_crop_goes_back_as_far_as_max_rollback():
    eager, ours = decoders("gemma2", layer_types=["full_attention", "sliding_attention"])
    text, cache = tokens(1, 90), TransformersCache(ours.config, 99, max_rollback=20)
    ours(text, **{CACHE: cache})
    with pytest.raises(ValueError, match=r"dropped.*max_rollback=20"):
        cache.crop(-60)
    assert [cache.get_seq_length(layer) for layer in range(2)] == [90, 90]
    cache.crop(-20)
    assert_close(ours(text[:, 70:], **{CACHE: cache}).logits, eager(text).logits[:, 70:])


@pytest.mark.parametrize("search", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 4}], ids=str)
def test_searches_behind_a_window(search):
    eager, ours = decoders("gemma2")
    prompt, settings = tokens(1, 10).repeat(1, 4), {"max_new_tokens": 20, "min_new_tokens": 20}
    cache = TransformersCache(ours.config, 99, max_rollback=4)
    actual = ours.generate(prompt, **settings, **search, **{CACHE: cache})
    assert actual.tolist() == eager.generate(prompt, **settings, **search).tolist()


@pytest.mark.parametrize("length", [2, 50])
@pytest.mark.parametrize("max_rollback", [0, 99])
def test_it_iterates_and_changes_its_batch_as_theirs(length, max_rollback):
    eager, ours = decoders("gemma2")
    cache = TransformersCache(ours.config, 99, max_rollback=max_rollback)
    theirs = transformers.DynamicCache(config=eager.config)
    assert_close(list(cache), list(theirs))
    ours(tokens(3, length), **{CACHE: cache})
    eager(tokens(3, length), **{CACHE: theirs})
    assert_close(list(cache), list(theirs))
    for indices in ([2, 0, 0, 1], [True, False, False, True]):
        for each in (cache, theirs):
            each.batch_select_indices(torch.tensor(indices))
        assert_close(list(cache), list(theirs))


def test_another_batch_size_after_a_reset():
    eager, ours = decoders("gemma2")
    cache = TransformersCache(ours.config, 99)
    for batch, moves in ((2, True), (2, False), (3, True), (1, True)):
        before = getattr(cache.layers[0], "held", None)
        text = tokens(batch, 9)
        assert_close(ours(text, **{CACHE: cache}).logits, eager(text).logits)
        assert (cache.layers[0].held is not before) == moves
        with pytest.raises(ValueError, match=f"holds {batch} sequences, got a batch of 4"):
            ours(tokens(4, 1), **{CACHE: cache})
        cache.reset()


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_saved_prefix_is_about_as_small_as_theirs(name):
    eager, ours = decoders(name, head_dim=256, sliding_window=128 if name == "gemma2" else None)
    text, files = tokens(1, 15), [io.BytesIO(), io.BytesIO()]
    caches = TransformersCache(ours.config, 2048), transformers.DynamicCache(config=ours.config)
    for cache, file in zip(caches, files, strict=True):
        ours(text[:, :12], **{CACHE: cache})
        torch.save(cache, file)
    assert files[0].tell() < 1.2 * files[1].tell()
    loaded = torch.load(io.BytesIO(files[0].getvalue()), weights_only=False)
    assert_close(ours(text[:, 12:], **{CACHE: loaded}).logits, eager(text).logits[:, 12:])


@pytest.mark.sweep(each=[], always=lambda attention, storage: attention == "attnfuse" and storage)
@pytest.mark.parametrize(
    ("attention", "storage"),
    [("attnfuse", torch.int8), ("attnfuse", None), ("eager", None)],
    ids=str,
)
def test_three_graphs_serve_any_length(attention, storage):
    torch._dynamo.reset()
    model = decoders("gemma2")[attention == "attnfuse"]
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    parts = [x.clone() for x in tokens(2, 71).split([8, 3, *[1] * 60], dim=1)]
    logits = []
    for run in (compiled, model):
        cache = TransformersCache(model.config, 99, storage=storage, max_rollback=0)
        logits.append([run(part, **{CACHE: cache}).logits for part in parts])
    assert_close(*logits)
    assert counter.frame_count <= 3


@pytest.mark.parametrize("max_rollback", [-1, 1.0, True])
def test_a_bad_max_rollback(max_rollback):
    with pytest.raises(ValueError, match="max_rollback must be an int of 0 or more"):
        TransformersCache(transformers.LlamaConfig(), 8, max_rollback=max_rollback)


def drafting(kind, name, count):
    """An assistant with the model's own weights is always right, so its drafts get longer."""
    if kind == "lookup":
        return {"prompt_lookup_num_tokens": count}
    assistant = decoders(name, **{"intermediate_size": 16} if kind == "wrong" else {})[0]
    assistant.generation_config.update(
        num_assistant_tokens=count,
        num_assistant_tokens_schedule="heuristic_transient",
        assistant_confidence_threshold=0.0,
    )
    return {"assistant_model": assistant}


@pytest.mark.parametrize(
    ("name", "kind", "count", "max_rollback"),
    [
        ("llama", "lookup", 10, 64),
        ("gemma2", "lookup", 100, 64),
        ("mistral", "lookup", 40, 0),
        ("gemma2", "wrong", 40, 0),
        ("gemma2", "right", 2, 0),
    ],
)
@pytest.mark.parametrize("reused", [False, True])
def test_drafts_may_pass_max_len_and_max_rollback(name, kind, count, max_rollback, reused):
    eager, ours = decoders(name)
    new = 45 if kind == "wrong" and not reused else 12
    prompt = torch.cat([torch.arange(3, zoo.VOCAB)[None], tokens(1, 110).repeat(1, 2)], dim=1)
    settings = {"max_new_tokens": new, "min_new_tokens": new}
    cache = TransformersCache(ours.config, prompt.shape[1] + new - 1, max_rollback=max_rollback)
    if reused:
        ours(prompt[:, :9], **{CACHE: cache})
        cache.reset()
    drafts = drafting(kind, "llama" if kind == "wrong" else name, count)
    with never_copied():
        actual = ours.generate(prompt, **settings, **drafts, **{CACHE: cache})
    assert actual.tolist() == eager.generate(prompt, **settings).tolist()


def test_a_draft_that_outgrows_the_prompt_and_every_earlier_one():
    eager, ours = decoders("gemma2")
    text, cache = tokens(1, 700), TransformersCache(ours.config, 600, max_rollback=0)
    cache.activate_past_recording()
    expected, start = eager(text).logits, 0
    for count, kept in ((3, 3), (150, 100), (290, 290), (307, 1), (2, 2)):
        logits = ours(text[:, start : start + count], **{CACHE: cache}).logits
        assert_close(logits, expected[:, start : start + count])
        cache.crop(kept - count)
        start += kept
    assert cache.layers[0].held.dropped > 0


def test_drafts_leave_max_len_a_limit_and_a_window_small():
    _, ours = decoders("gemma2")
    prompt, cache = tokens(1, 100).repeat(1, 9), TransformersCache(ours.config, 910)
    with pytest.raises(ValueError, match="the cache is full: a sequence may hold 910 tokens"):
        ours.generate(
            prompt,
            max_new_tokens=20,
            min_new_tokens=20,
            prompt_lookup_num_tokens=9,
            **{CACHE: cache},
        )
    assert held_bytes(cache.layers[0]) < held_bytes(cache.layers[1]) / 2
