"""`attention`'s arguments, put as the ops take them."""

from typing import Any

import torch
from torch import Tensor

from attnfuse_core import Tensors
from attnfuse_ops.arguments import op_settings

_CASTABLE = (torch.float32, torch.bfloat16, torch.float16)


def pack(arguments: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
    """Some of `attention`'s arguments, by name, as the op takes them."""
    settings = dict(arguments)
    named = {name: settings.pop(name) for name in Tensors._fields if name in settings}
    bias = settings.pop("bias", None)
    q, k, v = autocast(named.pop("q"), named.pop("k"), named.pop("v"))
    tensors = Tensors(q, k, v, [] if bias is None else [bias], **named)
    settings["window_left"], settings["window_right"] = window_sides(settings.pop("window", None))
    return tensors, op_settings(tensors, settings)


def window_sides(window: Any) -> tuple[int | None, int | None]:
    if window is None:
        return None, None
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window must be a pair (left, right) or None, got {window}")
    return window[0], window[1]


def autocast(*tensors: Any) -> tuple[Tensor, ...]:
    """Casts as autocast does for SDPA. A bias is left alone: finfo.min would round to -inf."""
    if not isinstance(tensors[0], Tensor):
        return tensors
    device = "cpu" if tensors[0].is_cpu else tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(
        x.to(dtype) if isinstance(x, Tensor) and x.dtype in _CASTABLE else x for x in tensors
    )
