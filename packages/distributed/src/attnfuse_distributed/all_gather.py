"""Every rank gathers all keys and values. Backward gathers them again, so no layer keeps them."""

from torch import Tensor

from attnfuse_core import Problem
from attnfuse_distributed.blocks import ScoreBlock, blocks_between
from attnfuse_distributed.group import Group, wait
from attnfuse_distributed.partial import GradientSummer, OutputMerger
from attnfuse_distributed.shards import join, positions, split


def blocks_of(whole: Problem, rank: int, size: int, order: str) -> list[ScoreBlock]:
    return blocks_between(whole, positions(rank, size, order, whole.q_len), [range(whole.kv_len)])


def forward(merged: OutputMerger, group: Group, order: str) -> None:
    blocks = blocks_of(merged.whole, group.rank, group.size, order)
    merged.add(blocks, *_gather(merged, group, order))


def backward(summed: GradientSummer, group: Group, order: str) -> list[Tensor]:
    """Returns the gradients of k and v."""
    blocks = blocks_of(summed.whole, group.rank, group.size, order)
    sums = summed.add(blocks, *_gather(summed, group, order))
    dim = summed.whole.layout.index("s")
    arriving = [group.reduce_scatter(split(x, group.size, order, dim)) for x in sums]
    return [wait(x)[0] for x in arriving]


def _gather(work: OutputMerger | GradientSummer, group: Group, order: str) -> list[Tensor]:
    arriving = [group.all_gather(x) for x in (work.tensors.k, work.tensors.v)]
    return [join(wait(x), order, work.whole.layout.index("s")) for x in arriving]
