"""What a workload is, and those that `attnfuse bench` runs."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor


class WorkloadInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    grad_out: Tensor | None  # in training


@dataclass(frozen=True)
class Workload:
    batch: int
    heads: int
    kv_heads: int
    length: int
    head_dim: int
    causal: bool = False
    queries: int | None = None  # if not `length`
    training: bool = False
    # Causality arrives as an additive mask of finfo.min, as transformers passes it.
    as_mask: bool = False
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    v_head_dim: int | None = None  # if not `head_dim`
    # How it is called: "drop-in", "compiled", or "new lengths", where no call has the last one's.
    way: str = ""
    # Whether memory is [B, S, H, D], as in a model. The time then includes merging the heads again.
    heads_inside: bool = False
    gain: float = 1.0  # the scores' standard deviation
    mask_fill: float | None = None  # with `as_mask`, if not finfo.min
    variant: str = ""  # the heading that a report puts it under
    checked_at_a_time: int | None = None  # tokens, if the reference has no room for them all

    @property
    def q_len(self) -> int:
        return self.queries or self.length

    @property
    def v_dim(self) -> int:
        return self.v_head_dim or self.head_dim

    @property
    def flop(self) -> float:
        """Hidden scores don't count, and backward counts 2.5 times forward."""
        scores = self.q_len * self.length / (2 if self.causal else 1)
        if self.window is not None:
            scores -= max(self.length - self.window, 0) ** 2 / 2
        forward = 2 * self.batch * self.heads * scores * (self.head_dim + self.v_dim)
        return forward * (3.5 if self.training else 1)

    def kv_bytes(self, dtype: torch.dtype) -> int:
        rows = self.batch * self.kv_heads * self.length
        return rows * (self.head_dim + self.v_dim) * dtype.itemsize

    def inputs(self, dtype: torch.dtype, device: torch.device) -> WorkloadInputs:
        """The same values every time."""
        torch.manual_seed(0)

        def noise(heads: int, tokens: int, dim: int) -> Tensor:
            sizes = (tokens, heads) if self.heads_inside else (heads, tokens)
            x = torch.randn(self.batch, *sizes, dim, dtype=dtype, device=device)
            return x.transpose(1, 2) if self.heads_inside else x

        q = noise(self.heads, self.q_len, self.head_dim).mul_(self.gain)
        k, v = (noise(self.kv_heads, self.length, dim) for dim in (self.head_dim, self.v_dim))
        if not self.training:
            return WorkloadInputs(q, k, v, None)
        q, k, v = (x.requires_grad_() for x in (q, k, v))
        return WorkloadInputs(q, k, v, noise(self.heads, self.q_len, self.v_dim))

    def __str__(self) -> str:
        heads = str(self.heads) if self.heads == self.kv_heads else f"{self.heads}/{self.kv_heads}"
        length = f"{self.queries}/{self.length}" if self.queries else self.length
        extras = {
            "causal": self.causal and not self.as_mask and not self.window,
            "causal mask": self.as_mask,
            f"of {self.mask_fill or 0:g}": self.mask_fill,
            f"scores of {self.gain:g}": self.gain != 1,
            "bshd": self.heads_inside and not self.variant,
            f"window {self.window}": self.window,
            "softcap": self.softcap,
            "sinks": self.sinks,
            self.way: self.way and not self.variant,
            "with backward": self.training,
        }
        used = [name for name, is_used in extras.items() if is_used]
        return " ".join([f"{self.batch}x{heads}x{length}x{self.head_dim}", *used])


_PREFILL = [
    Workload(4, 8, 8, 512, 64),
    Workload(2, 8, 8, 1001, 64, causal=True),
    Workload(1, 8, 8, 1537, 80),
    Workload(1, 8, 2, 2048, 128, causal=True),
    Workload(1, 8, 8, 777, 128),
    Workload(1, 4, 4, 4096, 64, causal=True),
    Workload(1, 4, 1, 3001, 192, causal=True),
    Workload(1, 4, 4, 1024, 256),
]
# From 1 to 64 queries a KV head, over 128 MiB of keys and values or more.
_FEW_QUERIES = [
    Workload(8, 12, 12, 6000, 64, queries=1),
    Workload(8, 28, 4, 8192, 128, queries=1),
    Workload(4, 32, 8, 8192, 128, queries=3),
    Workload(4, 32, 8, 8192, 128, queries=5),
    Workload(32, 32, 1, 8192, 128, queries=1),
    Workload(4, 32, 8, 8192, 128, queries=16),
    Workload(8, 16, 1, 8192, 576, queries=1, v_head_dim=512),
]
_EVERYDAY = [
    replace(work, variant=model, heads_inside=True, way="drop-in")
    for model, work in [
        ("MiniLM", Workload(1, 12, 12, 14, 32)),
        ("MiniLM", Workload(512, 12, 12, 8, 32)),
        ("MiniLM", Workload(32, 12, 12, 40, 32)),
        ("BERT", Workload(8, 12, 12, 24, 64)),
        ("BERT", Workload(8, 12, 12, 128, 64)),
        ("BERT-tiny", Workload(16, 8, 8, 64, 16)),
        ("ViT-B", Workload(4, 12, 12, 197, 64)),
        ("ViT-H", Workload(1, 16, 16, 257, 80)),
        ("Swin", Workload(192, 3, 3, 49, 32)),
        ("CLIP text", Workload(8, 8, 8, 77, 64, causal=True)),
        ("CLIP image", Workload(8, 12, 12, 50, 64)),
        ("Whisper", Workload(1, 6, 6, 1500, 64)),
        ("Whisper", Workload(1, 6, 6, 1500, 64, queries=1)),
        ("U-Net", Workload(2, 8, 8, 1024, 40)),
        ("U-Net", Workload(2, 8, 8, 77, 40, queries=1024)),
        ("SmolLM2", Workload(1, 9, 3, 200, 64, causal=True)),
        ("SmolLM2", Workload(1, 9, 3, 500, 64, queries=1)),
        ("GPT-2", Workload(1, 12, 12, 500, 64, queries=1)),
    ]
]
_TINY = Workload(1, 4, 4, 8, 32)
_CAUSAL = Workload(1, 8, 8, 2048, 64, causal=True)
_GEMMA_LIKE = Workload(1, 8, 4, 2048, 128, causal=True, window=512, softcap=30.0, sinks=True)

SUITES = {
    "prefill": _PREFILL,
    "training": [replace(workload, training=True) for workload in _PREFILL],
    # Even in 16 bits, each holds 256 MiB of keys and values or more.
    "decode": [
        Workload(8, 32, 8, 8192, 128, queries=1),
        Workload(1, 32, 8, 65537, 128, queries=1),
        Workload(32, 16, 8, 4096, 64, queries=1),
        Workload(16, 8, 4, 4099, 256, queries=1),
    ],
    "queries": [replace(work, heads_inside=x) for work in _FEW_QUERIES for x in (False, True)],
    "everyday": [*_EVERYDAY, *(replace(x, training=True) for x in _EVERYDAY if x.q_len > 1)],
    "variants": [
        _GEMMA_LIKE,
        replace(_GEMMA_LIKE, length=4096),
        replace(_GEMMA_LIKE, length=4096, head_dim=64),
        replace(_GEMMA_LIKE, length=1537, head_dim=256),
    ],
    "masks": [
        _CAUSAL,
        *(replace(_CAUSAL, as_mask=True, mask_fill=x) for x in (None, -1e4, -1e9)),
        replace(_CAUSAL, gain=30),  # Most weights are denormal or less.
        *(replace(_CAUSAL, length=n, window=512) for n in (2048, 4096, 8192)),
    ],
    # Nearly all of their time is the host's.
    "tiny": [
        *(replace(_TINY, way=way) for way in ("", "drop-in", "compiled", "new lengths")),
        replace(_TINY, training=True),
        replace(_TINY, training=True, way="compiled"),
        Workload(1, 4, 4, 8, 64, causal=True),
        Workload(1, 9, 3, 32, 64, queries=1),
    ],
}
