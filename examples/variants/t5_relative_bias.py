"""Trains T5's relative bias, with no [heads, tokens, tokens] tensor.

Each head learns a bias for each bucket of distances. Far buckets are wider. Here is the bucket of
every 16th key, for every 32nd query, in base 32:

0qstuuvvvvvvvvvvvvvvvvvvvvvvvvvv
ca0qstuuvvvvvvvvvvvvvvvvvvvvvvvv
edca0qstuuvvvvvvvvvvvvvvvvvvvvvv
feedca0qstuuvvvvvvvvvvvvvvvvvvvv
fffeedca0qstuuvvvvvvvvvvvvvvvvvv
fffffeedca0qstuuvvvvvvvvvvvvvvvv
fffffffeedca0qstuuvvvvvvvvvvvvvv
fffffffffeedca0qstuuvvvvvvvvvvvv
fffffffffffeedca0qstuuvvvvvvvvvv
fffffffffffffeedca0qstuuvvvvvvvv
fffffffffffffffeedca0qstuuvvvvvv
fffffffffffffffffeedca0qstuuvvvv
fffffffffffffffffffeedca0qstuuvv
fffffffffffffffffffffeedca0qstuu
fffffffffffffffffffffffeedca0qst
fffffffffffffffffffffffffeedca0q
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

import attnfuse

HEADS, TOKENS, BUCKETS, FARTHEST = 4, 512, 32, 128


def bucket_of(offset: Tensor) -> Tensor:
    """Half the buckets look back, and half ahead. Half of each hold a single distance."""
    exact, distance = BUCKETS // 4, offset.abs()
    octaves = (distance.clamp(min=exact) / exact).log() / math.log(FARTHEST / exact)
    far = (exact + octaves * exact).long().clamp(max=2 * exact - 1)
    return torch.where(distance < exact, distance, far) + (offset > 0) * (BUCKETS // 2)


offsets = torch.arange(TOKENS) - torch.arange(TOKENS)[:, None]  # only to draw and to check
for row in bucket_of(offsets[::32, ::16]).tolist():
    print("".join("0123456789abcdefghijklmnopqrstuv"[bucket] for bucket in row))

table = torch.nn.Parameter(torch.randn(HEADS, BUCKETS))
# `bucket_of` could go in the function too. One lookup for each score takes less time.
by_offset = table[:, bucket_of(torch.arange(-TOKENS, TOKENS))]


def relative(score: Tensor, batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return score + by_offset[head, kv_idx - q_idx + TOKENS]


q, k, v = torch.randn(3, 2, HEADS, TOKENS, 32)
attnfuse.attention(q, k, v, score_mod=relative).square().sum().backward()

dense = F.scaled_dot_product_attention(q, k, v, table[:, bucket_of(offsets)])
(expected,) = torch.autograd.grad(dense.square().sum(), table)
torch.testing.assert_close(table.grad, expected, rtol=1e-4, atol=1e-4)
