"""A prefix LM: the prompt sees all of itself, and what follows is causal.

SparseMask(shape=(2, 1, 1024, 1024), density=53.8%)
████████████····················
████████████····················
████████████····················
████████████····················
████████████····················
████████████····················
████████████▓░··················
██████████████▓░················
████████████████▓░··············
██████████████████▓░············
████████████████████▓░··········
██████████████████████▓░········
████████████████████████▓░······
██████████████████████████▓░····
████████████████████████████▓░··
██████████████████████████████▓░
"""

import torch
import torch.nn.functional as F

import attnfuse
from attnfuse import SparseMask

TOKENS = 1024
prompts = torch.tensor([384, 100]).view(2, 1, 1)  # [batch, heads, queries]
zero = torch.zeros(1, dtype=torch.int64)
causal = SparseMask.from_ranges(zero, torch.arange(TOKENS) + 1, TOKENS)
mask = causal | SparseMask.from_ranges(zero, prompts, TOKENS)
print(mask)

q, k, v = torch.randn(3, 2, 4, TOKENS, 32)
out = attnfuse.attention(q, k, v, mask=mask)

j = torch.arange(TOKENS)
dense = (j <= j[:, None]) | (j < prompts[..., None])
torch.testing.assert_close(out, F.scaled_dot_product_attention(q, k, v, dense))
