"""Which probabilities dropout keeps: a pure function of the seed and each element's indices.

Element (b, h, i, j) reads word `j % 4` of Philox4x32-10 (Salmon et al., 2011) at counter
`(j // 4, i, h, b)`, with the seed's low and high halves as the key. It is kept if that word is at
least `floor(dropout * 2**32)`. Layout, padding and tiling therefore never change the mask.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnfuse_core.problem import Problem
from attnfuse_core.sequences import Indices

KEYS_PER_DRAW = 4
_WORD = 0xFFFFFFFF


def philox(counter: Sequence[Tensor], seed: Tensor) -> list[Tensor]:
    """Four random words from four counter words. Each word is 32 bits held in an int64."""
    c0, c1, c2, c3 = counter
    key0, key1 = seed, seed >> 32
    for _ in range(10):
        # These products may wrap around, which leaves all 64 bits right.
        first, second = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c2 = ((second >> 32) ^ c1 ^ key0) & _WORD, ((first >> 32) ^ c3 ^ key1) & _WORD
        c1, c3 = second & _WORD, first & _WORD
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return [c0, c1, c2, c3]


def keep_mask(problem: Problem, seed: Tensor, indices: Indices | None = None) -> Tensor:
    """[B, Hq, Sq, Skv]: True where a probability survives."""
    return keep_mask_at(Indices.of(problem) if indices is None else indices, problem.dropout, seed)


def keep_mask_at(indices: Sequence[Tensor], dropout: float, seed: Tensor) -> Tensor:
    """The same for these indices along each of the four axes."""
    *rows, keys = indices
    b, h, i, quad = torch.meshgrid([*rows, keys[::KEYS_PER_DRAW] // KEYS_PER_DRAW], indexing="ij")
    kept = [word >= int(dropout * 2**32) for word in philox((quad, i, h, b), seed)]
    return torch.stack(kept, dim=-1).flatten(-2)[..., : keys.shape[0]]
