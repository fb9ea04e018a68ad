"""Turns a call into the records that the kernels take.

It is given `direct.TensorMeta`s in place of tensors, so it reads only their metadata.
"""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from attnfuse_core import Problem, Tensors, kv_layout
from attnfuse_core.layout import bhsd_shape
from attnfuse_triton.direct import ALIGNMENT
from attnfuse_triton.kernels.blocks import part_widths
from attnfuse_triton.kernels.records import (
    Dropout,
    KernelInputs,
    Lists,
    PageTable,
    Scoring,
    SideLayout,
    Sparse,
    Term,
    Tokens,
    Variant,
    sealed,
)
from attnfuse_triton.tiles import Tile


def variant_of(problem: Problem) -> Variant:
    # Folding multiplies by the scale (or the cap) inside the softmax's exponent, where that is
    # free. The factor must be positive, so that the largest score stays so, and nothing may be
    # added to the scores. It also loses the last bits of large logits, which shows in float32.
    keeps_order = problem.softcap is not None or problem.scale >= torch.finfo(torch.float32).tiny
    has_addends = bool(problem.biases) or problem.has_alibi
    return Variant(
        head_dim=problem.head_dim,
        v_head_dim=problem.v_head_dim,
        group=problem.group,
        top_left=problem.align == "top_left",
        page_size=problem.page_size,
        reset_after=problem.reset_after,
        folded=keeps_order and not has_addends and problem.dtype != torch.float32,
    )


def kernel_inputs(problem: Problem, tensors: Tensors) -> KernelInputs:
    q, k, mask = tensors.q, tensors.k, tensors.mask
    pages, kv_len = None, problem.kv_len
    if (table := tensors.page_table) is not None:
        pages = PageTable(table, sealed(table.shape[1]), sealed(k.shape[0]))
        # Kernels clamp page numbers into the pool, so they must read nothing from an empty one.
        kv_len = kv_len if k.shape[0] else 0
    scoring = Scoring(problem.scale, problem.scale, None)
    if problem.softcap is not None:
        scoring = Scoring(problem.scale, problem.softcap, problem.scale / problem.softcap)
    dropout = None
    if problem.dropout:
        dropout = Dropout(tensors.seed, int(problem.dropout * 2**32), 1 / (1 - problem.dropout))
    kv_axes = kv_layout(tensors, problem.layout)
    return KernelInputs(
        q=tokens(q, problem.layout),
        k=tokens(k, kv_axes),
        v=tokens(tensors.v, kv_axes),
        k_scales=None if tensors.k_scale is None else tokens(tensors.k_scale, kv_axes),
        v_scales=None if tensors.v_scale is None else tokens(tensors.v_scale, kv_axes),
        k_center=None if tensors.k_center is None else tokens(tensors.k_center, "bhd"),
        heads=problem.q_heads,
        queries=_side(q, problem.q_len, tensors.q_lens, tensors.cu_seqlens_q),
        keys=_side(k, kv_len, tensors.kv_lens, tensors.cu_seqlens_kv),
        kv_starts=tensors.kv_starts,
        pages=pages,
        left=problem.left,
        right=problem.right,
        scoring=scoring,
        biases=tuple(_term(bias, "bhsd") for bias in tensors.biases),
        mask=None if mask is None else _term(mask, "bhsd"),
        sparse=_sparse(tensors),
        alibi=None if tensors.alibi is None else _term(tensors.alibi, "bh"),
        sinks=None if tensors.sinks is None else _term(tensors.sinks, "h"),
        dropout=dropout,
    )


def tokens(x: Tensor, layout: str) -> Tokens:
    batch, head, token, step = _strides(x, layout.replace("t", "s"))
    size = x.element_size()
    return Tokens(x, batch * size, head * size, token * size, step)


def descriptor(x: Tensor, layout: str, tile: Tile) -> TensorDescriptor | None:
    """A TMA descriptor for tiles of x. None if the tile uses none, or x's layout rules it out."""
    if not tile.descriptors:
        return None
    shape, size = bhsd_shape(x, layout), x.element_size()
    *strides, step = _strides(x, layout.replace("t", "s"))
    widths = part_widths(shape[3], 8 * size)
    # An axis of size 1 may have any stride, but descriptors check it.
    strides = [stride if n > 1 else ALIGNMENT for n, stride in zip(shape, strides, strict=False)]
    if (
        len(widths) > 1
        or step != 1
        or x.data_ptr() % ALIGNMENT
        or not all(0 < n < 2**31 for n in shape)
        or not all(0 < n * size < 2**40 and n * size % ALIGNMENT == 0 for n in strides)
    ):
        return None
    return TensorDescriptor(x, list(shape), [*strides, 1], [1, 1, tile.step, widths[0]])


def _side(x: Tensor, longest: int, lens: Tensor | None, offsets: Tensor | None) -> SideLayout:
    return SideLayout(
        sealed(longest), sealed(longest if offsets is None else x.shape[0]), lens, offsets
    )


def _sparse(tensors: Tensors) -> Sparse | None:
    queries, keys, runs = tensors.sparse_queries, tensors.sparse_keys, tensors.sparse_runs
    if queries is None or keys is None or runs is None:
        return None
    return Sparse(_lists(queries, "bhsd"), _lists(keys, "bhds"), runs, sealed(runs.shape[0]))


def _lists(x: Tensor, axes: str) -> Lists:
    return Lists(x, *map(sealed, _strides(x, axes)))


def _term(x: Tensor, axes: str) -> Term:
    batch, head, query, step = _strides(x, axes)
    size = x.element_size()
    row_bytes = x.shape[-1] * size if step else 0
    has_axes = tl.constexpr(query != 0), tl.constexpr(step != 0)
    return Term(x, batch * size, head * size, query * size, step, row_bytes, *has_axes)


def _strides(x: Tensor, axes: str) -> Sequence[int]:
    """In the order "bhsd", and 0 for an axis that is of size 1 or, as in broadcasting, missing."""
    found = zip(reversed(axes), reversed(x.shape), reversed(x.stride()), strict=False)
    strides = {axis: stride for axis, size, stride in found if size != 1}
    return [strides.get(axis, 0) for axis in "bhsd"]
