"""Reads nodes the same however they were spelled: function, method, operator, aten, in place."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from attnfuse_inductor import torch_private
from attnfuse_inductor.torch_private import FakeTensor, OpOverload, OpOverloadPacket

Size = int | torch.SymInt
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_MODULES = {
    *("builtins", "math", "operator", "_operator"),
    *("torch", "torch.functional", "torch.nn.functional", *torch_private.MODULES),
}
_SPELLINGS = {
    "add": "iadd radd",
    "sub": "isub subtract",
    "mul": "imul rmul multiply",
    "div": "truediv itruediv true_divide divide",
    "and": "iand logical_and bitwise_and",
    "or": "ior logical_or bitwise_or",
    "not": "invert logical_not bitwise_not",
    "matmul": "bmm mm linalg_matmul",
    "softmax": "special_softmax",
    "clamp": "clip",
    "cat": "concat concatenate",
    "cast": "to type type_as float double half bfloat16 bool int long",
    "clone": "contiguous alias",
    "reshape": "view view_as reshape_as flatten unflatten squeeze unsqueeze",
    "expand": "expand_as broadcast_to",
    "transpose": "swapaxes swapdims",
    "movedim": "moveaxis",
    "slice": "narrow",
}
_CANONICAL = {word: name for name, words in _SPELLINGS.items() for word in words.split()}
_CANONICAL |= torch_private.SPELLINGS
_AUGMENTED = {
    *("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul"),
    *("iand", "ior", "ixor", "ilshift", "irshift"),
}


@dataclass(frozen=True)
class TorchCall:
    """A node that calls torch. `name` is canonical, and empty for anything that is not torch's."""

    node: Node
    name: str
    spelling: str
    in_place: bool

    @classmethod
    def of(cls, node: Node) -> "TorchCall":
        raw = _raw_name(node)
        spelling = raw.strip("_") if raw.startswith("__") else raw.removesuffix("_")
        operator = raw.startswith("__") or raw in ("and_", "or_", "not_", "is_")
        in_place = spelling in _AUGMENTED or (raw.endswith("_") and not operator)
        return cls(node, _CANONICAL.get(spelling, spelling), spelling, in_place)

    def arg(self, index: int, *names: str, default: Any = None) -> Any:
        """An argument by position, the receiver of a method being 0, or by any of its keywords."""
        if index < len(self.node.args):
            return self.node.args[index]
        return next((self.node.kwargs[n] for n in names if n in self.node.kwargs), default)

    @property
    def input(self) -> Any:
        return self.arg(0, "input", "self")

    @property
    def other(self) -> Any:
        return self.arg(1, "other")

    def run(self, value: Callable[[Node], Any]) -> Any:
        """Makes the call, with `value(node)` for each node among its arguments."""
        target = self.node.target
        function = getattr(Tensor, target) if isinstance(target, str) else target
        return function(*map_arg(self.node.args, value), **map_arg(self.node.kwargs, value))


def _raw_name(node: Node) -> str:
    target = node.target
    if node.op == "call_method":
        return str(target)
    if node.op != "call_function":
        return ""
    if target is getattr:
        return str(node.args[1])
    if isinstance(target, OpOverload):
        target = target.overloadpacket
    if isinstance(target, OpOverloadPacket):
        return target.__name__ if torch_private.is_aten(target) else ""
    owner = getattr(target, "__objclass__", target)
    return getattr(target, "__name__", "") if getattr(owner, "__module__", "") in _MODULES else ""


def value_of(arg: Any) -> Any:
    """A node's traced value, which Dynamo and export keep under different keys; or a literal."""
    return arg.meta.get("example_value", arg.meta.get("val")) if isinstance(arg, Node) else arg


def is_tensor(arg: Any) -> bool:
    return isinstance(arg, Node) and isinstance(value_of(arg), Tensor)


def is_plain_tensor(arg: Any) -> bool:
    """Not sparse, nested, a subclass, or wrapped by a torch.func transform."""
    value = value_of(arg)
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def shape_of(node: Node) -> list[Size]:
    return list(value_of(node).shape)


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are known to be equal. Asking adds no guard."""
    return statically_known_true(a == b)


def example(size: Size) -> int:
    """The size as it was in the trace, or a huge one if it had no value. Asking adds no guard."""
    return size if isinstance(size, int) else int(traced_size(size) or 2**62)


def traced_size(size: Size) -> int | None:
    """The size as it was in the trace, if it had a value. Asking adds no guard."""
    return size if isinstance(size, int) else getattr(size.node, "hint", None)


def same_numel(a: Node, b: Node) -> bool:
    return is_tensor(a) and is_tensor(b) and same(value_of(a).numel(), value_of(b).numel())


def static(arg: Any) -> Any:
    """The argument's value, with a symbolic number made concrete at the price of a guard."""
    value = value_of(arg)
    if isinstance(value, torch.SymFloat | torch.SymInt | torch.SymBool):
        return value.node.pytype(value) if value.node.has_hint() else None
    return None if isinstance(value, Tensor) else value
