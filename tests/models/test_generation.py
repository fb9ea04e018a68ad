"""With real weights, greedy generation through the fused graph picks eager's tokens."""

import pytest
import torch
import transformers

import attnfuse_inductor

PROMPTS = ["translate English to German: The house is wonderful.", "The capital of France is"]


@pytest.mark.sweep(each=[], always=lambda name, kind: "gpt2" in name)
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM),
        ("openai-community/gpt2", transformers.AutoModelForCausalLM),
    ],
)
def test_greedy_generation(name, kind):
    model = kind.from_pretrained(name, attn_implementation="eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True)

    def generate():
        return model.generate(**inputs, max_new_tokens=12, do_sample=False)

    def backend(graph_module, example_inputs):
        sites.extend(attnfuse_inductor.fuse_attention(graph_module).sites)
        return graph_module

    expected, sites = generate(), []
    torch._dynamo.reset()
    for part in (model, model.encoder) if model.config.is_encoder_decoder else (model,):
        part.forward = torch.compile(part.forward, backend=backend, dynamic=True)
    assert generate().tolist() == expected.tolist()
    assert len(sites) >= 12 and all(site.fused for site in sites)
