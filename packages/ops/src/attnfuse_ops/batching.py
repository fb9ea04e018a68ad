"""The ops under `torch.vmap`. Samples become more heads where that is exact, or else a loop."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from attnfuse_core import Options, Tensors, check_call, kv_layout
from attnfuse_ops.fp8 import attention_fp8
from attnfuse_ops.library import LIBRARY, attention_backward, attention_forward


def loop(op: Callable[..., Any], info: Any, dims: Any, *inputs: Any, **settings: Any) -> Any:
    """A batching rule for any op: one call for each sample."""
    if info.batch_size == 0:
        raise ValueError("vmap over this attention needs at least one sample, got 0")

    def sample(n: int) -> Any:
        return tree_map(lambda x, dim: x if dim is None else x.select(dim, n), inputs, dims)

    results = [op(*sample(n), **settings) for n in range(info.batch_size)]
    return tree_map(lambda *each: torch.stack(each), *results), 0


class _Heads:
    """Lays the samples of a call side by side, along each tensor's axis of heads."""

    def __init__(self, samples: int, tensors: Tensors, dims: Tensors, layout: str) -> None:
        self.samples, self.tensors, self.dims = samples, tensors, dims
        self.out, kv = (
            axes.index("h") - len(axes) for axes in (layout, kv_layout(tensors, layout))
        )
        self.axes = {"q": self.out, "k": kv, "v": kv, "alibi": -1, "sinks": -1}

    def can_fold(self, options: Options) -> bool:
        """All else must be the same for each head. Dropout's mask is not."""
        tensors, dims = self.tensors, self.dims
        shared = [
            (x, dim)
            for name, x, dim in zip(Tensors._fields, tensors, dims, strict=True)
            if name not in self.axes and isinstance(x, Tensor)
        ]
        shared += zip(tensors.biases, dims.biases, strict=True)
        return (
            self.samples > 0
            and not options.dropout
            and "bias" not in options.gradients
            and all(dim is None and (x.dim() < 3 or x.shape[-3] == 1) for x, dim in shared)
        )

    def folded_tensors(self) -> Tensors:
        present = {name: x for name in self.axes if (x := getattr(self.tensors, name)) is not None}
        folded: dict[str, Any] = {
            name: self.fold(x, getattr(self.dims, name), self.axes[name])
            for name, x in present.items()
        }
        return self.tensors._replace(**folded)

    def fold(self, x: Tensor, dim: int | None, axis: int) -> Tensor:
        if dim is None:
            x, dim = x.expand(self.samples, *x.shape), 0
        return x.movedim(dim, axis - 1).flatten(axis - 1, axis)

    def unfold(self, x: Tensor, axis: int) -> Tensor:
        heads = x.shape[axis] // self.samples
        return x.unflatten(axis, (self.samples, heads)).movedim(axis - 1, 0)


_LSE_HEADS = -2


def _heads(info: Any, dims: Any, inputs: Any, settings: dict[str, Any]) -> _Heads | None:
    """None for a call that takes a loop. One sample's checks also run first, on its own shapes."""
    options = Options(**settings)
    tensors, dims = Tensors(*inputs), Tensors(*dims)
    check_call(tree_map(_first_sample, tensors, dims), options)
    heads = _Heads(info.batch_size, tensors, dims, options.layout)
    return heads if heads.can_fold(options) else None


def _first_sample(x: Tensor, dim: int | None) -> Tensor:
    if dim is None:
        return x
    return x.new_empty(()).expand([n for axis, n in enumerate(x.shape) if axis != dim])


def _forward(info: Any, dims: Any, *inputs: Any, **settings: Any) -> Any:
    if (heads := _heads(info, dims, inputs, settings)) is None:
        return loop(attention_forward, info, dims, *inputs, **settings)
    out, lse = attention_forward(*heads.folded_tensors(), **settings)
    return (heads.unfold(out, heads.out), heads.unfold(lse, _LSE_HEADS)), 0


def _backward(info: Any, dims: Any, *inputs: Any, **settings: Any) -> Any:
    if (heads := _heads(info, dims[4:], inputs[4:], settings)) is None:
        return loop(attention_backward, info, dims, *inputs, **settings)
    outputs = [
        None if x is None else heads.fold(x, dim, axis)
        for x, dim, axis in zip(inputs, dims, 2 * [heads.out, _LSE_HEADS], strict=False)
    ]
    gradients = attention_backward(*outputs, *heads.folded_tensors(), **settings)
    names = Options(**settings).gradients.split(",")
    return [heads.unfold(x, heads.axes[n]) for x, n in zip(gradients, names, strict=False)], 0


torch.library.register_vmap(attention_forward, _forward, lib=LIBRARY)
torch.library.register_vmap(attention_backward, _backward, lib=LIBRARY)
torch.library.register_vmap(attention_fp8, functools.partial(loop, attention_fp8), lib=LIBRARY)
