"""`output_attentions=True`, against the weights of transformers' eager attention."""

import pytest
import torch
import transformers

import attnfuse_core
from attnfuse_hf.forward import attention_forward
from tests.hf.pairs import DECODERS, T5, assert_close, left_padded, pair, tokens
from tests.models import zoo


def weights_of(model, **inputs):
    output = model(**inputs, output_attentions=True, use_cache=False)
    found = {name: x for name, x in output.items() if name.endswith("attentions")}
    assert any(found.values())
    return output[0], found


@pytest.mark.parametrize("name", [*DECODERS, "bert", "gpt2", "bart", T5, "vit"])
def test_weights_and_their_gradients(name):
    def results(model):
        out, found = weights_of(model, **zoo.inputs(model, 2))
        loss = sum(x.square().sum() for each in found.values() for x in each)
        return out, found, torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)

    eager, ours = pair(name)
    assert_close(results(ours), results(eager))


def test_padding_sees_nothing():
    inputs = left_padded()
    real = inputs["attention_mask"][:, None, :, None]
    eager, ours = (weights_of(x, **inputs)[1]["attentions"] for x in pair("mistral"))
    assert_close(ours, [x * real for x in eager])


def test_packed_rows():
    inputs = {"input_ids": tokens(1, 9), "position_ids": torch.tensor([[*range(5), *range(4)]])}
    eager, ours = pair("llama")
    assert_close(weights_of(ours, **inputs), expected := weights_of(eager, **inputs))
    offsets = {f"cu_seq_lens_{x}": torch.tensor([0, 5, 9]) for x in "qk"}
    assert_close(weights_of(ours, **inputs, **offsets), expected)
    with pytest.raises(attnfuse_core.UnsupportedError, match="to be equal"):
        weights_of(ours, **inputs, **offsets | {"cu_seq_lens_k": torch.tensor([0, 9])})


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(cache):
    how = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True}
    eager, ours = (
        x.generate(tokens(2, 5), output_attentions=True, cache_implementation=cache, **how)
        for x in pair("llama", kind=transformers.AutoModelForCausalLM)
    )
    assert_close(ours.attentions, eager.attentions)


def test_the_output_comes_from_the_weights_after_dropout():
    q, k, v = torch.randn(3, 2, 4, 9, 8, requires_grad=True)
    out, weights = attention_forward(None, q, k, v, dropout=0.5, output_attentions=True)
    assert (weights == 0).any()
    assert_close(out.transpose(1, 2), weights @ v)
    assert_close(
        torch.autograd.grad(out.sum(), weights)[0], v.sum(-1)[:, :, None].expand_as(weights)
    )
