"""From a caller's arguments to an op's."""

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import Options, Tensors, UnsupportedError, check_descale
from attnfuse_core.call import FLOATS, OPTIONS, QUANTIZED, TENSORS
from attnfuse_core.symbols import can_broadcast
from attnfuse_core.validation import label_of

_DEFAULTS, _TENSOR_NAMES = Options._field_defaults, frozenset(TENSORS)
# The dispatcher would take True for a number, and any number for a bool.
_OF_KIND: dict[str, type] = {"str": str, "float": float, "bool": bool, "int": int, "SymInt": int}
_TYPES = {name: _OF_KIND.get(str(row.kind).rstrip("?")) for name, row in OPTIONS.items()}
_LABELS = {"window_left": "window's left bound", "window_right": "window's right bound"}
_WORDS = {str: "a str", float: "a float", int: "an int", bool: "a bool"}
_SYMBOLS = {float: (torch.SymFloat, torch.SymInt), int: (torch.SymInt,), bool: (torch.SymBool,)}
_KIN: dict[type, type] = {str: str, float: numbers.Real, int: numbers.Integral}
_CASTABLE = (torch.float32, torch.bfloat16, torch.float16)


def pack(arguments: dict[str, Any]) -> tuple[Tensors, Options]:
    """Some of `attention`'s arguments, or of the ops', by name. Their types are not yet checked."""
    settings = dict(arguments)
    named = {name: settings.pop(name) for name in arguments if name in _TENSOR_NAMES}
    bias = settings.pop("bias", None)
    q, k, v = autocast(named.pop("q"), named.pop("k"), named.pop("v"))
    descale = named.pop("descale", None)
    tensors = Tensors(q, k, v, [] if bias is None else [bias], **named)
    if descale is not None:
        scales, settings["out_dtype"] = with_scales(descale, q, k, v)
        tensors = tensors._replace(**scales)
    settings["window_left"], settings["window_right"] = window_sides(settings.pop("window", None))
    return tensors, Options(**settings)


def with_scales(descale: Any, q: Tensor, k: Tensor, v: Tensor) -> tuple[dict[str, Any], Any]:
    """What `descale` means, as fields of `Tensors`, and the output's dtype if q is FP8 too."""
    for name, x in zip("qkv", (q, k, v), strict=True):
        check_is_tensor(name, x)
    by_row = q.dtype in FLOATS and k.dtype in QUANTIZED
    check_descale(descale, q.device, by_row)
    scales = [
        x.float()
        if isinstance(x, Tensor)
        else torch.full((), x, dtype=torch.float32, device=q.device)
        for x in descale
    ]
    if not by_row:
        stacked = torch.stack([x.reshape(()) for x in scales])
        return {"descale": stacked}, _autocast_dtype(q) or torch.bfloat16
    if isinstance(descale[0], Tensor) or descale[0] != 1:
        q = q * scales[0].reshape(())
    if torch.is_grad_enabled() and any(x.requires_grad for x in scales[1:]):
        raise UnsupportedError("the scales of k and v have no gradients: use torch.no_grad()")
    return {
        "q": q,
        "k_scale": _by_row("k", scales[1], k),
        "v_scale": _by_row("v", scales[2], v),
    }, None


def _by_row(name: str, scale: Tensor, x: Tensor) -> Tensor:
    """One scale, or one for each row, whose last axis of 1 may be left out."""
    shape = (*x.shape[:-1], 1)
    if scale.numel() == 1:
        return scale.reshape(()).expand(shape)
    full = scale[..., None] if scale.dim() == x.dim() - 1 else scale
    if full.dim() != x.dim() or not all(map(can_broadcast, full.shape, shape)):
        got = tuple(scale.shape)
        raise ValueError(f"descale's scales of {name} must broadcast to {shape}, got shape {got}")
    return full.expand(shape)


def _invoke(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)  # Dynamo can't trace `operator.call`.


def draw_seed(device: torch.device, call: Callable[..., Any] = _invoke) -> Any:
    """A dropout seed from torch's generator. A graph builder passes its own way to `call` an op."""
    # Inductor swaps other overloads of randint for a generator of its own. It keeps this one,
    # so compiled and eager code drop the same elements.
    return call(torch.ops.aten.randint.generator, 2**63 - 1, [], generator=None, device=device)


def window_sides(window: Any) -> tuple[int | None, int | None]:
    if window is None:
        return None, None
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window must be a pair (left, right) or None, got {window}")
    left, right = window
    if (isinstance(left, Tensor) or isinstance(right, Tensor)) and torch.jit.is_tracing():
        raise UnsupportedError(
            "window must hold ints under torch.jit.trace, which would keep the example's value of "
            "a tensor or a size. torch.export follows sizes"
        )
    return left, right


def autocast(*tensors: Any) -> tuple[Tensor, ...]:
    """Casts as autocast does for SDPA. A bias is left alone: finfo.min would round to -inf."""
    if not isinstance(tensors[0], Tensor) or (dtype := _autocast_dtype(tensors[0])) is None:
        return tensors
    return tuple(
        x.to(dtype) if isinstance(x, Tensor) and x.dtype in _CASTABLE else x for x in tensors
    )


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = "cpu" if x.is_cpu else x.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return None
    return torch.get_autocast_dtype(device)


def typed(tensors: Tensors, options: Options) -> Options:
    """Checks types. The options come back as Python's own types, with a default for each None."""
    return Options(**op_settings(tensors, options))


def op_settings(tensors: Tensors, options: Options) -> dict[str, Any]:
    """`typed`, as keywords. It leaves out defaults, as each would cost the dispatcher time."""
    # Compiled code checks a guard for each entry of a table that this reads, so it reads few.
    for n, x in enumerate(tensors.flattened()):
        if not isinstance(x, Tensor) and (x is not None or n < len("qkv")):
            check_is_tensor(label_of(tensors.flattened_names()[n]), x)
    kept = {}
    for name, x in zip(Options._fields, options, strict=True):
        if x is None or (x is False and name == "dropout"):  # as in `training and 0.1`
            continue
        if (kind := _TYPES[name]) is not None and type(x) is not kind:
            x = as_type(_LABELS.get(name, name), x, kind)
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


def check_is_tensor(name: str, x: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
