"""torch's elementwise functions, in the few operations that a program has.

Each takes its arguments widened, and its caller casts the result to the dtype that torch gives.
Each rounds where torch's CPU kernel does, so that a `floor` or a comparison after it agrees too.
At a kink or a tie, each has the gradient that torch gives it.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from attnfuse_ops.masks.tracing.value import BOOL, FLOAT, INT, Value


def _add(x: Value, other: Value, *, alpha: Any = None) -> Value:
    x, y = x.promoted(other)
    if x.dtype == BOOL:
        return x | (y if alpha is None else y & x.like(alpha).cast(BOOL))
    if alpha is None:
        return x + y
    return y.apply("fma", alpha, x) if x.dtype == FLOAT else x + y * alpha


def _sub(x: Value, other: Value, *, alpha: Any = None) -> Value:
    return x - other if alpha is None else _add(x, other, alpha=-alpha)


def _div(x: Value, other: Value, *, rounding_mode: str | None = None) -> Value:
    x, y = x.promoted(other)
    if rounding_mode is None:
        return x / y
    if x.dtype == INT and y.number is not None:  # torch wraps a number to the tensor's dtype.
        y = y.cast(x.widened_from).widened()
    if x.dtype == INT and x.number is not None:
        x = x.cast(y.widened_from).widened()
    if rounding_mode == "floor":
        return _floor_divide(x, y)
    if x.dtype == FLOAT:
        return _trunc((x / y).rounded_like(y))
    return _floor_divide(x.abs(), y.abs()) * _sign(x) * _sign(y)


def _floor_divide(x: Value, other: Value) -> Value:
    x, y = x.promoted(other)
    if x.dtype != FLOAT:
        return x.step("int_floor_div", INT, y)
    # As in Python, this starts from the exact remainder: 8 / 1.6 rounds up to 5, but 8 // 1.6 is 4.
    rest = x.apply("fmod", y)
    quotient = ((x - rest).rounded_like(y) / y).rounded_like(y)
    quotient = _has_other_sign(rest, y).choose((quotient - 1.0).rounded_like(y), quotient)
    whole = _floor(quotient)
    whole = (quotient - whole > 0.5).choose(whole + 1.0, whole)
    return y.equals(0.0).choose(_floor(x / y), whole)


def _remainder(x: Value, other: Value) -> Value:
    x, y = x.promoted(other)
    if x.dtype != FLOAT:
        return x - _floor_divide(x, y) * y
    rest = x.apply("fmod", y)
    return _has_other_sign(rest, y).choose(rest + y, rest)


def _fmod(x: Value, other: Value) -> Value:
    x, y = x.promoted(other)
    return x.apply("fmod", y) if x.dtype == FLOAT else x - _div(x, y, rounding_mode="trunc") * y


def _has_other_sign(rest: Value, divisor: Value) -> Value:
    return rest * _sign(divisor) < 0.0


def _reciprocal(x: Value) -> Value:
    return x.like(1.0) / x


def _square(x: Value) -> Value:
    """x * x as a step of a higher power. torch rounds it for bfloat16, but not for float16."""
    return (x * x).rounded_like(x) if x.widened_from == torch.bfloat16 else x * x


# torch has a kernel for each of these exponents.
_POWERS: dict[float, Callable[[Value], Value]] = {
    0: lambda x: x.like(1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: _square(x) * x,
    0.5: lambda x: x.apply("sqrt"),
    -0.5: lambda x: _reciprocal(x.apply("sqrt")),
    -1: _reciprocal,
    -2: lambda x: _reciprocal(_square(x)),
}


def _pow(x: Value, exponent: Value) -> Value:
    exponent = x.like(exponent)
    number, is_float = exponent.number, FLOAT in (x.dtype, exponent.dtype)
    if not is_float:
        if number is None or not 0 <= number < 64:
            raise x.trace.stop("`pow` of integers")
        power = x.like(1)
        for _ in range(number):
            power = power * x
        return power
    for known, kernel in _POWERS.items():
        if number is not None and number == known:
            return kernel(x if x.dtype == FLOAT else x.cast(FLOAT))
    return x.apply("pow", exponent)


def _floor(x: Value) -> Value:
    return x.apply("floor") if x.dtype == FLOAT else x


def _ceil(x: Value) -> Value:
    return -_floor(-x)


def _trunc(x: Value) -> Value:
    return (x < 0).choose(_ceil(x), _floor(x))


def _sign(x: Value) -> Value:
    return (x > 0).choose(1, (x < 0).choose(-1, 0))


def _extreme(x: Value, other: Any, is_max: bool) -> Value:
    x, y = x.promoted(other)
    wins, loses = (x > y, y > x) if is_max else (x < y, y < x)
    if x.dtype != FLOAT:
        return wins.choose(x, y)
    # A tie shares the gradient, and NaN carries through.
    return wins.choose(x, loses.choose(y, x * 0.5 + y * 0.5))


def _clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    if min is not None:
        x = _bounded(x, x.like(min), x < min)
    return x if max is None else _bounded(x, x.like(max), x > max)


def _bounded(x: Value, bound: Value, is_past: Value) -> Value:
    if bound.dtype == FLOAT and bound.number is None:  # A tensor's NaN carries through.
        is_past = is_past | _is_nan(bound)
    return is_past.choose(bound, x)


def _is_nan(x: Value) -> Value:
    return x.equals(x) ^ True


def _lerp(x: Value, end: Value, weight: Any) -> Value:
    """It starts from the nearer end, so that a weight of 1 gives `end` exactly."""
    weight = x.like(weight).cast(FLOAT)
    is_near = weight.abs() < 0.5
    return is_near.choose(weight, weight - 1.0).apply("fma", end - x, is_near.choose(x, end))


def _softplus(x: Value, beta: Any = 1.0, threshold: Any = 20.0) -> Value:
    is_linear = x * beta > threshold
    return is_linear.choose(x, is_linear.choose(0.0, x * beta).apply("exp").apply("log1p") / beta)


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        inner = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
        return x * 0.5 * (inner.apply("tanh") + 1.0)
    return x * 0.5 * ((x * math.sqrt(0.5)).apply("erf") + 1.0)


def _shift(x: Value, bits: Value, left: bool) -> Value:
    if bits.number is None or not 0 <= bits.number < 63:
        raise x.trace.stop("a shift by a tensor")
    factor = Value.of_number(x.trace, 2**bits.number)
    return x * factor if left else _floor_divide(x, factor)


def _primitive(name: str) -> Callable[[Value], Value]:
    return lambda x: x.apply(name)


_PRIMITIVES = "exp expm1 log log2 log10 log1p sqrt tanh sin cos tan sinh cosh erf"
# By their names in `torch`, `torch.Tensor`, `torch.special` or `torch.nn.functional`, joined by
# spaces. A name stands for its in-place form too. A cast needs no steps here.
_TABLE: dict[str, Callable[..., Value]] = {
    **{name: _primitive(name) for name in _PRIMITIVES.split()},
    "sigmoid expit": _primitive("sigmoid"),
    "atan arctan": _primitive("atan"),
    "add __add__ __radd__": _add,
    "sub subtract __sub__": _sub,
    "rsub __rsub__": lambda x, other: x.like(other) - x,
    "mul multiply __mul__ __rmul__": lambda x, other: x * other,
    "div divide true_divide __truediv__": _div,
    "__rtruediv__": lambda x, other: _reciprocal(x).rounded_like(x) * other,
    "floor_divide __floordiv__": lambda x, other: _div(x, other, rounding_mode="floor"),
    "__rfloordiv__": lambda x, other: _floor_divide(x.like(other), x),
    "remainder __mod__": _remainder,
    "__rmod__": lambda x, other: _remainder(x.like(other), x),
    "fmod": _fmod,
    "pow __pow__": _pow,
    "__rpow__": lambda x, other: _pow(x.like(other), x),
    "neg negative __neg__": lambda x: -x,
    "abs absolute __abs__": lambda x: x.abs(),
    "sign sgn": _sign,
    "square": lambda x: x * x,
    "reciprocal": _reciprocal,
    "rsqrt": _POWERS[-0.5],
    "exp2": lambda x: x.like(2.0).apply("pow", x),
    "floor": _floor,
    "ceil": _ceil,
    "trunc fix": _trunc,
    "frac": lambda x: x - _trunc(x),
    "round": lambda x: x.apply("round") if x.dtype == FLOAT else x,
    "lt less __lt__": lambda x, other: x < other,
    "le less_equal __le__": lambda x, other: x <= other,
    "gt greater __gt__": lambda x, other: x > other,
    "ge greater_equal __ge__": lambda x, other: x >= other,
    "eq __eq__": lambda x, other: x.equals(other),
    "ne not_equal __ne__": lambda x, other: x.equals(other) ^ True,
    "isnan": _is_nan,
    "isinf": lambda x: x.abs().equals(math.inf),
    "isfinite": lambda x: x.abs() < math.inf,
    "bitwise_and __and__ __rand__": lambda x, other: x & other,
    "bitwise_or __or__ __ror__": lambda x, other: x | other,
    "bitwise_xor __xor__ __rxor__": lambda x, other: x ^ other,
    "bitwise_not __invert__": lambda x: x ^ (True if x.dtype == BOOL else -1),
    "bitwise_left_shift __lshift__": lambda x, other: _shift(x, x.like(other), left=True),
    "bitwise_right_shift __rshift__": lambda x, other: _shift(x, x.like(other), left=False),
    "logical_and": lambda x, other: x.cast(BOOL) & other.cast(BOOL),
    "logical_or": lambda x, other: x.cast(BOOL) | other.cast(BOOL),
    "logical_xor": lambda x, other: x.cast(BOOL) ^ other.cast(BOOL),
    "logical_not": lambda x: x.equals(0),
    "where": lambda condition, input, other: condition.choose(input, other),
    "Tensor.where": lambda x, condition, other: condition.choose(x, other),
    "masked_fill": lambda x, mask, value: mask.choose(x.like(value).cast(x.dtype), x),
    "maximum max": lambda x, other: _extreme(x, other, is_max=True),
    "minimum min": lambda x, other: _extreme(x, other, is_max=False),
    "clamp clip": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min=min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "lerp": _lerp,
    "relu": lambda x, inplace=False: (x <= 0).choose(0, x),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: (x > 0).choose(
        x, x * negative_slope
    ),
    "elu": lambda x, alpha=1.0, inplace=False: (x > 0).choose(
        x, _clamp(x, max=0).apply("expm1") * alpha
    ),
    "silu": lambda x, inplace=False: x * x.apply("sigmoid"),
    "softplus": _softplus,
    "logsigmoid": lambda x: -_softplus(-x),
    "gelu": _gelu,
    "to type type_as cpu float half bfloat16 long int short char byte bool": lambda x, *_, **__: x,
    "clone contiguous positive __pos__": lambda x, **_: x,
    "copy": lambda x, other: x.like(other),
    "full_like new_tensor": lambda x, fill_value, **_: x.like(fill_value),
    "new_full": lambda x, size, fill_value, **_: x.like(fill_value),
    "zeros_like new_zeros": lambda x, *_, **__: x.like(0),
    "ones_like new_ones": lambda x, *_, **__: x.like(1),
}
FUNCTIONS = {name: x for names, x in _TABLE.items() for name in names.split()}

# With a 16-bit float or a narrow integer, these functions first cast a Python number to that dtype.
# The others keep a second operand wide, or casting their result has the same effect.
_CASTING = "add sub rsub lt le gt ge eq ne __rfloordiv__ remainder __rmod__ fmod __rpow__ clamp"
CASTS_NUMBERS = {
    name for names in _TABLE if names.split()[0] in _CASTING.split() for name in names.split()
}
