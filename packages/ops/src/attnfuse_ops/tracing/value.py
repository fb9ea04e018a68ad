"""The stand-in for a 0-dim tensor, with torch's operators and its rules for mixing dtypes."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnfuse_ops.torch_private import run_while_tracing
from attnfuse_ops.tracing.trace import Trace, Untraceable

# By the name that each has in torch, as a function or as a method.
FUNCTIONS: dict[str, Callable[..., Any]] = {}

# What a program computes in, for each dtype that it can read.
_WIDENED = {
    **dict.fromkeys((torch.float32, torch.bfloat16, torch.float16), torch.float32),
    **dict.fromkeys((torch.int64, torch.int32), torch.int64),
    torch.bool: torch.bool,
}
_REFLECTED = {
    f"r{name}": name
    for name in (
        "add",
        "sub",
        "mul",
        "div",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "and",
        "or",
        "xor",
    )
}


@run_while_tracing
def _name_of(function: Callable[..., Any]) -> str:
    name = "Tensor.where" if function is Tensor.where else function.__name__
    return name.strip("_") if name.startswith("_") else name


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Value", *others: Any) -> Any:
        return call(name, (*others, self) if reflected else (self, *others), {})

    return method


class _StandIn:
    trace: Trace

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = _name_of(function)
        if name == "getitem":
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            return _Elements(_first_value(indices).trace, args[0])[indices]
        if name in _REFLECTED:
            return call(_REFLECTED[name], args[::-1], {})
        return call(name, args, kwargs or {})

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: call(f"Tensor.{name}", (self, *args), kwargs)

    def __bool__(self) -> NoReturn:
        raise Untraceable("a branch on a tensor")

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rshift__ = _operator("lshift"), _operator("rshift")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("bitwise_not")
    __matmul__ = _operator("matmul")
    __hash__ = object.__hash__


class Value(_StandIn):
    """One step of a trace. Its dtype is float32, int64 or bool."""

    shape, ndim = (), 0

    def __init__(self, trace: Trace, position: int, dtype: torch.dtype) -> None:
        self.trace, self.position, self.dtype, self.device = trace, position, dtype, trace.device

    def like(self, x: Any) -> "Value":
        """A number or a 0-dim tensor, as a value of the same trace."""
        if isinstance(x, Value):
            return x
        if isinstance(x, Tensor) and x.dim() == 0:
            return _Elements(self.trace, x).read()
        if isinstance(x, (float, torch.SymFloat)):
            return Value(self.trace, self.trace.number(x, is_float=True), torch.float32)
        if isinstance(x, (int, torch.SymInt)):
            dtype = torch.bool if isinstance(x, bool) else torch.int64
            return Value(self.trace, self.trace.number(x + 0, is_float=False), dtype)
        if isinstance(x, (Tensor, _Elements)):
            raise Untraceable("arithmetic on more than one element of a tensor")
        raise Untraceable(f"an operand of type {type(x).__name__}")

    def step(self, name: str, dtype: torch.dtype, *others: "Value") -> "Value":
        positions = [x.position for x in (self, *others)]
        return Value(self.trace, self.trace.add(name, *positions), dtype)

    def cast(self, dtype: torch.dtype) -> "Value":
        if dtype not in (torch.float32, torch.int64, torch.int32, torch.bool):
            raise Untraceable(f"a cast to {dtype}")
        dtype = _WIDENED[dtype]
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            result: Value = self != 0
            return result
        if torch.float32 in (dtype, self.dtype):
            return self.step("to_float" if dtype == torch.float32 else "to_int", dtype)
        return Value(self.trace, self.position, dtype)

    def promoted(self, other: Any) -> tuple["Value", "Value"]:
        """Both, in the wider of their dtypes."""
        other = self.like(other)
        dtypes = (self.dtype, other.dtype)
        dtype = next(x for x in (torch.float32, torch.int64, torch.bool) if x in dtypes)
        return self.cast(dtype), other.cast(dtype)


class _Elements(_StandIn):
    """A captured tensor, whose first axes may have been indexed."""

    def __init__(self, trace: Trace, tensor: Tensor, indices: tuple[Any, ...] = ()) -> None:
        if tensor.dtype not in _WIDENED or tensor.device != trace.device:
            raise Untraceable(f"a tensor of {tensor.dtype} on {tensor.device}")
        self.trace, self.tensor, self.indices = trace, tensor, indices

    def __getitem__(self, indices: Any) -> "Value | _Elements":
        indices = self.indices + (indices if isinstance(indices, tuple) else (indices,))
        if len(indices) > self.tensor.dim():
            raise Untraceable("more indices than axes")
        elements = _Elements(self.trace, self.tensor, indices)
        return elements.read() if len(indices) == self.tensor.dim() else elements

    def read(self) -> Value:
        shape, place = (
            self.tensor.shape,
            Value(self.trace, self.trace.start_of(self.tensor), torch.int64),
        )
        for axis, given in enumerate(self.indices):
            index = place.like(given)
            if index.dtype != torch.int64:
                raise Untraceable(f"an index of {index.dtype}")
            offset = index.step("index", torch.int64, place.like(shape[axis]))
            place = place + (offset * math.prod(shape[axis + 1 :]) if shape[axis + 1 :] else offset)
        dtype = _WIDENED[self.tensor.dtype]
        return place.step("element" if dtype == torch.float32 else "integer", dtype)


class TupleIndices(TorchFunctionMode):
    """Unless a mode is on, Dynamo does not look for stand-ins in a tuple of indices."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        last = args[-1] if args else None
        if isinstance(last, tuple) and any(isinstance(x, _StandIn) for x in last):
            return _StandIn.__torch_function__(function, types, args, kwargs)
        return function(*args, **(kwargs or {}))


def call(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """A function of torch, or a method if its name starts with "Tensor."."""
    short = name.removeprefix("Tensor.")
    function = FUNCTIONS.get(name, FUNCTIONS.get(short))
    if function is None:
        raise Untraceable(f"`{short}`")
    if not args or any(isinstance(x, _Elements) for x in args):
        raise Untraceable(f"`{short}` of more than one element of a tensor")
    first = _first_value([*args, *kwargs.values()]).like(args[0])
    if first.trace.is_differentiated and not torch.is_grad_enabled():
        raise Untraceable("a gradient of its own, or `no_grad`")
    try:
        return function(first, *args[1:], **kwargs)
    except TypeError:
        raise Untraceable(f"these arguments of `{short}`") from None


def _first_value(items: Any) -> Value:
    for x in items:
        if isinstance(x, Value):
            return x
    raise Untraceable("an index that is more than one element of a tensor")
