"""Every model type at a tiny size, under `optimize`, against itself as transformers loads it."""

import huggingface_hub
import pytest
import torch

from attnfuse_hf import growing
from attnfuse_ops.runtime import tally
from attnfuse_optimize import optimize, restore
from tests.hf import tiny
from tests.hf.answers import expectations, generated, outputs
from tests.hf.pairs import assert_close

# These always run, and may not be skipped.
UNUSUAL = {
    "inkling2_text",  # has a sink for each token
    "falcon",  # calls SDPA itself
    "jamba",  # has recurrent layers in its cache
    "deepseek_v32",  # computes with what is cached
}
WAYS = {"greedy": {}, "beams": {"num_beams": 2}}


@pytest.mark.sweep(each=[], always=lambda model_type: model_type in UNUSUAL)
@pytest.mark.parametrize("model_type", tiny.MODEL_TYPES)
@torch.no_grad()
def test_it_gives_what_it_gave(model_type, monkeypatch, record_property):
    # Some default configurations name a backbone on the hub.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(growing, "_LEAST_ELEMENTS", 1)
    try:
        model = tiny.build(model_type, None)
        inputs, expected = expectations(model, WAYS)
    except Exception as error:
        if model_type in UNUSUAL:
            raise
        pytest.skip(f"it fails at this size with transformers' own attention: {error!r:.200}")
    saved = model.config.to_json_string()

    report, calls = optimize(model), tally.start()
    try:
        assert_close(outputs(model, inputs), expected.pop("forward"))
    finally:
        tally.stop(calls)
    for way, result in expected.items():
        assert_close(generated(model, inputs, WAYS[way]), result)
    assert model.config.to_json_string() == saved
    restore(model)

    is_reached = any(kind.backend != "torch" for kind in calls)
    assert is_reached or "attnfuse'" not in "".join(entry.text for entry in report.changed)
    record_property("reached", is_reached)
    record_property("generated", list(expected))
    record_property("report", str(report))
