"""From a caller's arguments to an op's."""

from typing import Any

from torch import Tensor

from attnfuse_core import Options, Tensors

_DEFAULTS = Options._field_defaults


def op_settings(tensors: Tensors, settings: dict[str, Any]) -> dict[str, Any]:
    """Checks types, and leaves out defaults: each would cost the dispatcher time."""
    _check_types(tensors)
    return {
        name: x
        for name, x in settings.items()
        if x is not None and (_DEFAULTS[name] is None or x != _DEFAULTS[name])
    }


def _check_types(tensors: Tensors) -> None:
    for name, given in zip(Tensors._fields, tensors, strict=True):
        for x in given if name == "biases" else [given]:
            if not isinstance(x, Tensor) and (x is not None or name in ("q", "k", "v")):
                label = "bias" if name == "biases" else name
                raise TypeError(f"{label} must be a tensor, got {type(x).__name__}")
