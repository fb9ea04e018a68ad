"""Trains attention sinks, in one compiled graph.

Each query should copy the value of the key that it matches, and give zeros if it matches none.
Softmax must spend its whole weight somewhere, so only a sink lets a query attend to nothing.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import attnfuse

BATCH, HEADS, TOKENS, DIM = 8, 2, 16, 32


def lookups() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Half the queries are copies of their keys, and the others match no key."""
    k = torch.eye(DIM)[:TOKENS].expand(BATCH, HEADS, -1, -1)
    v = torch.randn(BATCH, HEADS, TOKENS, DIM)
    matches = torch.rand(BATCH, HEADS, TOKENS, 1) < 0.5
    return k * matches, k, v, v * matches


@torch.compile(fullgraph=True, backend="aot_eager")  # Drop `backend` to generate code too.
def loss_of(q: Tensor, k: Tensor, v: Tensor, target: Tensor, sinks: Tensor | None) -> Tensor:
    out = attnfuse.attention(q, k, v, scale=16.0, causal=True, window=(7, 0), sinks=sinks)
    return F.mse_loss(out, target)


torch.manual_seed(0)
sinks = torch.nn.Parameter(torch.zeros(HEADS))
optimizer = torch.optim.Adam([sinks], lr=0.3)
for _ in range(60):
    optimizer.zero_grad()
    loss_of(*lookups(), sinks).backward()
    optimizer.step()

batch = lookups()
trained, without = loss_of(*batch, sinks).item(), loss_of(*batch, None).item()
print(f"loss without sinks {without:.5f}, with sinks {trained:.5f} at logits {sinks.tolist()}")
assert trained < without / 100
