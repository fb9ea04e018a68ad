"""Trains a critic with a gradient penalty, which takes a second derivative through attention.

The critic scores real sequences above made-up ones. Left alone, it grows ever steeper. The penalty
holds the norm of its gradient near 1, as in a Wasserstein GAN.
"""

import torch
from torch import Tensor, nn

import attnfuse

BATCH, HEADS, TOKENS, DIM = 16, 2, 24, 8


class Critic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.score = nn.Linear(DIM, 3 * HEADS * DIM), nn.Linear(HEADS * DIM, 1)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, DIM)).unbind(2)
        out = attnfuse.attention(q, k, v, layout="bshd", causal=True)
        return self.score(out.flatten(2)).mean(dim=(1, 2))


def train(penalty: float) -> float:
    """Returns the critic's steepness at the end."""
    torch.manual_seed(0)
    critic = Critic()
    optimizer = torch.optim.Adam(critic.parameters(), lr=0.02)
    for _ in range(100):
        real, fake = torch.randn(BATCH, TOKENS, DIM) + 0.3, torch.randn(BATCH, TOKENS, DIM)
        between = torch.lerp(real, fake, torch.rand(BATCH, 1, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        steepness = slope.flatten(1).norm(dim=1)
        loss = (critic(fake) - critic(real)).mean() + penalty * (steepness - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return steepness.mean().item()


without, held = train(penalty=0), train(penalty=10)
print(f"the norm of the critic's gradient: {without:.1f} without the penalty, {held:.2f} with it")
assert without > 5 and 0.7 < held < 1.3
