"""torch's elementwise functions, in the few operations that a program has.

Each takes a `Value` first. At a kink or a tie, each has the gradient that torch gives it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from attnfuse_ops.tracing.trace import Untraceable
from attnfuse_ops.tracing.value import FUNCTIONS, Value

_FLOAT, _INT, _BOOL = torch.float32, torch.int64, torch.bool


def _floating(name: str, x: Value) -> Value:
    return x.cast(_FLOAT).step(name, _FLOAT)


def _arithmetic(name: str, x: Value, other: Any) -> Value:
    x, y = x.promoted(other)
    if x.dtype == _BOOL:  # A sum of booleans is their "or".
        return x.step(f"int_{name}", _INT, y).cast(_BOOL)
    return x.step(name if x.dtype == _FLOAT else f"int_{name}", x.dtype, y)


def _sum(name: str, x: Value, other: Any, *, alpha: Any = None) -> Value:
    return _arithmetic(name, x, other if alpha is None else x.like(other) * alpha)


def _comparison(name: str, x: Value, other: Any) -> Value:
    x, y = x.promoted(other)
    return x.step(name if x.dtype == _FLOAT else f"int_{name}", _BOOL, y)


def _bitwise(name: str, x: Value, other: Any) -> Value:
    x, y = x.promoted(other)
    if x.dtype == _FLOAT:
        raise Untraceable(f"`{name}` of floats")
    return x.step(f"int_{name}", x.dtype, y)


def _logical(name: str, x: Value, other: Any) -> Value:
    return _bitwise(name, x.cast(_BOOL), x.like(other).cast(_BOOL))


def _where(condition: Value, input: Any, other: Any) -> Value:
    if condition.dtype != _BOOL:
        raise Untraceable(f"a condition of {condition.dtype}")
    x, y = condition.like(input).promoted(other)
    return condition.step("where" if x.dtype == _FLOAT else "int_where", x.dtype, x, y)


def _div(x: Value, other: Any, *, rounding_mode: str | None = None) -> Any:
    x, y = x.promoted(other)
    if rounding_mode is None:
        return x.cast(_FLOAT).step("div", _FLOAT, y.cast(_FLOAT))
    if x.dtype == _FLOAT:
        return {"floor": _floor, "trunc": _trunc}[rounding_mode](x / y)
    if rounding_mode == "floor":
        return x.step("int_floor_div", _INT, y)
    return x.abs() // y.abs() * x.sign() * y.sign()


def _pow(x: Value, exponent: Any) -> Any:
    if isinstance(exponent, (int, float)):
        base = x if isinstance(exponent, int) else x.cast(_FLOAT)
        for whole in (1, 2, 3, 4):
            if exponent == whole:
                return functools.reduce(FUNCTIONS["mul"], [base] * whole)
        if exponent == 0.5:
            return x.sqrt()
    x, y = x.promoted(exponent)
    if x.dtype != _FLOAT:
        raise Untraceable("`pow` of integers")
    return x.step("pow", _FLOAT, y)


def _floor(x: Value) -> Value:
    return _floating("floor", x) if x.dtype == _FLOAT else x


def _trunc(x: Value) -> Value:
    return _where(x < 0, x.ceil(), x.floor())


def _extreme(wins: str, x: Value, other: Any) -> Value:
    x, y = x.promoted(other)
    beats = FUNCTIONS[wins]
    if x.dtype != _FLOAT:
        return _where(beats(x, y), x, y)
    # A tie shares the gradient, and NaN carries through.
    return _where(beats(x, y), x, _where(beats(y, x), y, x * 0.5 + y * 0.5))


def _clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    x = x if min is None else _where(x < min, min, x)
    return x if max is None else _where(x > max, max, x)


def _softplus(x: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    is_linear = x * beta > threshold
    return _where(is_linear, x, _where(is_linear, 0.0, x * beta).exp().log1p() / beta)


def _gelu(x: Value, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


def _to(x: Value, *args: Any, **kwargs: Any) -> Value:
    for target in (*args, *kwargs.values()):
        if isinstance(target, (torch.dtype, torch.Tensor, Value)):
            x = x.cast(target if isinstance(target, torch.dtype) else target.dtype)
        elif not isinstance(target, (str, torch.device)) or torch.device(target) != x.device:
            raise Untraceable("these arguments of `to`")
    return x


def _full(x: Value, fill_value: Any, dtype: torch.dtype | None = None) -> Value:
    return x.like(fill_value).cast(x.dtype if dtype is None else dtype)


def _new_full(x: Value, size: Any, fill_value: Any, dtype: torch.dtype | None = None) -> Value:
    if len(size):
        raise Untraceable("a new tensor of more than one element")
    return _full(x, fill_value, dtype)


def _shift(x: Value, bits: Any, left: bool) -> Any:
    if not isinstance(bits, int) or not 0 <= bits < 63:
        raise Untraceable("a shift by a tensor")
    return x * 2**bits if left else x // 2**bits


def _bound(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(name, *args, **kwargs)


_FLOATING = ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "sigmoid", "sin", "cos", "atan", "erf")
# A function with several names has them joined by spaces.
_TABLE: dict[str, Callable[..., Any]] = {
    **{name: _bound(_floating, name) for name in _FLOATING},
    **{f"{name} bitwise_{name}": _bound(_bitwise, name) for name in ("and", "or", "xor")},
    **{f"logical_{name}": _bound(_logical, name) for name in ("and", "or", "xor")},
    "add": _bound(_sum, "add"),
    "sub subtract": _bound(_sum, "sub"),
    "mul multiply": _bound(_arithmetic, "mul"),
    "div divide true_divide truediv": _div,
    "floor_divide floordiv": lambda x, y: _div(x, y, rounding_mode="floor"),
    "remainder mod": lambda x, y: x - x // y * y,
    "fmod": lambda x, y: x - _div(x, y, rounding_mode="trunc") * y,
    "pow": _pow,
    "neg negative": lambda x: x * -1,
    "abs absolute": lambda x: x.step("abs" if x.dtype == _FLOAT else "int_abs", x.dtype),
    "sign sgn": lambda x: _where(x > 0, 1, _where(x < 0, -1, 0)).cast(x.dtype),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "exp2": lambda x: 2.0**x,
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "tan": lambda x: x.sin() / x.cos(),
    "sinh": lambda x: (x.expm1() - (-x).expm1()) / 2,
    "cosh": lambda x: (x.exp() + (-x).exp()) / 2,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "trunc": _trunc,
    "round": lambda x: _floating("round", x) if x.dtype == _FLOAT else x,
    "lt less": _bound(_comparison, "less"),
    "le less_equal": _bound(_comparison, "less_equal"),
    "gt greater": lambda x, y: x.like(y) < x,
    "ge greater_equal": lambda x, y: x.like(y) <= x,
    "eq": _bound(_comparison, "equal"),
    "ne not_equal": lambda x, y: ~(x == y),
    "isnan": lambda x: x != x,
    "isinf": lambda x: x.abs() == math.inf,
    "isfinite": lambda x: x.abs() < math.inf,
    "bitwise_not": lambda x: x ^ (True if x.dtype == _BOOL else -1),
    "logical_not": lambda x: x == 0,
    "lshift": lambda x, bits: _shift(x, bits, left=True),
    "rshift": lambda x, bits: _shift(x, bits, left=False),
    "where": _where,
    "Tensor.where": lambda x, condition, other: _where(x.like(condition), x, other),
    "masked_fill": lambda x, mask, value: _where(x.like(mask), _full(x, value), x),
    "maximum max": _bound(_extreme, "gt"),
    "minimum min": _bound(_extreme, "lt"),
    "clamp clip": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min=min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "lerp": lambda x, end, weight: x + (x.like(end) - x) * weight,
    "relu": lambda x, inplace=False: _where(x <= 0, 0, x),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: _where(
        x > 0, x, x * negative_slope
    ),
    "elu": lambda x, alpha=1.0, inplace=False: _where(x > 0, x, x.clamp_max(0).expm1() * alpha),
    "silu": lambda x, inplace=False: x * x.sigmoid(),
    "softplus": _softplus,
    "log_sigmoid": lambda x: -_softplus(-x),
    "gelu": _gelu,
    "to type_as": _to,
    "float": lambda x: x.cast(_FLOAT),
    "long int": lambda x: x.cast(_INT),
    "bool": lambda x: x.cast(_BOOL),
    "clone contiguous": lambda x: x,
    "full_like": _full,
    "zeros_like": lambda x, dtype=None: _full(x, 0, dtype),
    "ones_like": lambda x, dtype=None: _full(x, 1, dtype),
    "new_full": _new_full,
    "new_zeros": lambda x, size, dtype=None: _new_full(x, size, 0, dtype),
    "new_ones": lambda x, size, dtype=None: _new_full(x, size, 1, dtype),
}
FUNCTIONS.update({name: x for names, x in _TABLE.items() for name in names.split()})
