"""Every model type at a tiny size, padded, through forward and `generate`, against eager."""

import inspect
from unittest import mock

import huggingface_hub
import pytest
import torch

import attnfuse_core
from attnfuse_hf import forward
from tests.hf import tiny
from tests.hf.answers import expectations, generated, outputs
from tests.hf.pairs import assert_close

# These always run, and may not be skipped.
UNUSUAL = {
    "gemma4_text",  # slices its mask
    "doge",  # computes with it
    "nemotron_asr_streaming_encoder",  # takes it for booleans
    "deepseek_v32",  # chooses keys by index
}
# They load, and raise in a call. None of them supports sdpa.
SINKS_FOR_EACH_TOKEN = {"inkling2_text", "inkling2_loop_text"}
WAYS = {"default": {}, "static": {"cache_implementation": "static"}}


def baseline(model_type):
    """Eager attention's results, or sdpa's for a model whose eager attention gives NaN."""
    for attention in ("eager", "sdpa"):
        inputs, expected = expectations(tiny.build(model_type, attention), WAYS)
        if not any(x.isnan().any() for x in expected["forward"]):
            return inputs, expected
    raise tiny.NotBuildable("it gives NaN")


def or_skip(function, model_type, *args):
    try:
        return function(model_type, *args)
    except Exception as error:
        if model_type in UNUSUAL:
            raise
        pytest.skip(f"it fails at this size with transformers' own attention: {error!r:.200}")


@pytest.mark.sweep(each=[], always=lambda model_type: model_type in UNUSUAL)
@pytest.mark.parametrize("model_type", tiny.MODEL_TYPES)
@torch.no_grad()
def test_it_matches_eager_or_is_refused_at_load(model_type, monkeypatch, record_property):
    # Some default configurations name a backbone on the hub.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    theirs = or_skip(tiny.outline, model_type, "eager")
    try:
        tiny.outline(model_type, "attnfuse")
    except attnfuse_core.UnsupportedError as error:
        kinds = {type(layer) for layer in theirs.modules()}
        sources = [inspect.getsource(kind.forward) for kind in kinds]
        has_a_table = "_CLASSES" in str(error)
        assert has_a_table or not any("ALL_ATTENTION_FUNCTIONS" in source for source in sources)
        record_property("refused", str(error))
        return
    inputs, expected = or_skip(baseline, model_type)
    ours = tiny.build(model_type, "attnfuse")
    if model_type in SINKS_FOR_EACH_TOKEN:
        with pytest.raises(attnfuse_core.UnsupportedError, match="sinks"):
            ours(**inputs)
        return
    with mock.patch.object(forward, "attention", wraps=forward.attention) as spy:
        assert_close(outputs(ours, inputs), expected.pop("forward"))
    assert spy.called
    for way, result in expected.items():
        assert_close(generated(ours, inputs, WAYS[way]), result)
    record_property("generated", list(expected))
