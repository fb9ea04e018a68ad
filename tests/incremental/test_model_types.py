"""transformers' causal model types at a tiny size: each gives its own result, or is refused."""

import huggingface_hub
import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

from attnfuse_core import UnsupportedError
from attnfuse_inductor import incremental
from tests.hf import tiny
from tests.incremental.decoders import assert_matches, tokens


def build(model_type, attention=None):
    config = tiny.configuration(model_type, attention)
    if hasattr(config, "is_decoder"):
        config.is_decoder = True  # BERT and its kin are causal only if asked.
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > 30_000_000:
            raise tiny.NotBuildable("it is still large")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter.add_(torch.randn_like(parameter), alpha=0.1)  # Large weights show a fault.
    return model.eval()


def assert_decodes(model, padding=None):
    def call(ids):
        options = {"use_cache": False}
        if padding is not None:
            options["attention_mask"] = (torch.arange(ids.shape[1]) >= padding[:, None]).long()
        return {"input_ids": ids, **options}

    ids = tokens(2, 14) + 2
    fast = incremental(model, (), call(ids[:, :5]))
    calls = [ids[:, :n] for n in (6, 7, 8, 13, 14, 9)]
    counts = [assert_matches(fast, model, tolerance=2e-4, **call(x)) for x in calls]
    assert counts == [6, 1, 1, 5, 1, 1]


@pytest.mark.sweep
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("model_type", ["gpt2", "mistral"])
def test_left_padding(model_type, attention):
    assert_decodes(build(model_type, attention), padding=torch.tensor([0, 3]))


@pytest.mark.sweep(each=[], at_least=3, always=lambda model_type: model_type == "roberta")
@pytest.mark.parametrize("model_type", sorted(CAUSAL))
def test_it_matches_or_is_refused(model_type, monkeypatch):
    # Some default configurations name a backbone on the hub.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    try:
        model = build(model_type)
        with torch.no_grad():
            model(input_ids=tokens(2, 14) + 2, use_cache=False)
    except Exception as error:
        pytest.skip(f"not built: {error!r}")
    try:
        assert_decodes(model)
    except UnsupportedError as error:
        pytest.skip(f"refused: {error}")
