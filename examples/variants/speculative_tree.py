"""Checks a tree of guessed tokens in one step. Each sees the cached prompt, and its own path.

SparseMask(shape=(1, 1, 7, 16), density=72.3%)
████████████████████············
██████████████████████··········
████████████████████··██········
██████████████████████··██······
██████████████████████····██····
████████████████████··██····██··
██████████████████████··██····██
"""

import torch
import torch.nn.functional as F

import attnfuse
from attnfuse import SparseMask

PROMPT = 9
PARENTS = [None, 0, 0, 1, 1, 2, 3]

paths = torch.eye(len(PARENTS), dtype=torch.bool)
for node, parent in enumerate(PARENTS):
    if parent is not None:
        paths[node] |= paths[parent]
mask = SparseMask.from_dense(F.pad(paths, (PROMPT, 0), value=True))
print(mask)

q, k, v = torch.randn(3, 1, 4, PROMPT + len(PARENTS), 32)
cache = attnfuse.KVCache(batch=1, max_len=64, kv_heads=4, head_dim=32, dtype=torch.float32)
attnfuse.attention(*(x[:, :, :PROMPT] for x in (q, k, v)), causal=True, cache=cache)
out = attnfuse.attention(*(x[:, :, PROMPT:] for x in (q, k, v)), mask=mask, cache=cache)

deepest = [*range(PROMPT), *(PROMPT + node for node in (0, 1, 3, 6))]
path_q, path_k, path_v = (x[:, :, deepest] for x in (q, k, v))
alone = F.scaled_dot_product_attention(path_q, path_k, path_v, is_causal=True)
torch.testing.assert_close(out[:, :, -1], alone[:, :, -1])

cache.accept([0, 1, 3, 6], len(PARENTS))  # Decoding goes on from that path.
torch.testing.assert_close(cache.read(0)[0], k[0, :, deepest])
