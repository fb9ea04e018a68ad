"""Documents that share one row of a batch. A token sees the earlier ones of its own document.

SparseMask(shape=(1, 1, 1024, 1024), density=22%)
▓░······························
██▓░····························
████▓░··························
██████▓░························
▓▓▓▓▓▓▓▓▒░······················
·········▒▓░····················
·········▒▓▓▒░··················
·············▒▓░················
·············▒██▓░··············
·············▒████▓░············
·············▒██████▓░··········
·············▒████████▓░········
·············▒██████████▓░······
·············▒████████████▓░····
·············▒██████████████▓░··
·············▒████████████████▓░
"""

import torch
import torch.nn.functional as F

import attnfuse
from attnfuse import SparseMask

lengths = torch.tensor([300, 130, 594])
tokens = int(lengths.sum())
starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
mask = SparseMask.from_ranges(starts, torch.arange(tokens) + 1, tokens)
print(mask)

q, k, v = torch.randn(3, 1, 4, tokens, 32)
out = attnfuse.attention(q, k, v, mask=mask)

documents = zip(*(x.split(lengths.tolist(), dim=2) for x in (q, k, v)), strict=True)
one_by_one = [F.scaled_dot_product_attention(q, k, v, is_causal=True) for q, k, v in documents]
torch.testing.assert_close(out, torch.cat(one_by_one, dim=2))
