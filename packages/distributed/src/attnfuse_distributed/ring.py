"""Ring attention: queries stay put, while keys and values pass round, overlapped with compute."""

import functools
from collections.abc import Iterator

from torch import Tensor

from attnfuse_core import Problem
from attnfuse_distributed.blocks import ScoreBlock, blocks_between
from attnfuse_distributed.group import Group, wait
from attnfuse_distributed.partial import GradientSummer, OutputMerger
from attnfuse_distributed.shards import positions


def blocks_of(whole: Problem, rank: int, size: int, order: str) -> list[ScoreBlock]:
    return [block for step in range(size) for block in _blocks_at(step, whole, rank, size, order)]


def forward(merged: OutputMerger, group: Group, order: str) -> None:
    for _, blocks, k, v in _visits(merged, group, order):
        merged.add(blocks, k, v)


def backward(summed: GradientSummer, group: Group, order: str) -> list[Tensor]:
    """The gradients of k and v, which travel the ring behind them and back to their owner."""
    arriving: list[Tensor] = []
    for hops, blocks, k, v in _visits(summed, group, order):
        sums = summed.add(blocks, k, v)
        for index in range(len(arriving)):
            sums[index] += wait(arriving.pop(0))
        arriving = [group.shift(x, hops) for x in sums] if hops % group.size else sums
        del sums
    return [wait(x) for x in arriving]


def _visits(
    work: OutputMerger | GradientSummer, group: Group, order: str
) -> Iterator[tuple[int, list[ScoreBlock], Tensor, Tensor]]:
    """At each stop: the hops to the next, the blocks, and the keys and values that are here."""
    stops = _stops(work.whole, group.size, order)
    here = [work.tensors.k.contiguous(), work.tensors.v.contiguous()]
    for step, following in zip(stops, [*stops[1:], group.size], strict=True):
        hops = following - step
        arriving = [group.shift(x, hops) for x in here] if following < group.size else []
        yield hops, _blocks_at(step, work.whole, group.rank, group.size, order), here[0], here[1]
        here = [wait(x) for x in arriving]


@functools.lru_cache(maxsize=256)
def _stops(whole: Problem, size: int, order: str) -> tuple[int, ...]:
    """The steps at which some rank has work. One hop skips those that a window leaves idle."""
    return tuple(
        step
        for step in range(size)
        if step == 0 or any(_blocks_at(step, whole, rank, size, order) for rank in range(size))
    )


def _blocks_at(step: int, whole: Problem, rank: int, size: int, order: str) -> list[ScoreBlock]:
    rows = positions(rank, size, order, whole.q_len)
    return blocks_between(whole, rows, positions((rank - step) % size, size, order, whole.kv_len))
