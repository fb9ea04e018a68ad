"""The four layouts. Their names spell their axes: batch, heads, sequence, tokens and head dim."""

import operator

import torch
from torch import Tensor

from attnfuse_core.call import LAYOUTS, RESULTS, TENSORS, Options, Outputs, Tensors

_LSE_AXES = {x: operator.itemgetter(*map(x.index, "ht" if x == "thd" else "bhs")) for x in LAYOUTS}


def as_bhsd(x: Tensor, layout: str) -> Tensor:
    """A [B, H, S, D] view of x. Packed tokens appear as one long sequence."""
    if layout == "thd":
        return x.transpose(0, 1).unsqueeze(0)
    return x if layout == "bhsd" else x.permute([layout.index(axis) for axis in "bhsd"])


def from_bhsd(x: Tensor, layout: str) -> Tensor:
    """The inverse of `as_bhsd`."""
    if layout == "thd":
        return x.squeeze(0).transpose(0, 1)
    return x if layout == "bhsd" else x.permute(["bhsd".index(axis) for axis in layout])


def with_axes(x: Tensor, count: int) -> Tensor:
    """A view with leading axes of size 1 added, until it has that many."""
    return x[(None,) * (count - x.dim())]


def unexpanded(x: Tensor) -> Tensor:
    """A view in which each axis that was expanded has size 1 again."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride())]


def in_memory_order(x: Tensor, order: str | None) -> Tensor:
    """x, or a copy of it, that is dense in this order of its axes "bhsd". None is its own order."""
    if order is None:
        return x.contiguous()
    as_stored = from_bhsd(x, order)
    return x if as_stored.is_contiguous() else as_bhsd(as_stored.contiguous(), order)


def empty_in_order(like: Tensor, order: str | None) -> Tensor:
    """Uninitialised, and shaped like a result of `in_memory_order`."""
    if order is None:
        return like.new_empty(like.shape)
    return torch.empty_permuted(
        like.shape, ["bhsd".index(axis) for axis in order], dtype=like.dtype, device=like.device
    )


def bhsd_shape(x: Tensor, layout: str) -> tuple[int, int, int, int]:
    """The shape of `as_bhsd(x, layout)`, without the cost of making a view."""
    shape = x.shape
    if layout == "thd":
        return 1, shape[1], shape[0], shape[2]
    return shape[layout.index("b")], shape[layout.index("h")], shape[layout.index("s")], shape[3]


def token_axis(layout: str) -> int:
    return layout.index("t" if layout == "thd" else "s")


def kv_layout(tensors: Tensors, layout: str) -> str:
    """The layout of k and v. A pool of pages counts as a batch of them."""
    return layout if tensors.page_table is None else "bhsd"


def axes_of(name: str, layout: str, paged: bool) -> str:
    """The last axes of an argument or a result, in the letters of `TensorRow.axes`."""
    axes = (RESULTS[name] if name in RESULTS else TENSORS[name].axes).split("|")[-1]
    if axes not in ("Q", "K"):
        return axes
    if axes == "K" and paged:
        return "phsd"
    return layout.replace("s", axes.lower()).replace("t", axes.lower())


def out_dtype(tensors: Tensors, options: Options) -> torch.dtype:
    if tensors.descale is None:
        return tensors.q.dtype
    return torch.bfloat16 if options.out_dtype is None else options.out_dtype


def lse_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of `lse`, and of accumulation, for inputs of the given dtype."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def output_shapes(tensors: Tensors, layout: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of `out` and `lse`."""
    *rows, _ = tensors.q.shape
    return (*rows, tensors.v.shape[-1]), _LSE_AXES[layout](rows)


def empty_outputs(tensors: Tensors, layout: str, dtype: torch.dtype | None = None) -> Outputs:
    """Uninitialised outputs, by default of q's dtype. Both are contiguous, whatever the inputs."""
    q, (out_shape, lse_shape) = tensors.q, output_shapes(tensors, layout)
    # torch parses sizes that come one by one in half the time of a tuple.
    out = q.new_empty(*out_shape, dtype=dtype)
    return Outputs(out, q.new_empty(*lse_shape, dtype=lse_dtype(q.dtype)))
