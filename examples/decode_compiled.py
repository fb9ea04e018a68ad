"""Greedy decoding on real weights, with one compiled graph for every step."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnfuse
from attnfuse.hf import TransformersCache

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

attnfuse.register_transformers()
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(
    NAME, attn_implementation="attnfuse", dtype=torch.float32
).to(DEVICE)
cache = TransformersCache(model.config, max_len=1024)


@torch.no_grad()
def next_token(tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens, cache=cache, logits_to_keep=1).logits.argmax(dim=-1)


# The cache's length is a tensor and its shapes are fixed, so growing it compiles nothing.
step = torch.compile(next_token, fullgraph=True)
torch._dynamo.config.error_on_recompile = True

chat = [{"role": "user", "content": "What is the capital of France?"}]
prompt: Any = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
answer = [next_token(prompt["input_ids"].to(DEVICE))]
while len(answer) < 32 and answer[-1].item() != tokenizer.eos_token_id:
    answer.append(step(answer[-1]))

text = tokenizer.decode(torch.cat(answer).flatten(), skip_special_tokens=True)
print(text)
assert "Paris" in text
