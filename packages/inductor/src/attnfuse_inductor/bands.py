"""Proves that a mask is causal or a sliding window, by running the code that builds it abstractly.

Each value is one of two things, in terms of the query index i and the key index j: a `Ramp`, as
made by `arange`, or a `Band`, as made by comparing ramps or by `tril`. Anything else is data.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from attnfuse_inductor import axes as ax
from attnfuse_inductor.axes import Axes, Axis, Operand
from attnfuse_inductor.calls import TorchCall, is_tensor, shape_of, value_of
from attnfuse_inductor.effects import Effects
from attnfuse_inductor.sites import Refusal

_COMPARISONS = ("lt", "le", "gt", "ge")
_POINTWISE = {"add", "sub", "rsub", "mul", "div", "neg", "minimum", "maximum"}
_POINTWISE |= {"pow", "sqrt", "rsqrt", "log"}
_POINTWISE |= {"eq", "ne", *_COMPARISONS, "not", "and", "or", "where", "masked_fill"}
# Where each factory takes its value from: an argument's position, or the value itself.
_FILLED = {"full": 1, "full_like": 1, "new_full": 2, "fill": 1, "scalar_tensor": 0, "tensor": 0}
_UNIFORM = {"ones": 1, "ones_like": 1, "new_ones": 1, "zeros": 0, "zeros_like": 0, "new_zeros": 0}


class Ramp(NamedTuple):
    """`a * i + b * j + offset`, or its absolute value."""

    a: int
    b: int
    offset: sympy.Expr
    absolute: bool = False


class Band(NamedTuple):
    """`inside` where `low <= j - i <= high`, and `outside` elsewhere. None is no bound."""

    low: sympy.Expr | None
    high: sympy.Expr | None
    inside: Tensor
    outside: Tensor

    @property
    def uniform(self) -> bool:
        return self.low is None and self.high is None

    def readings(self) -> Iterator["Band"]:
        """Itself and, if it has one bound, the opposite half-plane with the values swapped."""
        yield self
        if self.low is None and self.high is not None:
            yield Band(self.high + 1, None, self.outside, self.inside)
        elif self.high is None and self.low is not None:
            yield Band(None, self.low - 1, self.outside, self.inside)


class Unknown(Exception):
    """The value is not a ramp or a band, or can't be shown to be."""


def band_of(operand: Operand, queries: Axis, keys: Axis, effects: Effects) -> Band | None:
    try:
        value = Evaluator(queries, keys, effects).evaluate(*operand)
    except (Unknown, Refusal):
        return None
    return value if isinstance(value, Band) else None


def constant_of(arg: Any, effects: Effects, user: Node) -> float | None:
    """The value of a literal, or of a tensor that the graph fills with one."""
    if not is_tensor(arg):
        return _literal(arg)
    if effects.written(arg, arg, user):
        return None
    band = band_of(Operand(arg, [ax.new_axis(size) for size in shape_of(arg)]), [], [], effects)
    return float(band.inside) if band is not None and band.uniform else None


def _literal(arg: Any) -> Any:
    value = value_of(arg)
    if isinstance(value, torch.SymFloat | torch.SymInt):
        return value.node.pytype(value.node.expr) if value.node.expr.is_number else None
    return value if isinstance(value, int | float) else None


def uniform(value: Tensor) -> Band:
    return Band(None, None, value, value)


def _flag(value: bool) -> Tensor:
    return torch.tensor(value, device="cpu")


class Evaluator:
    def __init__(self, queries: Axis, keys: Axis, effects: Effects) -> None:
        self.queries, self.keys, self.effects = queries, keys, effects
        self.budget = 256  # Masks are short programs. This ends a walk into the rest of the model.

    def evaluate(self, node: Node, axes: Axes) -> Ramp | Band:
        self.budget -= 1
        call, dtype = TorchCall.of(node), value_of(node).dtype
        if self.budget < 0 or "out" in node.kwargs:
            raise Unknown
        if call.name in _UNIFORM:
            return uniform(torch.tensor(_UNIFORM[call.name], dtype=dtype, device="cpu"))
        if call.name in _FILLED:
            value = _literal(call.arg(_FILLED[call.name], "fill_value", "value"))
            if value is None:
                raise Unknown
            return uniform(torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype))
        if call.name == "arange":
            return self._arange(call, axes[0])
        if ax.is_view(call):
            return self._cast(self._input(call, ax.before_view(call, axes)), dtype)
        if ax.is_repeat(call):
            return self._input(call, ax.before_repeat(call, axes))
        if call.name in ("tril", "triu"):
            triangle = self._triangle(call, axes)
            return _combine(
                lambda x, keep: x.where(keep, x.new_zeros(())), [self._input(call, axes), triangle]
            )
        if call.name not in _POINTWISE and call.name != "abs":
            raise Unknown

        tensors = [x for x in node.all_input_nodes if is_tensor(x)]
        values = {x: self._read(x, ax.broadcast(x, axes).axes, node) for x in tensors}
        if any(isinstance(value, Ramp) for value in values.values()):
            return self._arithmetic(call, values)
        return _combine(
            lambda *xs: _run(call, dict(zip(tensors, xs, strict=True))), [*values.values()]
        )

    def _input(self, call: TorchCall, axes: Axes) -> Ramp | Band:
        return self._read(call.input, axes, call.node)

    def _read(self, node: Node, axes: Axes, user: Node) -> Ramp | Band:
        if self.effects.written(node, node, user):
            raise Unknown
        return self.evaluate(node, axes)

    def direction(self, axis: Axis) -> tuple[int, int]:
        """How i and j grow along the axis."""
        for direction, meaning in (((1, 0), self.queries), ((0, 1), self.keys)):
            if axis and ax.leaves(axis) == ax.leaves(meaning):
                return direction
        raise Unknown

    def _arange(self, call: TorchCall, axis: Axis) -> Ramp:
        has_start = len(call.node.args) > 1 or (call.node.args and "end" in call.node.kwargs)
        start = call.arg(0) if has_start else call.node.kwargs.get("start", 0)
        if call.arg(2, "step", default=1) != 1:
            raise Unknown
        return self._cast(Ramp(*self.direction(axis), _integer(start)), value_of(call.node).dtype)

    def _triangle(self, call: TorchCall, axes: Axes) -> Band:
        (row_i, row_j), (column_i, column_j) = map(self.direction, axes[-2:])
        diagonal = _integer(call.arg(1, "diagonal", default=0))
        past_diagonal = Ramp(column_i - row_i, column_j - row_j, -diagonal)
        return _compare("le" if call.name == "tril" else "ge", past_diagonal, sympy.Integer(0))

    @staticmethod
    def _cast(value: Any, dtype: torch.dtype) -> Any:
        if isinstance(value, Band):
            return value._replace(inside=value.inside.to(dtype), outside=value.outside.to(dtype))
        if dtype not in (torch.int32, torch.int64):  # Other types round or wrap.
            raise Unknown
        return value

    def _arithmetic(self, call: TorchCall, values: dict[Node, Ramp | Band]) -> Ramp | Band:
        def ramp(arg: Any) -> Ramp:
            value = values[arg] if is_tensor(arg) else Ramp(0, 0, _integer(arg))
            if isinstance(value, Ramp):
                return value
            if not value.uniform:
                raise Unknown
            return Ramp(0, 0, _integer(value.inside.item()))

        if call.node.kwargs.keys() - {"other"} or len(call.node.args) > 2:
            raise Unknown
        left = ramp(call.input)
        if call.name == "abs":
            return left._replace(absolute=True)
        if call.name == "neg":
            return _sum(Ramp(0, 0, sympy.Integer(0)), left, -1)
        if call.name not in ("add", "sub", *_COMPARISONS):
            raise Unknown
        right = ramp(call.other)
        if call.name in ("add", "sub"):
            return _sum(left, right, 1 if call.name == "add" else -1)
        if left.absolute and right.a == right.b == 0:
            return _compare(call.name, left, right.offset)
        return _compare(call.name, _sum(left, right, -1), sympy.Integer(0))


def _integer(arg: Any) -> sympy.Expr:
    if not isinstance(value := value_of(arg), int | torch.SymInt):
        raise Unknown
    return ax.expression(value + 0)


def _sum(x: Ramp, y: Ramp, sign: int) -> Ramp:
    if x.absolute or y.absolute:
        raise Unknown
    return Ramp(x.a + sign * y.a, x.b + sign * y.b, x.offset + sign * y.offset)


def _compare(name: str, ramp: Ramp, bound: sympy.Expr) -> Band:
    if (ramp.a, ramp.b) not in ((-1, 1), (1, -1)):
        raise Unknown
    # On integers, every comparison is `ramp <= top` or its negation.
    top = bound - 1 if name in ("lt", "ge") else bound
    bottom = -top if ramp.absolute else None
    ends = [None if end is None else ramp.b * (end - ramp.offset) for end in (bottom, top)]
    low, high = ends[:: ramp.b]
    return Band(low, high, _flag(name in ("lt", "le")), _flag(name in ("gt", "ge")))


def _run(call: TorchCall, tensors: dict[Node, Tensor]) -> Tensor:
    """Runs the node on single numbers, so that torch itself says what it means."""

    def concrete(node: Node) -> Any:
        value = tensors[node].clone() if node in tensors else _literal(node)
        if value is None:
            raise Unknown
        return value

    result: Tensor = call.run(concrete)
    return result.to(value_of(call.node).dtype)


def _combine(function: Callable[..., Tensor], bands: Sequence[Ramp | Band]) -> Band:
    """A pointwise function of bands is a band if it is constant outside their intersection."""
    known = [band for band in bands if isinstance(band, Band)]
    if len(known) < len(bands):
        raise Unknown
    for reading in itertools.product(*(band.readings() for band in known)):
        sides = [[band.inside] if band.uniform else [band.inside, band.outside] for band in reading]
        inside, *others = (function(*values) for values in itertools.product(*sides))
        if all(torch.equal(inside, other) for other in others):
            return uniform(inside)
        if all(torch.equal(others[0], other) for other in others):
            low = _tightest([band.low for band in reading], max)
            return Band(low, _tightest([band.high for band in reading], min), inside, others[0])
    raise Unknown


def _tightest(bounds: list[sympy.Expr | None], pick: Callable[..., Any]) -> sympy.Expr | None:
    known = [bound for bound in bounds if bound is not None]
    if not all((bound - known[0]).is_number for bound in known):
        raise Unknown
    return pick(known, key=lambda bound: bound - known[0], default=None)
