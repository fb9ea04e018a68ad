"""Dropout from a seed of the module's own, such as one that an RNG tracker draws."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnfuse_ops import attention, draw_seed
from attnfuse_ops.library.route import attend
from attnfuse_ops.runtime.arguments import pack
from attnfuse_te.torch_private import ORDERED_EFFECT

# An op can't take a Python object, so it takes a place in this list.
_GETTERS: list[Callable[[], Any]] = []


class Tracker:
    """Stands for a `get_rng_state_tracker`, in a form that a compiled graph can call."""

    def __init__(self, getter: Callable[[], Any]) -> None:
        if not callable(getter):
            raise TypeError(f"get_rng_state_tracker must be callable, got {type(getter).__name__}")
        if getter not in _GETTERS:
            _GETTERS.append(getter)
        self.index = _GETTERS.index(getter)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tracker, (_GETTERS[self.index],)

    def draw(self, device: torch.device) -> Tensor:
        return _tracked_seed(self.index, device)


@torch.library.custom_op(
    "attnfuse::tracked_seed", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def _tracked_seed(tracker: int, device: torch.device) -> Tensor:
    with _GETTERS[tracker]().fork():
        return draw_seed(device)


@_tracked_seed.register_fake
def _(tracker: int, device: torch.device) -> Tensor:
    return torch.empty((), dtype=torch.int64, device=device)


# Each call moves the tracker on, so no compiler may merge, reorder or repeat any.
_tracked_seed.register_effect(ORDERED_EFFECT)


def seeded_attention(
    q: Tensor, k: Tensor, v: Tensor, seed: Tensor | None = None, **call: Any
) -> Any:
    """`attention`, which without a seed draws its own."""
    if seed is None:
        return attention(q, k, v, **call)
    return attend(*pack({"q": q, "k": k, "v": v, "seed": seed, **call}))[0]
