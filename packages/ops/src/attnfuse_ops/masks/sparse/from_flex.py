"""Takes a `BlockMask` apart for `sparse_from_blocks`."""

from typing import Any

import torch
from torch import Tensor

from attnfuse_core.sparse import OPEN_END
from attnfuse_ops.masks.sparse.block_masks import NO_PROGRAM, Blocks, converted, converted_uncached
from attnfuse_ops.masks.sparse.mask import SparseMask
from attnfuse_ops.masks.sparse.mask_program import MaskMod
from attnfuse_ops.masks.sparse.recording import Recording, Unrecordable
from attnfuse_ops.runtime.selection import warn_once
from attnfuse_ops.torch_private import not_traced


def as_sparse_mask(block_mask: Any, mask_mod: MaskMod | None, q: Tensor, k: Tensor) -> SparseMask:
    """Its full blocks, and what `mask_mod` allows of its partial ones."""
    lists = [block_mask.kv_num_blocks, block_mask.kv_indices]
    if block_mask.full_kv_num_blocks is not None:
        lists += [block_mask.full_kv_num_blocks, block_mask.full_kv_indices]
    size = [*block_mask.BLOCK_SIZE]
    # A block this large is torch's way to say "every score", whatever the lengths.
    lengths = [] if min(size) >= OPEN_END else [*block_mask.seq_lengths]
    # Under `jit.trace` they may be tensors. The op then refuses other lengths than the example's.
    lengths = [int(n) if isinstance(n, Tensor) else n for n in lengths]
    scores = torch.empty((*q.shape[:3], k.shape[2], 0), dtype=torch.bool, device=q.device)
    blocks = Blocks(lists, size, lengths, scores)
    if mask_mod is None:
        return SparseMask(*converted(blocks, NO_PROGRAM))
    if torch.compiler.is_dynamo_compiling():
        from attnfuse_ops.masks.sparse.under_dynamo import converted_in_graph

        return SparseMask(*converted_in_graph(blocks, mask_mod))
    return SparseMask(*_recorded(blocks, mask_mod))


@not_traced
def _recorded(blocks: Blocks, mask_mod: MaskMod) -> list[Tensor]:
    try:
        with Recording() as recording:
            seen = mask_mod(*recording.indices())
        program = recording.program(seen)
    except Unrecordable as stop:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            raise stop.refusal() from stop
        cause = stop.args[0]
    else:
        return converted(blocks, program)
    mask = converted_uncached(blocks, mask_mod)
    warn_once(f"mask_mod {cause}, so its BlockMask is converted at every call. Pass a SparseMask.")
    return mask
