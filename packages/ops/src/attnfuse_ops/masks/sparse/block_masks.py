"""Converts one of FlexAttention's `BlockMask`s to a `SparseMask`, and caches the result.

The op takes all that the mask depends on, and looks it up by value. So eager, compiled and exported
code share one memo, and a checkpoint's recomputation sees the same ops as its forward.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnfuse_core.layout import with_axes
from attnfuse_core.symbols import can_broadcast, certainly
from attnfuse_ops._native import Snapshot
from attnfuse_ops.masks.sparse import intervals
from attnfuse_ops.masks.sparse.mask import one_boolean
from attnfuse_ops.masks.sparse.mask_program import MaskMod, MaskProgram
from attnfuse_ops.masks.sparse.ops import fake_mask, from_intervals
from attnfuse_ops.masks.sparse.reads import Reads, whole_snapshot
from attnfuse_ops.namespace import LIBRARY, define
from attnfuse_ops.runtime.memo import Entry, enter
from attnfuse_ops.torch_private import autograd_in_a_kernel, tree_map

# Its arguments are the fields of `Blocks` and of `MaskProgram`.
sparse_from_blocks = define(
    "sparse_from_blocks",
    "Tensor[] lists, SymInt[] block_size, SymInt[] lengths, Tensor scores, "
    "str mask_program, Tensor[] captured",
    "Tensor[]",
)
NO_PROGRAM = MaskProgram("", [])  # With no mask_mod, partial blocks are fully visible.
PENDING = "pending"  # The text while Dynamo traces, before the function has been recorded.


class Blocks(NamedTuple):
    """What a `BlockMask` lists, and the call that it is for."""

    lists: Sequence[Tensor]  # counts and indices of partial blocks, and perhaps of full ones
    block_size: Sequence[int]
    lengths: Sequence[int]  # the BlockMask's seq_lengths, if it has any
    scores: Tensor  # [B, Hq, Sq, Skv, 0]. Unlike numbers, its sizes follow a traced model's inputs.

    def listed(self) -> list[tuple[Tensor, Tensor]]:
        """Counts as [B, H, rows, 1], and indices as [B, H, rows, n]."""
        pairs = zip(self.lists[::2], self.lists[1::2], strict=True)
        return [(with_axes(counts[..., None], 4), with_axes(x, 4)) for counts, x in pairs]

    def shape_for(self, program: MaskProgram | None) -> list[int]:
        """The mask's shape, checked against the call. With no program, any axis may vary."""
        *planes, q_len, kv_len, _ = self.scores.shape
        if any(certainly(m != n) for m, n in zip(self.lengths, (q_len, kv_len), strict=False)):
            raise ValueError(
                f"block_mask was made for {self.lengths[0]} queries and {self.lengths[1]} keys, "
                f"got {q_len} and {kv_len}"
            )
        shape = [1, 1, q_len, kv_len]
        for axis, size in enumerate(planes):
            listed = [(1, 1, *x.shape)[axis - 3 - n % 2] for n, x in enumerate(self.lists)]
            if not all(can_broadcast(n, size) for n in listed):
                raise ValueError(
                    f"block_mask's batch and heads must each be 1 or those of {tuple(planes)}, "
                    f"got lists of shape {tuple(self.lists[1].shape)}"
                )
            is_read = program is None or (program.text != "" and program.varies_along(axis))
            if is_read or not all(certainly(n == 1) for n in listed):
                shape[axis] = size
        return shape


class _Conversion(NamedTuple):
    key: tuple[Any, ...]
    snapshots: list[Snapshot]  # of the lists, and then of the captured tensors
    mask: list[Tensor]


# The latest conversions, which live as long as the memory of their BlockMask's indices.
_MEMO: weakref.WeakKeyDictionary[Any, list[_Conversion]] = weakref.WeakKeyDictionary()
_ENTRIES_PER_MASK = 4  # Layers may share a BlockMask, but differ in heads or captured tensors.


def converted(blocks: Blocks, program: MaskProgram) -> list[Tensor]:
    """The tensors of a `SparseMask`."""
    mask = None if is_dynamo_compiling() else enter(_bind, (blocks, program))
    return mask or sparse_from_blocks(*blocks, *program)


def _bind(blocks: Blocks, program: MaskProgram) -> Entry:
    return Entry(_cached_conversion)


def converted_uncached(blocks: Blocks, mask_mod: MaskMod) -> list[Tensor]:
    """Converts for a `mask_mod` that can't be recorded, so has no key to be cached under."""
    in_tiles = intervals.over_tiles(lambda *indices: one_boolean(mask_mod(*indices)))
    return _convert(blocks, blocks.shape_for(None), in_tiles)


def _cached_conversion(blocks: Blocks, program: MaskProgram) -> list[Tensor]:
    key = program.text, *blocks.block_size, *blocks.lengths, blocks.scores.shape, len(blocks.lists)
    inputs, storage = (*blocks.lists, *program.captured), blocks.lists[1].untyped_storage()
    known = _MEMO.get(storage, [])
    for each in known:
        if each.key == key and all(map(Snapshot.matches, each.snapshots, inputs)):
            return each.mask

    if away := [x.device for x in inputs if not x.is_cpu]:
        raise ValueError(f"block_mask and all it reads must be on query's device, got {away[0]}")
    # This also lets vmap into a kernel, and leaves inference mode so that the mask can train.
    with autograd_in_a_kernel(), torch.no_grad():
        reads = Reads(program) if program.text else None
        mask = _convert(blocks, blocks.shape_for(program), reads.seen_in_tiles if reads else None)
        snapshots = [*map(whole_snapshot, blocks.lists), *(reads.snapshots() if reads else [])]
    _MEMO[storage] = [_Conversion(key, snapshots, mask), *known[: _ENTRIES_PER_MASK - 1]]
    return mask


def _convert(
    blocks: Blocks, shape: list[int], in_tiles: Callable[..., Tensor] | None
) -> list[Tensor]:
    found = intervals.of_blocks(blocks.listed(), blocks.block_size, shape, in_tiles)
    return from_intervals(found, shape)


def split(arguments: Sequence[Any]) -> tuple[Blocks, MaskProgram]:
    """The op's arguments, by name."""
    return Blocks(*arguments[:-2]), MaskProgram(*arguments[-2:])


def _kernel(*arguments: Any) -> list[Tensor]:
    # A compiler may reuse the memory of an op's results.
    return [x.clone() for x in _cached_conversion(*split(arguments))]


def _fake(*arguments: Any) -> list[Tensor]:
    blocks, program = split(arguments)
    return fake_mask(blocks.scores, blocks.shape_for(None if program.text == PENDING else program))


def _mapped(info: Any, dims: Any, *arguments: Any) -> tuple[list[Tensor], list[int]]:
    """The vmap rule: a mask for each sample. Shorter tables repeat their unused last run."""

    def sample(n: int) -> list[Tensor]:
        given = tree_map(lambda x, dim: x if dim is None else x.select(dim, n), arguments, dims)
        return sparse_from_blocks(*given)

    queries, keys, tables = zip(*map(sample, range(info.batch_size)), strict=True)
    rows = torch.arange(max(map(len, tables)), device=tables[0].device)
    padded = [table[rows.clamp(max=len(table) - 1)] for table in tables]
    return [torch.stack(queries), torch.stack(keys), torch.stack(padded)], [0, 0, 0]


LIBRARY.impl("sparse_from_blocks", _kernel, "CompositeExplicitAutograd")
torch.library.register_fake(sparse_from_blocks, _fake, lib=LIBRARY)
torch.library.register_vmap(sparse_from_blocks, _mapped, lib=LIBRARY)
