"""Asks torch for a function's name, and for the dtype and the shape that a call of it returns."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnfuse_ops.masks.torch_private import unwatched
from attnfuse_ops.masks.tracing.functions import FUNCTIONS
from attnfuse_ops.masks.tracing.rows import REDUCTIONS
from attnfuse_ops.torch_private import run_while_tracing

Kind = tuple[str | None, str, Any]
"""An argument's keyword, and ("tensor", (dtype, shape)), ("number", 1 or 1.0) or ("option", it)."""
Outcome = tuple[torch.dtype | None, tuple[int, ...], bool]


@functools.cache
def _names() -> dict[Any, str]:
    """Keyed by torch's own objects, since another library's op may share a name with one."""
    names: dict[Any, str] = {}
    known = [*FUNCTIONS, *sorted(REDUCTIONS)]
    for name in known:
        in_place = f"__i{name[2:]}" if name.startswith("__") else f"{name}_"
        for home in (torch, Tensor, torch.special, torch.linalg, torch.nn.functional):
            for spelling in (name, in_place):
                if callable(function := getattr(home, spelling, None)):
                    names.setdefault(function, name)
    # Strict export passes Python's operators on as they are.
    for dunder in (name for name in known if name.startswith("__")):
        for spelling in (dunder, f"__i{dunder[2:]}"):
            if hasattr(operator, spelling):
                names[getattr(operator, spelling)] = dunder
    return names | {Tensor.where: "Tensor.where"}


@run_while_tracing
def name_of(function: Callable[..., Any]) -> tuple[str, bool]:
    """Its name, and whether a program can express it. A property's getter has its name."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return getattr(function.__self__, "__name__", name), False  # type: ignore[attr-defined]
    return _names().get(function, name), function in _names()


@run_while_tracing
def outcome_of(
    function: Callable[..., Any], kinds: tuple[Kind, ...], device: torch.device
) -> Outcome:
    """The result's dtype and shape, and whether the result is the first argument itself.

    The dtype is None if torch or `FUNCTIONS` refuses these arguments, or if the result is anything
    but a tensor on the device.
    """
    # Python takes 1 and 1.0 for the same key.
    key: Any = torch.get_default_dtype(), *[type(x) for _, _, x in kinds]
    return _outcome(function, kinds, device, key)


@functools.lru_cache(maxsize=4096)
def _outcome(
    function: Callable[..., Any], kinds: tuple[Kind, ...], device: torch.device, _key: Any
) -> Outcome:
    with unwatched():
        samples = [
            (keyword, torch.ones(x[1], dtype=x[0], device=device) if kind == "tensor" else x)
            for keyword, kind, x in kinds
        ]
        args = [x for keyword, x in samples if keyword is None]
        kwargs = {keyword: x for keyword, x in samples if keyword is not None}
        try:
            if (name := _names()[function]) in FUNCTIONS:
                inspect.signature(FUNCTIONS[name]).bind(*args, **kwargs)
            result = function(*args, **kwargs)
        except (TypeError, ValueError, IndexError, RuntimeError, AssertionError):
            return None, (), False
        if not isinstance(result, Tensor) or result.device != device:
            return None, (), False
        return result.dtype, tuple(result.shape), result is samples[0][1]
