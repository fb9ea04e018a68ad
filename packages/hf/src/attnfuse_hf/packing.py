"""Turns packed rows into offsets. How many there are depends on data, so this is an op."""

import torch
from torch import Tensor

from attnfuse_ops.masks.torch_private import size_from_data


@torch.library.custom_op(
    "attnfuse::sequence_offsets", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def sequence_offsets(ids: Tensor) -> Tensor:
    """From each token's sequence, [B, S], the `cu_seqlens` of those rows laid end to end.

    It waits for a GPU, once for all of a model's layers.
    """
    starts = torch.ones(ids.numel() + 1, dtype=torch.bool, device=ids.device)
    starts[:-1].view(ids.shape)[:, 1:] = ids[:, 1:] != ids[:, :-1]
    return starts.nonzero()[:, 0].int()


@sequence_offsets.register_fake
def _(ids: Tensor) -> Tensor:
    return ids.new_empty(size_from_data(least=2), dtype=torch.int32)
