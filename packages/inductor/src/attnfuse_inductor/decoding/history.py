"""Finds how much of a call's sequences an earlier call has seen."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attnfuse_inductor.decoding.plan import Dims

Values = Mapping[str, Any]


def is_same(old: Any, new: Any) -> bool:
    return torch.equal(old, new) if isinstance(new, Tensor) else bool(old == new)


def first_tokens(x: Tensor, dims: Dims, count: int) -> Tensor:
    for dim in dims.tokens:
        x = x.narrow(dim, 0, count)
    return x


def common_prefix(old: Values, new: Values, compared: Mapping[str, Dims], most: int) -> int:
    """How many leading tokens agree in all rows of all values, up to `most`."""
    for name, dims in compared.items():
        x, y = (first_tokens(values[name], dims, most) for values in (old, new))
        if is_same(x, y):
            continue
        if not dims.tokens or x.shape != y.shape:
            return 0
        differs = (x != y).movedim(dims.tokens, (*range(len(dims.tokens)),))
        places = differs.reshape(*[most] * len(dims.tokens), -1).any(-1).nonzero()
        most = int(places.amax(1).min())  # An element of a mask belongs to its later token.
    return most


def likely_parents(
    old: Values, new: Values, compared: Mapping[str, Dims], most: int
) -> Tensor | None:
    """For each new row, the old row that seems to agree with it longest. It compares only sums."""
    agrees = None
    for name, dims in compared.items():
        if dims.batch is None:
            continue
        x, y = (first_tokens(values[name], dims, most) for values in (old, new))
        if x.shape != y.shape:
            return None
        x, y = (_sums(rows, dims.batch, dims.tokens[:1]) for rows in (x, y))
        agrees = (y[:, None] == x) if agrees is None else agrees & (y[:, None] == x)
    if agrees is None:
        return None
    # A row stays where it is unless another is better, which spares the cache a copy.
    lengths = agrees.cumprod(-1).sum(-1)
    return (2 * lengths + torch.eye(len(lengths), device=lengths.device)).argmax(1)


def reordered(values: Values, compared: Mapping[str, Dims], parents: Tensor) -> Values:
    return {
        name: values[name] if dims.batch is None else values[name].index_select(dims.batch, parents)
        for name, dims in compared.items()
    }


def _sums(x: Tensor, batch: int, tokens: tuple[int, ...]) -> Tensor:
    """[batch, tokens or 1]"""
    x = x.movedim((batch, *tokens), (0, 1) if tokens else (0,))
    return x.reshape(len(x), x.shape[1] if tokens else 1, -1).sum(-1)
