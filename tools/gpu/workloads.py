"""What is timed. Run as a module, it prints the names in each group as JSON."""

import json
import os
from dataclasses import dataclass, replace
from typing import Any

import torch

from attnfuse_cli.benchmark.workloads import Workload

REHEARSAL = "ATTNFUSE_REHEARSAL" in os.environ
DEVICE = torch.device("cpu" if REHEARSAL else "cuda")
DTYPE = torch.bfloat16
HEAD_DIMS = [(64, 64), (128, 128), (192, 128), (256, 256)]


@dataclass(frozen=True, kw_only=True)
class GpuWorkload(Workload):
    variant: str
    v_head_dim: int

    @property
    def flop(self) -> float:
        return super().flop * (self.head_dim + self.v_head_dim) / (2 * self.head_dim)

    @property
    def name(self) -> str:
        shape = f"{self.batch}x{self.heads}/{self.kv_heads}x{self.length}"
        mode = "training" if self.training else "forward"
        return f"{self.variant} {shape} d{self.head_dim}/{self.v_head_dim} {mode}"


def _workload(variant: str, shape: tuple[int, int, int, int], dims: tuple[int, int]) -> GpuWorkload:
    batch, heads, kv_heads, length = (1, 2, 2, 128) if REHEARSAL else shape
    features: dict[str, dict[str, Any]] = {
        "host": {},
        "plain": {},
        "decode": {"queries": 1},
        "causal": {"causal": True},
        "softcap": {"causal": True, "softcap": 30.0},
        "window": {"causal": True, "window": length // 8},
        "sinks": {"causal": True, "sinks": True},
    }
    sizes = batch, heads, kv_heads, length, dims[0]
    return GpuWorkload(*sizes, v_head_dim=dims[1], variant=variant, **features[variant])


def groups() -> list[list[GpuWorkload]]:
    """A group shares a process, and most of its compiled kernels. The most telling come first."""
    tiny = _workload("host", (1, 2, 2, 128), (64, 64))
    every = [
        [tiny, replace(tiny, training=True)],
        [
            _workload("decode", (1, 32, 8, 65536), (128, 128)),
            _workload("decode", (32, 32, 8, 8192), (128, 128)),
            _workload("decode", (64, 16, 16, 2048), (64, 64)),
        ],
    ]
    for variant in ("causal", "softcap", "window", "sinks", "plain"):
        is_common = variant in ("causal", "plain")
        for dims in HEAD_DIMS if is_common else [(128, 128)]:
            heads, lengths = 2048 // dims[1], [1024, 4096, 16384] if is_common else [8192]
            forward = [_workload(variant, (16384 // n, heads, heads, n), dims) for n in lengths]
            every += [forward, [replace(work, training=True) for work in forward]]
    return [group[:1] for group in every] if REHEARSAL else every


if __name__ == "__main__":
    print(json.dumps([[work.name for work in group] for group in groups()]))
