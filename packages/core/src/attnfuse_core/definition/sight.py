"""Which keys each query sees, and how far off they lie."""

import functools

import torch
from torch import Tensor

from attnfuse_core.call import Tensors
from attnfuse_core.definition.sequences import Sequences
from attnfuse_core.problem import Problem
from attnfuse_core.sparse import mask_at


class Sight:
    """`visible` broadcasts to [B, H, Sq, Skv]. It is None if nothing can hide a key."""

    def __init__(
        self, problem: Problem, tensors: Tensors, queries: Sequences, keys: Sequences
    ) -> None:
        diagonal = queries.positions[None]
        if problem.align == "bottom_right":
            diagonal = diagonal + keys.lengths - queries.lengths
        self._diagonal, self._positions = diagonal[:, None, :, None], keys.positions

        rules = []
        if queries.is_padded or keys.is_padded:
            rules += [queries.real[:, None, :, None], keys.real[:, None, None, :]]
        if tensors.kv_starts is not None:
            rules.append(keys.positions >= tensors.kv_starts[:, None, None, None])
        if tensors.mask is not None and problem.reset_after is None:
            rules.append(tensors.mask)
        if tensors.sparse_queries is not None and tensors.sparse_runs is not None:
            rules.append(mask_at(tensors.sparse_queries, tensors.sparse_runs, keys.positions))
        if problem.left is not None:
            rules.append(keys.positions >= self._diagonal - problem.left)
        if problem.right is not None:
            rules.append(keys.positions <= self._diagonal + problem.right)
        rules += [bias != -torch.inf for bias in tensors.biases[problem.reset_after or 0 :]]
        self.visible: Tensor | None = (
            torch.atleast_2d(functools.reduce(torch.bitwise_and, rules)) if rules else None
        )

    def distance(self) -> Tensor:
        """How far each key lies from its query's diagonal."""
        return (self._positions - self._diagonal).abs()
