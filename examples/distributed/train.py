"""Trains one attention layer on a sequence that is split between ranks.

torchrun --standalone --nproc-per-node 2 examples/distributed/train.py --strategy ring
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import attnfuse

HEADS, HEAD_DIM = 8, 16


class Layer(nn.Module):
    def __init__(self, strategy: str) -> None:
        super().__init__()
        self.strategy = strategy
        self.qkv = nn.Linear(HEADS * HEAD_DIM, 3 * HEADS * HEAD_DIM)
        self.sinks = nn.Parameter(torch.zeros(HEADS))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, HEAD_DIM)).unbind(-3)
        features: dict[str, Any] = {"layout": "bshd", "causal": True, "sinks": self.sinks}
        out = attnfuse.context_parallel_attention(
            q, k, v, group=None, strategy=self.strategy, **features
        )
        return out.flatten(-2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", choices=["ring", "all_gather", "all_to_all"], default="ring")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--init-method", default="env://", help="how the ranks find each other")
    args = parser.parse_args()

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nccl"
        torch.cuda.set_device(device)
    dist.init_process_group(backend, args.init_method, rank=rank, world_size=size)

    torch.manual_seed(0)  # Every rank makes the same weights and data, and keeps its shard.
    layer = Layer(args.strategy).to(device)
    whole = torch.randn(1, args.tokens, HEADS * HEAD_DIM)
    x = attnfuse.shard_sequence(whole, None, args.strategy, dim=1).to(device)

    forward = torch.compile(layer, fullgraph=True) if args.compile else layer
    optimizer = torch.optim.SGD(layer.parameters(), lr=20.0)
    for step in range(args.steps):
        optimizer.zero_grad()
        loss = (forward(x) - x).square().sum() / whole.numel()
        loss.backward()
        # A rank has its own tokens' share of the loss, and of each weight's gradient.
        gradients = [weight.grad for weight in layer.parameters() if weight.grad is not None]
        for share in (loss.detach(), *gradients):
            dist.all_reduce(share)
        optimizer.step()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
