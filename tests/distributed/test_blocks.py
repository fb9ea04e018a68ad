"""The blocks of all ranks, against the whole score matrix. No rank is started."""

import itertools

import pytest
import torch

from attnfuse_core import Problem
from attnfuse_distributed import all_gather, ring
from attnfuse_distributed.blocks import blocks_between
from attnfuse_distributed.shards import positions

BOUNDS = (None, 0, 1, 4, 9)


def _problem(q_len, kv_len, **fields):
    return Problem(torch.device("cpu"), torch.float32, 1, 1, 1, q_len, kv_len, 8, 8, 1.0, **fields)


def _distances(rows, keys, left, right, align):
    """How far past its row's diagonal each visible key lies."""
    offset = keys - rows if align == "bottom_right" else 0
    cells = {(i, j): j - i - offset for i in range(rows) for j in range(keys)}
    low, high = -(keys + rows if left is None else left), keys + rows if right is None else right
    return {cell: distance for cell, distance in cells.items() if low <= distance <= high}


@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
@pytest.mark.parametrize("lengths", [(12, 12), (6, 18), (18, 12)])
@pytest.mark.parametrize("has_alibi", [False, True])
def test_blocks_cover_each_visible_score_once(lengths, align, has_alibi):
    for left, right, order in itertools.product(BOUNDS, BOUNDS, ["zigzag", "contiguous"]):
        whole = _problem(*lengths, left=left, right=right, align=align, has_alibi=has_alibi)
        remaining = _distances(*lengths, left, right, align)
        for rank, other in itertools.product(range(3), repeat=2):
            chunks = positions(rank, 3, order, lengths[0]), positions(other, 3, order, lengths[1])
            rows, keys = ([*itertools.chain(*side)] for side in chunks)
            for block in blocks_between(whole, *chunks):
                assert min(block.left or 0, block.right or 0) >= 0
                seen = _distances(*block.shape, block.left, block.right, block.align)
                assert len({i for i, _ in seen}) == block.shape[0], "a row sees no key"
                for (i, j), distance in seen.items():
                    true = remaining.pop((rows[block.rows][i], keys[block.keys][j]))
                    if block.far_diagonal is not None:
                        assert true == j - i - block.far_diagonal
                        assert true * block.far_diagonal <= 0, "ALiBi bends inside the block"
                    elif has_alibi:
                        assert true == distance
        assert not remaining


@pytest.mark.parametrize("strategy", [ring, all_gather])
@pytest.mark.parametrize("size", [2, 3, 8])
def test_zigzag_gives_every_rank_the_same_causal_work(strategy, size):
    whole = _problem(48, 48, right=0)
    work = [
        sum(
            len(_distances(*block.shape, block.left, block.right, block.align))
            for block in strategy.blocks_of(whole, rank, size, "zigzag")
        )
        for rank in range(size)
    ]
    assert work == [48 * 49 // 2 // size] * size
