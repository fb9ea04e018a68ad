"""The steps of building a mask whose sizes depend on data. As ops, they can be traced."""

import torch
from torch import Tensor

from attnfuse_core.runs import Runs, added, packed, unpacked
from attnfuse_core.sparse import OPEN_END, shape_of
from attnfuse_ops.masks.torch_private import size_from_data
from attnfuse_ops.namespace import LIBRARY, define

# `intervals` is [4, N], the fields of `Runs`. Those that overlap must be of different queries.
sparse_from_intervals = define(
    "sparse_from_intervals", "Tensor intervals, SymInt[] shape", "Tensor[]"
)
sparse_combined = define("sparse_combined", "Tensor[] a, Tensor[] b, bool union", "Tensor[]")


# Autograd can't save inference tensors, and a mask may later be used in training.
@torch.inference_mode(False)
def from_intervals(intervals: Tensor, shape: list[int]) -> list[Tensor]:
    runs = Runs(*intervals)
    runs = runs.kept(runs.begin < runs.end)
    runs = runs._replace(end=runs.end.where(runs.end < shape[3], OPEN_END))
    return packed(added(runs), *shape)


@torch.inference_mode(False)
def _combined(a: list[Tensor], b: list[Tensor], union: bool) -> list[Tensor]:
    shape = _common_shape(a, b)
    terms = [unpacked(queries, table, *shape[:3]) for queries, _, table in (a, b)]
    return packed(added(*terms, join=torch.bitwise_or if union else torch.bitwise_and), *shape)


def _common_shape(a: list[Tensor], b: list[Tensor]) -> list[int]:
    shapes = shape_of(*a[:2]), shape_of(*b[:2])
    if any(m != n and 1 not in (m, n) for m, n in zip(*shapes, strict=True)):
        raise ValueError(f"masks must broadcast to one shape, got {shapes[0]} and {shapes[1]}")
    return [n if m == 1 else m for m, n in zip(*shapes, strict=True)]


def fake_mask(like: Tensor, shape: list[int]) -> list[Tensor]:
    batch, heads, q_len, kv_len = shape
    runs = size_from_data(least=2)
    shapes = (batch, heads, q_len, 5), (batch, heads, 2, kv_len), (runs, 4)
    return [like.new_empty(each, dtype=torch.int32) for each in shapes]


LIBRARY.impl("sparse_from_intervals", from_intervals, "CompositeExplicitAutograd")
LIBRARY.impl("sparse_combined", _combined, "CompositeExplicitAutograd")
torch.library.register_fake(sparse_from_intervals, fake_mask, lib=LIBRARY)
torch.library.register_fake(
    sparse_combined, lambda a, b, union: fake_mask(a[0], _common_shape(a, b)), lib=LIBRARY
)
