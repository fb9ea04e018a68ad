"""attn_implementation="attnfuse" on a GPU, at a real head dim, against eager attention."""

import copy

import pytest
import torch
import transformers

from attnfuse_hf import TransformersCache
from attnfuse_ops import kernels_in_profile
from tests.conformance.check import assert_accurate
from tests.conformance.devices import DEVICE, needs_gpu_or_rehearsal
from tests.hf.pairs import CACHE, DECODERS, assert_close, left_padded, pair, tokens

pytestmark = needs_gpu_or_rehearsal

LENGTH = 300
WIDE = {"head_dim": 64, "max_position_embeddings": 512}
OVERRIDES = {
    "llama": WIDE,
    "mistral": WIDE | {"sliding_window": 200},
    "gemma2": WIDE | {"sliding_window": 200, "query_pre_attn_scalar": 64},
    # With every expert in use, rounding can't send a token to another one.
    "gpt_oss": {"head_dim": 64, "sliding_window": 200, "num_experts_per_tok": 2},
    "bert": {"num_attention_heads": 1},
}
INPUTS = {
    "whole": {"input_ids": tokens(2, LENGTH)},
    "padded": left_padded(LENGTH),
    "packed": {"input_ids": tokens(1, LENGTH), "position_ids": torch.arange(LENGTH)[None] % 170},
}


def on_device(inputs):
    return {name: x.to(DEVICE) for name, x in inputs.items()}


def results(model, dtype, inputs):
    """The output at real tokens, and the gradients of the attention layers' parameters."""
    model = copy.deepcopy(model).half().to(DEVICE, dtype)
    out = model(**inputs, use_cache=False)[0]
    out = out[inputs["attention_mask"].bool()] if "attention_mask" in inputs else out
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).half() / 8
    parameters = [x for name, x in model.named_parameters() if "att" in name and "norm" not in name]
    gradients = torch.autograd.grad(out, parameters, weights.to(out))
    return {"out": out.detach(), "gradients": torch.cat([x.flatten() for x in gradients])}


@pytest.mark.parametrize("inputs", INPUTS.values(), ids=INPUTS)
@pytest.mark.parametrize("name", OVERRIDES)
def test_training(name, inputs):
    (eager, ours), inputs = pair(name, **OVERRIDES[name]), on_device(inputs)
    with torch.profiler.profile() as profile:
        actual = results(ours, torch.float16, inputs)
    backends = {backend for backend, _ in kernels_in_profile(profile)}
    assert backends and "reference" not in backends
    plain, expected = (results(eager, dtype, inputs) for dtype in (torch.float16, torch.float32))
    for part in expected:
        assert_accurate(part, actual[part], plain[part], expected[part].double(), torch.float16)


@pytest.mark.parametrize("cache", [None, transformers.StaticCache, TransformersCache])
@pytest.mark.parametrize("name", DECODERS)
def test_generation(name, cache):
    models = pair(name, kind=transformers.AutoModelForCausalLM, **OVERRIDES[name])
    eager, ours = (model.to(DEVICE) for model in models)
    settings = on_device(INPUTS["padded"]) | {"max_new_tokens": 5, "min_new_tokens": 5}
    settings |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    cached = {} if cache is None else {CACHE: cache(ours.config, LENGTH + 5)}
    assert_close(ours.generate(**settings, **cached).logits, eager.generate(**settings).logits)
