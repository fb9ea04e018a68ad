"""The ops under `torch.vmap`. Samples become more heads where that is exact, or else a loop."""

import functools
import types
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import Options, Tensors, check_call
from attnfuse_core.call import RESULTS, TENSORS, argument_of
from attnfuse_core.layout import axes_of
from attnfuse_ops.library.derivatives import Derivative, in_two_calls, shaped_like
from attnfuse_ops.library.schemas import (
    attention_backward,
    attention_derivative,
    attention_forward,
    attention_fp8,
)
from attnfuse_ops.namespace import LIBRARY
from attnfuse_ops.torch_private import (
    legacy_batched,
    legacy_level,
    legacy_samples,
    tree_leaves,
    tree_map,
)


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
        self.samples, self.tensors, self.dims, self.layout = samples, tensors, dims, layout

    def axis(self, name: str) -> int | None:
        """Where an argument or a result has its heads, counted from the end."""
        axes = axes_of(argument_of(name), self.layout, self.tensors.page_table is not None)
        return axes.index("h") - len(axes) if "h" in axes else None

    def folds(self, name: str) -> bool:
        """One that may broadcast over heads would have to be copied for each."""
        return self.axis(name) is not None and not TENSORS[argument_of(name)].broadcasts

    def can_fold(self, options: Options, moving: Collection[str]) -> bool:
        """All else must be the same for each head, and not be differentiated by."""
        moving = [*moving, *options.gradients.split(",")]
        dims = dict(zip(self.tensors.flattened_names(), self.dims.flattened(), strict=True))

        def is_shared(name: str, x: Tensor) -> bool:
            axis = self.axis(name)
            has_heads = axis is not None and x.dim() >= -axis and x.shape[axis] != 1
            return dims[name] is None and not has_heads and name not in moving

        fit = (self.folds(name) or is_shared(name, x) for name, x in self.tensors.named().items())
        counts_heads = options.dropout or options.score_program is not None
        return self.samples > 0 and not counts_heads and all(fit)

    def folded_tensors(self) -> Tensors:
        folded: dict[str, Any] = {
            name: self.fold(name, x, getattr(self.dims, name))
            for name, x in self.tensors.named().items()
            if self.folds(name)
        }
        return self.tensors._replace(**folded)

    def fold(self, name: str, x: Tensor, dim: int | None) -> Tensor:
        axis = self._axis_of_heads(name)
        if dim is None:
            x, dim = x.expand(self.samples, *x.shape), 0
        return x.movedim(dim, axis - 1).flatten(axis - 1, axis)

    def unfold(self, name: str, x: Tensor) -> Tensor:
        axis = self._axis_of_heads(name)
        heads = x.shape[axis] // self.samples
        return x.unflatten(axis, (self.samples, heads)).movedim(axis - 1, 0)

    def _axis_of_heads(self, name: str) -> int:
        axis = self.axis(name)
        assert axis is not None, f"{name} has no heads"
        return axis


def _heads(
    info: Any, dims: Any, inputs: Any, settings: dict[str, Any], moving: Collection[str] = ()
) -> _Heads | None:
    """None for a call that takes a loop. One sample's checks also run first, on its own shapes."""
    options = Options(**settings)
    tensors, dims = Tensors(*inputs), Tensors(*dims)
    check_call(tree_map(_first_sample, tensors, dims), options)
    heads = _Heads(info.batch_size, tensors, dims, options.layout)
    return heads if heads.can_fold(options, moving) else None


def _first_sample(x: Tensor, dim: int | None) -> Tensor:
    if dim is None:
        return x
    return x.new_empty(()).expand([n for axis, n in enumerate(x.shape) if axis != dim])


def _forward(info: Any, dims: Any, *inputs: Any, **settings: Any) -> Any:
    if (heads := _heads(info, dims, inputs, settings)) is None:
        return loop(attention_forward, info, dims, *inputs, **settings)
    out, lse = attention_forward(*heads.folded_tensors(), **settings)
    return (heads.unfold("out", out), heads.unfold("lse", lse)), 0


def _folded_results(heads: _Heads, results: Any, dims: Any) -> list[Tensor | None]:
    return [
        None if x is None else heads.fold(name, x, dim)
        for name, x, dim in zip(RESULTS, results, dims, strict=False)
    ]


def _backward(info: Any, dims: Any, *inputs: Any, **settings: Any) -> Any:
    count = len(RESULTS)
    if (heads := _heads(info, dims[count:], inputs[count:], settings)) is None:
        return loop(attention_backward, info, dims, *inputs, **settings)
    results = _folded_results(heads, inputs, dims)
    gradients = attention_backward(*results, *heads.folded_tensors(), **settings)
    names = Options(**settings).gradients.split(",")
    return [heads.unfold(n, x) for x, n in zip(gradients, names, strict=False)], 0


def _derivative(info: Any, dims: Any, *inputs: Any, **settings: Any) -> Any:
    call, mapped = Derivative.of(inputs), Derivative.of((inputs[0], *dims[1:]))
    moving = [shaped_like(name) for step in call.path for name in step]
    if (heads := _heads(info, mapped.tensors, call.tensors, settings, moving)) is None:
        return loop(attention_derivative, info, dims, *inputs, **settings)
    directions = list(map(heads.fold, moving, call.directions, dims[1]))
    weights = _folded_results(heads, call.weights, mapped.weights)
    folded = Derivative(call.path, directions, weights, heads.folded_tensors())
    found = attention_derivative(*folded.arguments(), **settings)
    return list(map(heads.unfold, map(shaped_like, call.path[-1]), found)), 0


def _under_older_vmap(op: Any, *inputs: Any, **settings: Any) -> Any:
    """`is_grads_batched` runs on torch's older vmap. This hands its samples to the same rules."""
    levels = tree_map(lambda x: legacy_level(x) if isinstance(x, Tensor) else 0, inputs)
    level = max(tree_leaves(levels))
    dims = tree_map(lambda each: 0 if each == level else None, levels)
    samples = tree_map(lambda x, n: legacy_samples(x, n, 1) if n == level else x, inputs, levels)
    count = next(
        len(x) for x, n in zip(tree_leaves(samples), tree_leaves(levels), strict=True) if n == level
    )
    found, _ = _RULES[op](types.SimpleNamespace(batch_size=count), dims, *samples, **settings)
    # It can restride a tangent only if the samples lie outermost in memory.
    return tree_map(lambda x: legacy_batched(x.contiguous(), level), found)


_RULES: dict[Any, Callable[..., Any]] = {
    attention_forward: _forward,
    attention_backward: _backward,
    attention_derivative: _derivative,
    attention_fp8: functools.partial(loop, attention_fp8),
}
for _op, _rule in _RULES.items():
    torch.library.register_vmap(_op, _rule, lib=LIBRARY)
for _op in (attention_backward, attention_derivative):
    LIBRARY.impl(_op, functools.partial(_under_older_vmap, _op), "Batched")
# The outputs have no samples if only the tangents do.
for _key in ("FuncTorchBatchedDecomposition", "Batched"):
    LIBRARY.impl("attention_with_tangents", in_two_calls, _key)
