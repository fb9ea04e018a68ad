"""What differs between the ranks of one program."""

import torch
from torch import Tensor

from attnfuse_ops.namespace import LIBRARY, define
from attnfuse_ops.torch_private import group_named

# Ranks can share compiled code through torch's caches, so a graph asks for its rank as it runs.
rank_in = define("rank_in", "Tensor like, str group", "Tensor")


def seed_of_rank(seed: Tensor, rank: int | Tensor) -> Tensor:
    """Ranks are often seeded alike, and must not drop alike. The low word is left to each."""
    return seed ^ (rank * 2**32)


def _rank_now(like: Tensor, group: str) -> Tensor:
    rank = group_named(group).rank()
    return like.new_full((), rank, dtype=torch.int64)


LIBRARY.impl("rank_in", _rank_now, "CompositeExplicitAutograd")
torch.library.register_fake(
    rank_in, lambda like, group: like.new_empty((), dtype=torch.int64), lib=LIBRARY
)
