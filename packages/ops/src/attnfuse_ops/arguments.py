"""From a caller's arguments to an op's."""

import numbers
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import Options, Tensors

_DEFAULTS = Options._field_defaults
# The dispatcher would take True for a number, and any number for a bool.
_TYPES: dict[str, type] = {
    **dict.fromkeys(("layout", "align", "backend", "backward"), str),
    **dict.fromkeys(("scale", "softcap", "dropout"), float),
    **dict.fromkeys(("window_left", "window_right", "max_seqlen_q", "max_seqlen_kv"), int),
    **dict.fromkeys(("causal", "return_lse"), bool),
}
_LABELS = {"window_left": "window's left bound", "window_right": "window's right bound"}
_WORDS = {str: "a str", float: "a float", int: "an int", bool: "a bool"}
_SYMBOLS = {float: (torch.SymFloat, torch.SymInt), int: (torch.SymInt,), bool: (torch.SymBool,)}
_KIN: dict[type, type] = {str: str, float: numbers.Real, int: numbers.Integral}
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


def op_settings(tensors: Tensors, settings: dict[str, Any]) -> dict[str, Any]:
    """Checks types, and leaves out defaults: each would cost the dispatcher time."""
    _check_types(tensors)
    kept = {}
    for name, x in settings.items():
        if x is None or (x is False and name == "dropout"):  # as in `training and 0.1`
            continue
        if type(x) is not _TYPES[name]:
            x = as_type(_LABELS.get(name, name), x, _TYPES[name])
        if _DEFAULTS[name] is None or x != _DEFAULTS[name]:
            kept[name] = x
    return kept


def as_type(name: str, x: Any, kind: type) -> Any:
    """x as a `kind`, if it is one in all but its class, such as numpy's or a 0-dim tensor."""
    if type(x) is kind or isinstance(x, _SYMBOLS.get(kind, ())):
        return x
    if isinstance(x, Tensor) and x.numel() == 1 and kind is not str:
        if x.requires_grad:
            raise TypeError(f"{name} must be {_WORDS[kind]}, got a tensor that requires grad")
        return as_type(name, x.item(), kind)
    if kind is bool:
        if type(x).__name__ in ("int", "bool", "bool_") and x in (0, 1):  # Those bools are numpy's.
            return bool(x)
    elif isinstance(x, _KIN[kind]) and not isinstance(x, bool):
        return x if kind is str else kind(x)
    raise TypeError(f"{name} must be {_WORDS[kind]}, got {type(x).__name__}")


def _check_types(tensors: Tensors) -> None:
    names = (*Tensors._fields, *["bias"] * len(tensors.biases))
    for name, x in zip(names, tensors.flattened(), strict=True):
        if not isinstance(x, Tensor) and (x is not None or name in ("q", "k", "v")):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
