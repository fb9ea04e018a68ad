"""Checks, for one step, the masks that are data: passed in, or made from the tokens."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# A bias this low hides a key, unless scores differ by thousands. -10000 is the mildest in use.
HIDDEN = -9000.0
# A query is blind if all of its keys have a bias below this.
BLIND = -1000.0


class NotCausal(Exception):
    """With these inputs, a token's result depends on later tokens."""


class StepMask(NamedTuple):
    """Parts of one additive mask, each of rank 4."""

    new_queries: Tensor | None  # against all keys. None if the mask is boolean.
    new_keys: Tensor | None  # against all queries. None if they are proved to be hidden.
    window: int | None


def check_future_is_hidden(masks: Sequence[StepMask], start: int) -> None:
    for mask in masks:
        if mask.new_keys is not None and (~(mask.new_keys <= HIDDEN)).triu_(1 - start).any():
            raise NotCausal("its mask lets a token see later ones")


def blind_tokens(
    masks: Sequence[StepMask], earlier: Tensor | None, start: int, end: int
) -> Tensor | None:
    """[rows, end]: the tokens that see no key, such as left padding. None if there are none.

    Under a finite mask, a model spreads such a token's attention over all keys, later ones too. So
    its results can't be cached, which is harmless only if no other token sees it.
    """
    biases = [_in_view(mask, start, end) for mask in masks]
    peaks = [x.amax(-1) for x in biases if x is not None]
    if earlier is None and all(x.min().item() > BLIND for x in peaks):
        return None
    if any(x.isnan().any() for x in peaks):
        raise NotCausal("its mask fills scores with a number that does not hide them")

    rows = max(map(len, peaks))

    def by_row(x: Tensor) -> Tensor:
        return x if len(x) == rows else x.any(0, keepdim=True)

    blind = torch.zeros(rows, end, dtype=torch.bool, device=peaks[0].device)
    if earlier is not None:
        blind[:, :start] = earlier[:, :start]
    for peak in peaks:
        blind[:, start:] |= by_row((peak <= BLIND).any(1))
    exposed = blind[:, None, :] & ~blind[:, start:, None]
    for bias in biases:
        if (exposed if bias is None else exposed & by_row((bias > HIDDEN).any(1))).any():
            raise NotCausal("a token that is hidden from itself is seen by others")
    return blind if blind.any() else None


def _in_view(mask: StepMask, start: int, end: int) -> Tensor | None:
    """The bias, with -inf for what being causal and the window hide."""
    bias = mask.new_queries
    if bias is None or (end - start == 1 and mask.window is None):
        return bias
    in_view = torch.ones(end - start, end, dtype=torch.bool, device=bias.device).tril_(start)
    return bias.where(
        in_view.triu_(start - (end if mask.window is None else mask.window)), -math.inf
    )
