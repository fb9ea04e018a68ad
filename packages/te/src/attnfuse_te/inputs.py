"""Queries, keys and values as TE takes them, and checks that several arguments share."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from attnfuse_ops.runtime.arguments import check_is_tensor

FORMATS = ("sbhd", "bshd", "thd")

Keywords = dict[str, Any]
"""Keyword arguments of `attention`."""

_T = TypeVar("_T")


def one_of(name: str, value: _T, choices: Sequence[_T]) -> _T:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")
    return value


def positive(name: str, value: Any) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return value


def tensor(name: str, value: Any) -> Tensor:
    check_is_tensor(name, value)
    return value


def default_state_device() -> torch.device:
    """The device for parameters and caches. TE defaults to the current GPU, so we do too."""
    default = torch.get_default_device()
    if default.type == "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return default


def unpacked(
    separate: tuple[Tensor | None, Tensor | None, Tensor | None],
    qkv_layer: Tensor | None,
    kv_layer: Tensor | None,
    interleave_dim: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v, as views of any tensor that packs them."""
    one_of("qkv_interleave_dim", interleave_dim, (-3, -2))
    if qkv_layer is not None and kv_layer is not None:
        raise ValueError("qkv_layer and kv_layer exclude each other, got both")
    name, packed, count = "kv_layer", kv_layer, 2
    if qkv_layer is not None:
        name, packed, count = "qkv_layer", qkv_layer, 3
    given = list(separate)
    if packed is not None:
        if any(x is not None for x in separate[-count:]):
            others = "query_layer, key_layer" if count == 3 else "key_layer"
            raise ValueError(f"{name} takes the place of {others} and value_layer, got both")
        if tensor(name, packed).dim() < 4 or packed.shape[interleave_dim] != count:
            raise ValueError(
                f"{name} must have size {count} at qkv_interleave_dim={interleave_dim}, "
                f"got shape {tuple(packed.shape)}"
            )
        given = [*separate[:-count], *packed.unbind(interleave_dim)]
    q, k, v = given
    return tensor("query_layer", q), tensor("key_layer", k), tensor("value_layer", v)


def batch_and_length(x: Tensor, layout: str) -> tuple[int, int]:
    """For the two dense formats."""
    return x.shape[layout.index("b")], x.shape[layout.index("s")]
