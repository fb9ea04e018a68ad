"""`sparse_from_blocks` in ATen operators.

Its results go only to attention, whose ATen form would make them dense at once. So a dense boolean
mask travels in the place of `sparse_queries`, and `with_dense_mask` moves it to `mask`.
"""

from typing import Any

import torch
from torch import Tensor

from attnfuse_core import Tensors
from attnfuse_core.runs import ceil_div
from attnfuse_core.scores import over_every_score
from attnfuse_export.torch_private import vmap_in_a_rule
from attnfuse_ops.masks.sparse.block_masks import split


def as_booleans(*arguments: Any) -> list[Tensor]:
    blocks, program = split(arguments)
    shape, (height, width) = blocks.shape_for(program), blocks.block_size
    b, h, i, j = (torch.arange(n, device=blocks.scores.device) for n in shape)
    columns = ceil_div(shape[3], width)

    def listed(counts: Tensor, indices: Tensor) -> Tensor:
        """The grid has a spare column for unused indices, and a spare row for unlisted queries."""
        batch, heads, rows, room = indices.shape
        places = indices.long().where(torch.arange(room, device=i.device) < counts, columns)
        grid = places.new_zeros(batch, heads, rows + 1, columns + 1).scatter(3, places, 1) > 0
        return grid.index_select(2, (i // height).clamp(max=rows)).index_select(3, j // width)

    seen, *full = (listed(*pair) for pair in blocks.listed())
    if program.text:
        with vmap_in_a_rule():
            seen = seen & over_every_score(program.function())(b, h, i, j)
    seen = seen | full[0] if full else seen
    return [seen, *(i.new_zeros(size, dtype=torch.int32) for size in ((1, 1, 2, 1), (2, 4)))]


def with_dense_mask(tensors: Tensors) -> Tensors:
    seen = tensors.sparse_queries
    if seen is None or seen.dtype != torch.bool:
        return tensors
    return tensors._replace(mask=seen, sparse_queries=None, sparse_keys=None, sparse_runs=None)
