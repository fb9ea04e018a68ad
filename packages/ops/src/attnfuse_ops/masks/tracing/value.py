"""A step of a trace, with a dtype, and the operators that functions.py is written in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnfuse_ops.masks.tracing.trace import Trace

FLOAT, INT, BOOL = torch.float32, torch.int64, torch.bool
# Each narrower dtype is held in one of those, rounded or wrapped to the values that it has.
_ROUNDINGS = {torch.float16: "to_float16", torch.bfloat16: "to_bfloat16"}
_RANGES = {
    x: (torch.iinfo(x).min, torch.iinfo(x).max)
    for x in (torch.int32, torch.int16, torch.int8, torch.uint8)
}
WIDENED = {
    **dict.fromkeys((FLOAT, *_ROUNDINGS), FLOAT),
    **dict.fromkeys((INT, *_RANGES), INT),
    BOOL: BOOL,
}


def _operator(name: str, dtype: torch.dtype | None = None) -> Callable[["Value", Any], "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        x, y = self.promoted(other)
        return x.step(name if x.dtype == FLOAT else f"int_{name}", dtype or x.dtype, y)

    return method


class Value:
    """One number for each score. Its operators take the three wide dtypes alone."""

    def __init__(self, trace: Trace, position: int, dtype: torch.dtype, number: Any = None) -> None:
        self.trace, self.position, self.dtype = trace, position, dtype
        self.number = number  # the traced function's Python number, if that is what this reads
        self.widened_from = dtype

    @classmethod
    def of_number(cls, trace: Trace, x: Any) -> "Value":
        if isinstance(x, (float, torch.SymFloat)):
            return cls(trace, trace.number(x, is_float=True), FLOAT, x)
        return cls(trace, trace.number(x, is_float=False), INT, x)

    def like(self, x: Any) -> "Value":
        """A constant, which is written into the program, as a value of the same trace."""
        if isinstance(x, Value):
            return x
        if isinstance(x, float):
            return Value(self.trace, self.trace.add("real", literal=x), FLOAT)
        dtype = BOOL if isinstance(x, bool) else INT
        return Value(self.trace, self.trace.add("whole", literal=int(x)), dtype)

    def step(self, name: str, dtype: torch.dtype, *others: "Value") -> "Value":
        positions = [x.position for x in (self, *others)]
        return Value(self.trace, self.trace.add(name, *positions), dtype)

    def widened(self) -> "Value":
        if WIDENED[self.dtype] == self.dtype:
            return self
        wide = self._as(WIDENED[self.dtype])
        wide.widened_from = self.dtype
        return wide

    def rounded_like(self, operand: "Value") -> "Value":
        """For the steps that torch's kernels take in an operand's own 16 bits."""
        dtype = operand.widened_from
        return self.cast(dtype).widened() if dtype in _ROUNDINGS else self

    def cast(self, dtype: torch.dtype) -> "Value":
        if dtype == self.dtype:
            return self._as(dtype)
        x = self.widened()
        if dtype == BOOL:
            return x.equals(0) ^ True
        if x.dtype == BOOL:
            return x.step("to_float", dtype) if WIDENED[dtype] == FLOAT else x._as(dtype)
        if WIDENED[dtype] == FLOAT:
            x = x if x.dtype == FLOAT else x.step("to_float", FLOAT)
            return x._as(dtype) if dtype == FLOAT else x.step(_ROUNDINGS[dtype], dtype)
        if x.dtype == FLOAT:
            if dtype in (torch.int32, torch.int16, torch.int8):
                # x86 converts these through int32, and gives its least value for what won't fit.
                x = (x.abs() < 2.0**31).choose(x, -(2.0**31))
            x = x.step("to_int", INT)
        if dtype == INT:
            return x
        least, greatest = _RANGES[dtype]
        return (((x - least) & (greatest - least)) + least)._as(dtype)

    def promoted(self, other: Any) -> tuple["Value", "Value"]:
        """Both, in the wider of their dtypes."""
        other = self.like(other)
        if self.dtype == other.dtype:
            return self, other
        if self.dtype == FLOAT or other.dtype == BOOL:
            return self, other.cast(self.dtype)
        return self.cast(other.dtype), other

    def choose(self, if_true: Any, if_false: Any) -> "Value":
        x, y = self.like(if_true).promoted(if_false)
        return self.step("where" if x.dtype == FLOAT else "int_where", x.dtype, x, y)

    def apply(self, name: str, *others: Any) -> "Value":
        """An operation on floats."""
        return self.cast(FLOAT).step(name, FLOAT, *[self.like(x).cast(FLOAT) for x in others])

    def abs(self) -> "Value":
        return self.step("abs" if self.dtype == FLOAT else "int_abs", self.dtype)

    def _as(self, dtype: torch.dtype) -> "Value":
        return Value(self.trace, self.position, dtype)

    def __truediv__(self, other: Any) -> "Value":
        return self.apply("div", other)

    def __neg__(self) -> "Value":
        return self * -1

    def __gt__(self, other: Any) -> "Value":
        return self.like(other) < self

    def __ge__(self, other: Any) -> "Value":
        return self.like(other) <= self

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__ = _operator("less", BOOL), _operator("less_equal", BOOL)
    equals = _operator("equal", BOOL)


class Elements:
    """A captured tensor, whose first axes may have been indexed."""

    def __init__(self, trace: Trace, position: int, dtype: torch.dtype, shape: Any) -> None:
        self.trace, self.position, self.dtype, self.shape = trace, position, dtype, shape

    @classmethod
    def of(cls, trace: Trace, x: Tensor) -> "Elements":
        if x.dtype not in WIDENED or x.device != trace.device:
            raise trace.stop(f"a tensor of {x.dtype} on {x.device}")
        return cls(trace, trace.tensor(x), x.dtype, tuple(x.shape))

    def select(self, index: Value) -> "Elements":
        if not self.shape:
            raise self.trace.stop("more indices than axes")
        if index.dtype not in (torch.int32, INT):
            raise self.trace.stop(f"an index of {index.dtype}")
        add = self.trace.add
        wrapped = add("index", index.position, add("size", self.position))
        position = add("select", self.position, wrapped)
        return Elements(self.trace, position, self.dtype, self.shape[1:])

    def load(self) -> Value:
        name = "load" if WIDENED[self.dtype] == FLOAT else "int_load"
        return Value(self.trace, self.trace.add(name, self.position), self.dtype)
