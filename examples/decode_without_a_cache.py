"""A GPT as tutorials write it, with no KV cache. One line gives it one."""

import time

import torch
from torch import Tensor, nn

import attnfuse

VOCAB, WIDTH, HEADS, POSITIONS = 1000, 128, 4, 256


class Block(nn.Module):
    tril: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.register_buffer("tril", torch.ones(POSITIONS, POSITIONS).tril())

    def forward(self, x: Tensor) -> Tensor:
        batch, length, _ = x.shape
        q, k, v = self.qkv(x).view(batch, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT * k.shape[-1] ** -0.5
        scores = scores.masked_fill(self.tril[:length, :length] == 0, -torch.inf)
        x = x + self.project((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(VOCAB, WIDTH), nn.Embedding(POSITIONS, WIDTH)
        self.layers = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.words(tokens) + self.positions(torch.arange(tokens.shape[1]))
        return self.layers(x)


@torch.no_grad()
def generate(name: str, model: nn.Module, tokens: Tensor) -> Tensor:
    start = time.perf_counter()
    for _ in range(200):
        tokens = torch.cat([tokens, model(tokens)[:, -1].argmax(-1, keepdim=True)], dim=1)
    print(f"{name}: {time.perf_counter() - start:.2f} s")
    return tokens


torch.manual_seed(0)
model, prompt = GPT().eval(), torch.randint(VOCAB, (1, 8))
fast = attnfuse.incremental(model, (prompt,))
assert torch.equal(generate("as written", model, prompt), generate("incremental", fast, prompt))
