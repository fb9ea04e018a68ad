"""SmolLM2-135M-Instruct generates the same greedy tokens as on sdpa, in float32."""

import pytest
import torch
import transformers

import attnfuse
from attnfuse.hf import TransformersCache

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Why is the sky blue? Answer in a few plain sentences, please.", "Name a river."]


@pytest.fixture(scope="module")
def model():
    attnfuse.register_transformers()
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
