"""Functions of one score, applied to many."""

from collections.abc import Callable

import torch
from torch import Tensor


def over_every_score(
    function: Callable[..., Tensor], takes_score: bool = False
) -> Callable[..., Tensor]:
    """Makes a function of (batch, head, query, key) take a vector of each, and give their grid."""
    for axis in (3, 2, 1, 0):
        indices = [0 if n == axis else None for n in range(4)]
        function = torch.vmap(function, (0, *indices) if takes_score else tuple(indices))

    def on_copies(*arguments: Tensor) -> Tensor:
        """The function may change its indices in place, and the caller still needs them."""
        return function(*arguments[:-4], *[x.clone() for x in arguments[-4:]])

    return on_copies
