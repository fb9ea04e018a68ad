"""What is refused before it runs: a model that would never call us, and an old transformers."""

import pytest
import torch
import transformers
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import attnfuse_core
import attnfuse_hf
from tests.hf import tiny

attnfuse_hf.register_transformers()

REFUSED = ["deberta-v2", "wavlm", "blip", "git", "bloom", "sam_vision_model", "mamba"]


def refusal():
    return pytest.raises(attnfuse_core.UnsupportedError, match=r"torch.compile\(model, backend=")


@pytest.mark.parametrize("model_type", REFUSED)
def test_a_model_without_the_interface_is_refused(model_type):
    with refusal() as caught:
        tiny.outline(model_type, "attnfuse")
    assert isinstance(caught.value, ValueError)  # as for sdpa


@pytest.mark.parametrize("model_type", REFUSED)
def test_it_is_refused_later_too_and_left_as_it_was(model_type):
    model = tiny.outline(model_type, "eager")
    with refusal():
        model.set_attn_implementation("attnfuse")
    assert model.config._attn_implementation == "eager"


def test_from_pretrained(tmp_path):
    tiny.build("deberta-v2", "eager").save_pretrained(tmp_path)
    with refusal():
        transformers.AutoModel.from_pretrained(tmp_path, attn_implementation="attnfuse")


def test_a_part_that_is_named_answers_for_itself():
    with refusal():
        tiny.outline("blip", {"text_config": "attnfuse"})
    model = tiny.outline("llava", {"text_config": "attnfuse"})
    assert model.config.text_config._attn_implementation == "attnfuse"


class Wrapper(transformers.PreTrainedModel):
    def __init__(self, config, *makers):
        super().__init__(config)
        self.parts = torch.nn.ModuleList(make() for make in makers)
        self.post_init()


def wrap(*makers):
    return Wrapper(transformers.PreTrainedConfig(attn_implementation="attnfuse"), *makers)


def look_up(name):
    return ALL_ATTENTION_FUNCTIONS[name]


class ThroughAHelper(torch.nn.Module):
    @torch.no_grad()
    def forward(self, *qkv):
        return look_up("attnfuse")(self, *qkv)


def test_a_users_own_model_is_judged_by_its_layers():
    def backbone():
        return tiny.outline("poolformer", "attnfuse")

    assert len(wrap(backbone, lambda: tiny.outline("llama", "attnfuse")).parts) == 2
    assert len(wrap(ThroughAHelper).parts) == 1
    with refusal():
        wrap(backbone, lambda: torch.nn.MultiheadAttention(8, 2))


def test_registering_again_wraps_nothing_again():
    before = transformers.PreTrainedModel.post_init
    attnfuse_hf.register_transformers()
    assert transformers.PreTrainedModel.post_init is before


@pytest.mark.parametrize("version", ["4.57.6", "5.3.0", "5.13.1", "5.9.0.dev0"])
def test_an_old_transformers_is_refused(version, monkeypatch):
    monkeypatch.setattr("transformers.__version__", version)
    for use in (attnfuse_hf.register_transformers, lambda: attnfuse_hf.TransformersCache):
        with pytest.raises(ImportError, match=f"5.14 or later, and found {version[:3]}"):
            use()
