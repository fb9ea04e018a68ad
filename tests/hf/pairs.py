"""The same tiny model twice: on transformers' own attention, and on ours."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import transformers

import attnfuse_hf
from attnfuse_hf import forward, versions
from tests.models import zoo

attnfuse_hf.register_transformers()

# The keyword by which a model takes its cache.
CACHE = "cache" if versions.installed() >= (5, 24) else "past_key_values"
T5 = pytest.param(
    "t5", marks=pytest.mark.skipif(not transformers.T5Model._supports_sdpa, reason="an older T5")
)
DECODERS = ["llama", "mistral", "gemma2", "gpt_oss"]


def pair(model_type, theirs="eager", kind=None, like=None, **overrides):
    """`kind` is a class such as AutoModelForCausalLM. Large weights show a lost cap or sink.

    A type that the zoo lacks takes the sizes of the one that it is `like`.
    """
    sizes = zoo.ZOO[like or model_type][1]
    config = transformers.AutoConfig.for_model(model_type, **sizes | overrides)
    models = []
    for name in (theirs, "attnfuse"):
        torch.manual_seed(0)
        maker = kind or transformers.AutoModel
        model = maker.from_config(copy.deepcopy(config), attn_implementation=name)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
        models.append(model.eval())
    return models


def decoders(name, **overrides):
    return pair(name, kind=transformers.AutoModelForCausalLM, **overrides)


def tokens(*shape):
    return torch.randint(3, zoo.VOCAB, shape, generator=torch.Generator().manual_seed(1))


def left_padded(length=9):
    mask = (torch.arange(length) >= torch.tensor([[0], [4]])).long()
    return {"input_ids": tokens(2, length) * mask, "attention_mask": mask}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@contextlib.contextmanager
def no_square_mask():
    """Fails unless attnfuse is called, and never with a mask or bias that has a query axis."""
    with mock.patch.object(forward, "attention", wraps=forward.attention) as spy:
        yield
    assert spy.call_args_list
    for call in spy.call_args_list:
        assert call.kwargs.get("bias") is None
        assert call.kwargs.get("mask") is None or call.kwargs["mask"].shape[1:3] == (1, 1)
