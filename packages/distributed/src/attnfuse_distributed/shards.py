"""Which tokens each rank holds.

"contiguous" gives rank r of n the r-th of n chunks. "zigzag" gives it chunks r and 2n-1-r of 2n,
as TransformerEngine does: an early chunk and a late one, which evens out causal work.
"""

from typing import Any

import torch
from torch import Tensor

from attnfuse_distributed.checks import refuse_forward_mode
from attnfuse_distributed.group import Group, wait

_DEFAULT_ORDERS = {"ring": "zigzag", "all_gather": "zigzag", "all_to_all": "contiguous"}
_CHUNKS_PER_RANK = {"zigzag": 2, "contiguous": 1}


def shard_sequence(
    x: Tensor, group: Any, strategy: str, dim: int, *, order: str | None = None
) -> Tensor:
    """This rank's shard of x, which every rank holds whole. Nothing is communicated.

    In "contiguous" order, rank r of n gets the r-th of n chunks. In "zigzag" order, it gets chunks
    r and 2n-1-r of 2n, which evens out causal work. The number of chunks must divide the length.

    Args:
        x: Anything with a sequence axis: tokens, positions, activations.
        group, strategy, order: As for `context_parallel_attention`.
        dim: The sequence axis.
    """
    ranks, order = Group.of(group), order_for(strategy, order)
    chunks = _CHUNKS_PER_RANK[order] * ranks.size
    if x.shape[dim] % chunks != 0:
        raise ValueError(
            f"{order} order over {ranks.size} ranks needs a length that {chunks} divides, "
            f"got {x.shape[dim]} (dimension {dim} of shape {tuple(x.shape)})"
        )
    length = x.shape[dim] // chunks
    held = _chunks_of(ranks.rank, ranks.size, order)
    return torch.cat([x.narrow(dim, chunk * length, length) for chunk in held], dim)


def unshard_sequence(
    x: Tensor, group: Any, strategy: str, dim: int, *, order: str | None = None
) -> Tensor:
    """The inverse of `shard_sequence`: the whole sequence, on every rank.

    Backward sums the gradients of all ranks' copies.
    """
    ranks, order = Group.of(group), order_for(strategy, order)
    check_shard("x", x.shape[dim], order)
    refuse_forward_mode([x])
    return join(wait(ranks.all_gather(x)), order, dim % x.dim())


def order_for(strategy: str, order: str | None) -> str:
    if strategy not in _DEFAULT_ORDERS:
        raise ValueError(f"strategy must be one of {tuple(_DEFAULT_ORDERS)}, got {strategy!r}")
    if order is not None and order not in _CHUNKS_PER_RANK:
        raise ValueError(f"order must be None or one of {tuple(_CHUNKS_PER_RANK)}, got {order!r}")
    return order or _DEFAULT_ORDERS[strategy]


def check_shard(name: str, length: int, order: str) -> None:
    if length % _CHUNKS_PER_RANK[order] != 0:
        raise ValueError(
            f"{name} must hold two chunks of one length in {order} order, got {length} tokens"
        )


def positions(rank: int, size: int, order: str, length: int) -> list[range]:
    """Where in a sequence of this length each chunk of a rank's shard lies."""
    each = length // (_CHUNKS_PER_RANK[order] * size)
    return [range(chunk * each, (chunk + 1) * each) for chunk in _chunks_of(rank, size, order)]


def split(x: Tensor, size: int, order: str, dim: int) -> Tensor:
    """Every rank's shard of x, stacked."""
    if order == "contiguous":
        return x.unflatten(dim, (size, x.shape[dim] // size)).movedim(dim, 0)
    early, late = (split(half, size, "contiguous", dim) for half in _halves(x, dim))
    return torch.cat([early, late.flip(0)], dim + 1)


def join(shards: Tensor, order: str, dim: int) -> Tensor:
    """The inverse of `split`."""
    if order == "zigzag":
        early, late = _halves(shards, dim + 1)
        shards = torch.cat([early, late.flip(0)])
    return shards.movedim(0, dim).flatten(dim, dim + 1)


def _chunks_of(rank: int, size: int, order: str) -> list[int]:
    return [rank, 2 * size - 1 - rank] if order == "zigzag" else [rank]


def _halves(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return x.unflatten(dim, (2, x.shape[dim] // 2)).unbind(dim)
