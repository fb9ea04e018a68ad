"""SmolLM2-135M-Instruct in float32: the same greedy tokens as on sdpa, and what int8 costs."""

from pydoc_data.topics import topics  # Python's language reference, under the PSF License

import pytest
import torch
import transformers

import attnfuse_hf
from attnfuse_hf import TransformersCache

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Why is the sky blue? Answer in a few plain sentences, please.", "Name a river."]


@pytest.fixture(scope="module")
def model():
    attnfuse_hf.register_transformers()
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


@pytest.mark.parametrize("questions", [QUESTIONS[:1], QUESTIONS], ids=["alone", "left_padded"])
def test_the_same_tokens_as_sdpa(model, questions):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in questions]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    assert inputs["attention_mask"].all() == (len(questions) == 1)

    def generate(attention, **cache):
        model.set_attn_implementation(attention)
        assert model.config._attn_implementation == attention
        return model.generate(**inputs, **cache, max_new_tokens=24, do_sample=False).tolist()

    expected = generate("sdpa")
    assert generate("attnfuse") == expected
    assert generate("attnfuse", cache=TransformersCache(model.config, 128)) == expected


@pytest.mark.sweep(each=[], always=lambda length: length == 256)
@pytest.mark.parametrize("length", [256, 2048])
@torch.no_grad()
def test_int8_storage_keeps_the_perplexity(model, length):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    text = tokenizer(topics["execmodel"], return_tensors="pt")["input_ids"][:, :length]
    assert text.shape[1] == length
    model.set_attn_implementation("attnfuse")
    exact, int8 = (
        model(
            text, labels=text, cache=TransformersCache(model.config, length, storage=x)
        ).loss.exp()
        for x in (None, torch.int8)
    )
    print(f"perplexity: {exact:.3f} in float32, {int8:.3f} in int8")
    assert 0 < abs(int8 / exact - 1) < 0.01
