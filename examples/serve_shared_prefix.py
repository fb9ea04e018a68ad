"""Serves a queue of prompts that share a prefix, from a pool too small to hold them all."""

from collections import deque

import torch
from torch import Tensor

import attnfuse

VOCAB, HEADS, DIM, PAGE = 100, 4, 32, 16
SLOTS, PAGES, NEW_TOKENS = 4, 14, 12
PREFIX_SLOT = SLOTS

# A model of one layer. A real one has a cache for each, and does the same to all of them.
torch.manual_seed(0)
embeddings, to_logits = torch.randn(3, VOCAB, HEADS, DIM), torch.randn(HEADS * DIM, VOCAB)
cache = attnfuse.KVCache(
    SLOTS + 1, 256, HEADS, DIM, dtype=torch.float32, page_size=PAGE, num_pages=PAGES
)


def step(new: dict[int, list[int]]) -> list[int]:
    """Adds tokens to each slot, prompts and single tokens alike, and predicts the next."""
    q, k, v = embeddings[:, [token for tokens in new.values() for token in tokens]]
    offsets = torch.tensor([0, *map(len, new.values())]).cumsum(0)
    out = attnfuse.attention(
        q, k, v, layout="thd", causal=True, cu_seqlens_q=offsets, cache=cache, slots=list(new)
    )
    return (out[offsets[1:] - 1].flatten(1) @ to_logits).argmax(dim=1).tolist()


prefix = torch.randint(VOCAB, (100,)).tolist()
prompts = [prefix + torch.randint(VOCAB, (n,)).tolist() for n in (30, 5, 41, 17, 9, 26, 3, 38)]
texts = [list(prompt) for prompt in prompts]
waiting, steps = deque(range(len(texts))), 0
running: dict[int, int] = {}  # the request in each slot, oldest first

step({PREFIX_SLOT: prefix})
while waiting or running:
    for slot in range(SLOTS):
        if waiting and slot not in running:
            cache.fork(PREFIX_SLOT, slot)  # This copies nothing.
            running[slot] = waiting.popleft()
    new = {slot: texts[request][int(cache.lengths[slot]) :] for slot, request in running.items()}
    while cache.pages_needed([len(x) for x in new.values()], list(new)) > cache.free_pages():
        slot, request = running.popitem()  # The newest goes back, and keeps its text so far.
        waiting.appendleft(request)
        cache.free(slot)
        del new[slot]
    for (slot, request), token in zip(list(running.items()), step(new), strict=True):
        texts[request].append(token)
        if len(texts[request]) == len(prompts[request]) + NEW_TOKENS:
            cache.free(slot)
            del running[slot]
    steps += 1


def predictions(text: list[int]) -> Tensor:
    """With no cache, on torch's own attention."""
    q, k, v = embeddings[:, text].transpose(1, 2)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    return (out.transpose(0, 1).flatten(1) @ to_logits).argmax(dim=1)


for text in texts:
    assert predictions(text[:-1])[-NEW_TOKENS:].tolist() == text[-NEW_TOKENS:]
cache.free(PREFIX_SLOT)
assert cache.free_pages() == PAGES
print(f"{len(texts)} requests, {sum(map(len, texts))} tokens in all, took {steps} steps")
print(f"in a pool of {PAGES * PAGE} tokens.")
