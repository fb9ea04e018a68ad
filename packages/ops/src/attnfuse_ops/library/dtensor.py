"""The ops on DTensors: each rank runs the op on its own sequences and heads.

This is a dispatch rule rather than a `register_sharding` table, which could not take a plain
tensor, give ranks their own dropout, or share one KV head between ranks.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from attnfuse_core import Tensors, UnsupportedError
from attnfuse_core.call import RESULTS, TENSORS, argument_of
from attnfuse_core.layout import axes_of
from attnfuse_ops import torch_private
from attnfuse_ops.library.derivatives import WEIGHTS, Derivative, in_two_calls, shaped_like
from attnfuse_ops.library.ranks import rank_in, seed_of_rank
from attnfuse_ops.library.schemas import (
    attention_backward,
    attention_derivative,
    attention_forward,
    attention_fp8,
    attention_with_tangents,
)
from attnfuse_ops.namespace import LIBRARY
from attnfuse_ops.torch_private import tree_leaves

# The arguments that ranks divide between them. Any other, such as a cache, is each rank's own.
_DIVIDED = (*TENSORS, *RESULTS, "slots")
# The only axes that are ever split.
_WORDS = {"b": "sequences", "h": "query heads"}


class _Sharding:
    """How one call is split: each dimension of the mesh splits the batch, the heads, or nothing."""

    def __init__(self, named: dict[str, Any], layout: str) -> None:
        self.layout, self.paged, self.q = layout, named.get("page_table") is not None, named["q"]
        meshes = [x.device_mesh for x in tree_leaves(named) if isinstance(x, DTensor)]
        self.mesh = meshes[0]
        if any(mesh != self.mesh for mesh in meshes):
            raise ValueError(f"attention needs its DTensors on one mesh, got {set(meshes)}")
        if self.q.dim() != len(layout) or named["k"].dim() != (4 if self.paged else len(layout)):
            shapes = f"{tuple(self.q.shape)} and {tuple(named['k'].shape)}"
            raise ValueError(f"q and k must fit layout {layout!r}, got shapes {shapes}")
        self.sizes = {axis: self.q.shape[dim] for axis, dim in self._dims("q", self.q).items()}
        self.splits = [self._split_along(index, named) for index in range(self.mesh.ndim)]
        for axis, size in self.sizes.items():
            if size % (ranks := self._ranks(axis)) != 0:
                raise ValueError(f"{ranks} ranks can't share {size} {_WORDS[axis]} evenly")
        self.kv_heads = named["k"].shape[self._dims("k", named["k"])["h"]]
        # If so, every rank holds all KV heads, and reads those that its query heads need.
        self.shares_kv = self.kv_heads % self._ranks("h") != 0
        if self.shares_kv and self.sizes["h"] % self.kv_heads != 0:
            raise ValueError(
                f"k's number of heads must divide q's, {self.sizes['h']}, got {self.kv_heads}"
            )

    def local(self, name: str, x: Any) -> Any:
        """This rank's part of an argument. A plain tensor counts as replicated."""
        if isinstance(x, list | tuple):
            return [self.local(name, each) for each in x]
        if not isinstance(x, Tensor):
            return x
        if name not in _DIVIDED:
            return x.to_local() if isinstance(x, DTensor) else x
        dims = self._split_dims(name, x)
        if isinstance(x, DTensor) and not all(p.is_replicate() for p in x.placements):
            placements = self._placements(dims, Replicate())
            x = (x if x.placements == placements else x.redistribute(None, placements)).to_local()
        else:
            x = x.to_local() if isinstance(x, DTensor) else x
            for axis, dim in dims.items():
                count = x.shape[dim] // self._ranks(axis)
                x = _narrow(x, dim, self._position(axis, x) * count, count)
        if name in ("k", "v") and self.shares_kv:
            return self._own_kv_heads(x, self._dims(name, x)["h"])
        return seed_of_rank(x, self._position("bh", x)) if name == "seed" else x

    def output(self, name: str, x: Tensor) -> Tensor:
        placements = self._placements(self._dims(name, x), Replicate())
        return DTensor.from_local(x, self.mesh, placements)

    def gradient(self, name: str, grad: Tensor, x: Tensor) -> Tensor:
        """The gradient of argument x. Where ranks shared x, each has a part of a sum."""
        if name in ("k", "v") and self.shares_kv:
            dim = self._dims(name, x)["h"]
            shape = [self.kv_heads if d == dim else n for d, n in enumerate(grad.shape)]
            grad = grad.new_zeros(shape).index_add(dim, self._kv_heads_read(grad), grad)
        placements = self._placements(self._split_dims(name, x), Partial())
        whole = DTensor.from_local(grad, self.mesh, placements)
        return whole if isinstance(x, DTensor) else whole.full_tensor()

    def _dims(self, name: str, x: Tensor) -> dict[str, int]:
        """Where x has its batch and its heads."""
        axes = "b" if name == "slots" else axes_of(name, self.layout, self.paged)
        dims = {axis: axes.index(axis) - len(axes) + x.dim() for axis in "bh" if axis in axes}
        return {axis: dim for axis, dim in dims.items() if dim >= 0}

    def _split_dims(self, name: str, x: Tensor) -> dict[str, int]:
        """Those of `_dims` along which ranks need different parts of x."""
        dims = {}
        for axis, dim in self._dims(name, x).items():
            of_kv = axis == "h" and name in ("k", "v")
            broadcast = name in TENSORS and TENSORS[name].broadcasts and x.shape[dim] == 1
            if axis not in self.splits or broadcast or (of_kv and self.shares_kv):
                continue
            if x.shape[dim] != (size := self.kv_heads if of_kv else self.sizes[axis]):
                raise ValueError(
                    f"{name} must have size {size} in dimension {dim}, got {tuple(x.shape)}: "
                    "beside DTensors, pass a DTensor or the whole of a plain tensor"
                )
            dims[axis] = dim
        return dims

    def _split_along(self, index: int, named: dict[str, Any]) -> str | None:
        placed = {n: x.placements[index] for n in "qkv" if isinstance(x := named[n], DTensor)}
        for name, placement in placed.items():
            for axis, dim in self._dims(name, named[name]).items():
                if placement == Shard(dim):
                    return axis
        # Split some other way, they have to move. Heads are where the ranks can share the work.
        moves = not all(placement.is_replicate() for placement in placed.values())
        return "h" if moves and self.sizes["h"] % self.mesh.size() == 0 else None

    def _placements(self, dims: dict[str, int], shared: Placement) -> tuple[Placement, ...]:
        return tuple(
            Replicate() if axis is None else Shard(dims[axis]) if axis in dims else shared
            for axis in self.splits
        )

    def _ranks(self, axis: str) -> int:
        return math.prod(n for n, x in zip(self.mesh.shape, self.splits, strict=True) if x == axis)

    def _position(self, axes: str, like: Tensor) -> Any:
        """This rank's number among those that split these axes."""
        position = 0
        for index, axis in enumerate(self.splits):
            if axis is not None and axis in axes:
                group = self.mesh.get_group(index)
                is_traced = torch_private.is_tracing_collectives()
                rank = rank_in(like, group.group_name) if is_traced else group.rank()
                position = position * group.size() + rank
        return position

    def _own_kv_heads(self, x: Tensor, dim: int) -> Tensor:
        if (ranks := self._ranks("h")) % self.kv_heads == 0:
            return _narrow(x, dim, self._position("h", x) // (ranks // self.kv_heads), 1)
        return x.index_select(dim, self._kv_heads_read(x))

    def _kv_heads_read(self, like: Tensor) -> Tensor:
        """One for each equal group of this rank's query heads, so a KV head may come twice."""
        own, group = self.sizes["h"] // self._ranks("h"), self.sizes["h"] // self.kv_heads
        firsts = torch.arange(0, own, math.gcd(int(own), int(group)), device=like.device)
        return (firsts + self._position("h", like) * own) // group


def _narrow(x: Tensor, dim: int, start: Any, length: int) -> Tensor:
    if isinstance(start, Tensor):
        return x.index_select(dim, start + torch.arange(length, device=x.device))
    return x.narrow(dim, start, length)


@torch_private.not_traced
def _dispatch(
    cls: type, op: Any, types: Any, inputs: Sequence[Any], settings: dict[str, Any]
) -> Sequence[Tensor]:
    named = dict(zip(torch_private.argument_names(op), inputs, strict=False))
    sharding = _Sharding(named, settings.get("layout", "bhsd"))
    if settings.get("score_program") is not None and any(sharding.splits):
        raise UnsupportedError(
            "score_mod does not take sharded DTensors, as each rank would count its sequences and "
            "heads from 0: call attention on local tensors, with a function that adds the offsets"
        )
    with torch.no_grad():
        if op is attention_derivative:
            return _derivative(sharding, Derivative.of(inputs), settings)
        results = op(*(sharding.local(name, x) for name, x in named.items()), **settings)
        if op is not attention_backward:
            return tuple(map(sharding.output, ("out", "lse"), results))
        given = Tensors(**{n: x for n, x in named.items() if n in Tensors._fields}).differentiable()
        return [
            sharding.gradient(argument_of(name), grad, given[name])
            for name, grad in zip(settings.get("gradients", "").split(","), results, strict=False)
        ]


def _derivative(sharding: _Sharding, call: Derivative, settings: dict[str, Any]) -> list[Tensor]:
    """Each input is split like the argument or result that it is shaped like."""

    def field_of(name: str) -> str:
        return argument_of(shaped_like(name))

    local = Derivative(
        call.path,
        list(map(sharding.local, map(field_of, call.direction_names()), call.directions)),
        list(map(sharding.local, WEIGHTS, call.weights)),
        Tensors(*map(sharding.local, Tensors._fields, call.tensors)),
    )
    found, inputs = attention_derivative(*local.arguments(), **settings), call.inputs()
    return [
        sharding.gradient(field_of(name), x, inputs[name])
        if name in inputs
        else sharding.output(name, x)
        for name, x in zip(call.path[-1], found, strict=True)
    ]


def _with_tangents(cls: type, op: Any, types: Any, inputs: Any, settings: Any) -> list[Tensor]:
    return in_two_calls(*inputs, **settings)


def run_on_each_rank(op: Any) -> None:
    torch.library.register_torch_dispatch(op, DTensor, _dispatch, lib=LIBRARY)


torch.library.register_torch_dispatch(attention_with_tangents, DTensor, _with_tangents, lib=LIBRARY)
for _op in (attention_forward, attention_backward, attention_derivative, attention_fp8):
    run_on_each_rank(_op)
