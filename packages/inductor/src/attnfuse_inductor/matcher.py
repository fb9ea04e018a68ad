"""The matcher. It replays the steps between two products, and refuses what it can't prove."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node

from attnfuse_inductor import axes as ax
from attnfuse_inductor.attention import ABSORBING, Bias, Factor, Fill, Floor, Match, Term
from attnfuse_inductor.axes import Axis, Operand
from attnfuse_inductor.bands import constant_of
from attnfuse_inductor.calls import FLOATS, TorchCall, is_tensor, same, shape_of, static, value_of
from attnfuse_inductor.effects import Effects
from attnfuse_inductor.idioms import drops_column, hidden_row_test, maximum_behind
from attnfuse_inductor.operands import OperandReader
from attnfuse_inductor.products import Product
from attnfuse_inductor.search import RESIZING, Softmax
from attnfuse_inductor.sites import Refusal, blame_on


def match(above: list[Node], softmax: Softmax, below: list[Node], effects: Effects) -> Match:
    """`above` runs from the first product to the logits, `below` from the softmax to the second."""
    with blame_on(above[0]):
        chain = _Chain(Product.of(above[0]), OperandReader(effects, below[-1]))
    for node in above[1:]:
        with blame_on(node):
            chain.advance(node, _SCORE_STEPS)
    chain.softmax(softmax)
    for node in below[1:-1]:
        with blame_on(node):
            chain.advance(node, _PROBABILITY_STEPS)
    with blame_on(below[-1]):
        return chain.finish(Product.of(below[-1]))


class _Chain:
    """The value so far: `terms(outer * tanh(inner * q @ k))`, or the same without the tanh."""

    def __init__(self, product: Product, operands: OperandReader) -> None:
        self.product, self.operands = product, operands
        self.sides, (self.node, self.axes) = product.bind()
        self.nodes = [self.node]
        self.widest = self.axes
        self.inner = 1.0
        self.outer: float | None = None
        self.factors: list[Factor] = []
        self.terms: list[Term] = []
        self.shifts: list[Operand] = []
        # Whether the maximum was subtracted after a bias or mask. That makes a row of finfo.min 0.
        self.shift_cancels_terms = False
        self.sinks: Operand | None = None
        self.sink_column: tuple[int, int] | None = None  # its axis, and its index there: 0 or -1
        self.keys: Axis = []
        self.dropout = 0.0
        self.result_scale = 1.0
        self.result_factors: list[Factor] = []
        self.readers: dict[Node, Node] = {}  # the step that brought each operand in

        call = TorchCall.of(product.node)
        if call.name == "baddbmm":
            self._multiply_by(product.node.kwargs.get("alpha", 1), call, divides=False)
            if beta := self._number(product.node.kwargs.get("beta", 1), call):
                self._add_bias(call.input, call, beta)

    def advance(self, node: Node, steps: Mapping[str, Callable[..., None]]) -> None:
        call, value = TorchCall.of(node), value_of(node)
        is_view = ax.is_view(call) and call.input is self.node
        if not is_view and call.name not in steps:
            what = "scores" if steps is _SCORE_STEPS else "probabilities"
            raise Refusal(f"the {what} pass through {call.spelling or node.target}")
        if call.in_place and call.input is not self.node:
            raise Refusal(f"{call.spelling} writes the scores into another tensor")
        if is_tensor(node):
            if value.dtype not in FLOATS:
                raise Refusal(f"the scores are cast to {value.dtype}")
            if value.device != value_of(self.product.node).device:
                raise Refusal(f"the scores move to {value.device}")
        if self.sink_column and call.name not in _ALLOWED_WITH_SINKS:
            raise Refusal(f"{call.spelling} is applied while the sinks' column is there")

        if not is_view:
            if call.name not in RESIZING and not _same_shape(node, self.node):
                raise Refusal(f"{call.spelling} may broadcast the scores")
            if is_tensor(node):  # Broadcasting can add leading axes of size 1.
                self.axes = [[]] * (value.dim() - len(self.axes)) + list(self.axes)
            steps[call.name](self, call)
        elif not self.sink_column:
            self.axes = ax.after_view(call, self.axes)
        elif value.dim() != len(self.axes):
            raise Refusal("the scores are reshaped while the sinks' column is there")
        self.widest = max(self.widest, self.axes, key=len)
        self.node = node
        self.nodes.append(node)

    def _other_argument(self, call: TorchCall, second_only: bool = False) -> Any:
        """The other argument of a binary call."""
        if call.input is self.node:
            return call.other
        if second_only:
            raise Refusal(f"the scores are on the right of {call.spelling}")
        return call.input

    def _operand(self, arg: Node, call: TorchCall) -> Operand:
        if not is_tensor(arg):
            return Operand(arg, [])
        operand = self.operands.read(ax.broadcast(arg, self.axes), call.node)
        self.readers[operand.node] = call.node
        return operand

    def _constant(self, arg: Any, call: TorchCall) -> float | None:
        return constant_of(arg, self.operands.effects, call.node)

    def _number(self, arg: Any, call: TorchCall) -> float:
        """An argument that has to be known now. A symbolic one gets a guard."""
        number = self._constant(arg, call) if is_tensor(arg) else static(arg)
        if number is None:
            raise Refusal(f"{call.spelling} takes a value that is only known at run time")
        return float(number)

    def _scaling(self, call: TorchCall) -> tuple[Any, bool]:
        """The multiplier or divisor of a `mul`, `div` or `neg`, and whether it divides."""
        if call.node.kwargs.get("rounding_mode"):
            raise Refusal("a division rounds the scores")
        divides = call.name == "div"
        return -1 if call.name == "neg" else self._other_argument(
            call, second_only=divides
        ), divides

    def _scale(self, call: TorchCall) -> None:
        arg, divides = self._scaling(call)
        self._multiply_by(arg, call, divides)

    def _multiply_by(self, arg: Any, call: TorchCall, divides: bool) -> None:
        biases = [term for term in self.terms if isinstance(term, Bias)]
        # A multiplier that is unknown at compile time can be applied at run time, but must then
        # scale each bias too. So after a bias we defer only a tensor, and specialise a symbolic
        # number with a guard.
        can_wait = not self.terms or (is_tensor(arg) and len(biases) == len(self.terms))
        can_wait = can_wait and not self.shift_cancels_terms
        if self._constant(arg, call) is None and self.outer is None and can_wait:
            factor = Factor(self._operand(arg, call), divides)
            self.factors.append(factor)
            self.terms = [bias._replace(factors=(*bias.factors, factor)) for bias in biases]
            return
        number = _multiplier(self._number(arg, call), divides)
        if self.terms and number <= 0:
            raise Refusal(f"the scores are multiplied by {number} after a mask or bias")
        if self.shift_cancels_terms and number > 1:  # Unshifted, a row of finfo.min would overflow.
            raise Refusal("the scores grow after a bias and the maximum's subtraction")
        self.terms = [term._replace(weight=term.weight * number) for term in self.terms]
        if self.outer is None:
            self.inner *= number
        else:
            self.outer *= number

    def _tanh(self, call: TorchCall) -> None:
        if self.terms or self.shifts:
            raise Refusal("the cap comes after a mask or bias, which is not what softcap means")
        if self.outer is not None:
            raise Refusal("the scores are capped twice")
        self.outer = 1.0

    def _add(self, call: TorchCall) -> None:
        alpha = self._number(call.arg(2, "alpha", default=1), call)
        other = self._other_argument(call, second_only=call.name == "sub" or alpha != 1)
        if call.name == "sub" and (reduction := maximum_behind(other, self.node)):
            self.shifts.append(ax.broadcast(other, self.axes))
            self.readers[other] = call.node
            self.shift_cancels_terms = bool(self.terms)
            self.nodes += reduction
        elif self.sink_column:
            raise Refusal("a bias is added to the sinks too")
        elif self.shift_cancels_terms:
            raise Refusal("the maximum is subtracted between two biases")
        elif is_tensor(other):
            self._add_bias(other, call, -alpha if call.name == "sub" else alpha)
        elif self._number(other, call) != 0:
            raise Refusal("a number is added to the scores")

    def _add_bias(self, node: Node, call: TorchCall, weight: float) -> None:
        self.terms += self.operands.read_bias(ax.broadcast(node, self.axes), call.node, weight)

    def _selection(self, call: TorchCall) -> tuple[Node, bool, Any]:
        """A `where` or `masked_fill` as `where(condition == keep, the chain's value, value)`."""
        if call.name == "masked_fill":
            if call.input is not self.node:
                raise Refusal("the scores fill another tensor")
            return call.arg(1, "mask"), False, call.arg(2, "value")
        condition, if_true = call.arg(0, "condition"), call.arg(1, "input", "self", "condition")
        if call.node.op == "call_method":
            condition, if_true = if_true, call.input
        keep = if_true is self.node
        return condition, keep, call.arg(2, "other") if keep else if_true

    def _fill(self, call: TorchCall) -> None:
        condition, keep, value = self._selection(call)
        is_data = is_tensor(value) and self._constant(value, call) is None
        filler = self._operand(value, call) if is_data else self._number(value, call)
        if isinstance(filler, float):  # As the scores' dtype holds it: -1e9 is -inf in float16.
            exact = torch.tensor(filler, dtype=torch.float64, device="cpu")
            filler = exact.to(value_of(call.node).dtype).item()
        unaffected = -math.inf if self.shift_cancels_terms else ABSORBING
        if self.shifts and not (isinstance(filler, float) and filler <= unaffected):
            raise Refusal("a finite fill comes after the maximum is subtracted")
        self.terms.append(Fill(self._operand(condition, call), keep, filler))

    def _clamp(self, call: TorchCall) -> None:
        low, high = {
            "clamp": (call.arg(1, "min"), call.arg(2, "max")),
            "clamp_min": (call.arg(1, "min"), None),
            "clamp_max": (None, call.arg(1, "max")),
        }.get(call.name, (self._other_argument(call), None))
        limit = max(ABSORBING, torch.finfo(value_of(call.node).dtype).min)
        if high is not None and (self._number(high, call) < -limit or self.terms):
            raise Refusal(f"the scores are clamped to at most {self._number(high, call):g}")
        if low is not None:
            if (floor := self._number(low, call)) > limit:
                raise Refusal(f"the scores are clamped to at least {floor:g}")
            self.terms += [Floor(floor)] if self.terms and floor > -math.inf else []

    def _append_sinks(self, call: TorchCall) -> None:
        parts, dim = list(call.arg(0, "tensors")), call.arg(1, "dim", "axis", default=0)
        if self.sinks or self.shifts or len(parts) != 2 or not isinstance(dim, int):
            raise Refusal("the scores are concatenated with more than one sink")
        index = -1 if parts[0] is self.node else 0
        if len(shape_of(parts[index])) != len(self.axes) or not same(
            shape_of(parts[index])[dim], 1
        ):
            raise Refusal("the scores are concatenated with more than one sink")
        self.sinks = self._operand(parts[index], call)
        self.sink_column = dim % len(self.axes), index

    def softmax(self, softmax: Softmax) -> None:
        if not isinstance(softmax.dim, int) or not self.axes:
            raise Refusal("the softmax does not run over one known axis")
        dim = softmax.dim % len(self.axes)
        if self.sink_column and self.sink_column[0] != dim:
            raise Refusal("the scores are concatenated along another axis than the softmax's")
        self.keys = self.axes[dim]
        self.normalised = softmax.logits, dim, softmax.nodes[-1]
        self.node = softmax.nodes[-1]
        self.nodes += softmax.nodes

    def _slice(self, call: TorchCall) -> None:
        if not is_tensor(call.input) and call.arg(1) == 0:  # out of native_dropout's pair
            return
        if self.sink_column is None or not drops_column(call, *self.sink_column):
            raise Refusal("only part of the probabilities is used")
        self.sink_column = None

    def _dropout(self, call: TorchCall) -> None:
        if static(call.arg(2, "training", "train", default=True)) is False:
            return
        p = self._number(call.arg(1, "p", default=0.5), call)
        if p >= 1 or (p and self.dropout):
            raise Refusal("dropout is applied twice, or drops everything")
        self.dropout = self.dropout or p

    def _weigh(self, call: TorchCall) -> None:
        arg, divides = self._scaling(call)
        if (number := self._constant(arg, call)) is None:
            self.result_factors.append(Factor(self._operand(arg, call), divides))
        else:
            self.result_scale *= _multiplier(number, divides)

    def _nan_to_num(self, call: TorchCall) -> None:
        """The op gives zeros where the softmax of a hidden row gives NaN."""
        if call.arg(1, "nan") not in (None, 0):
            raise Refusal("NaN probabilities are replaced by something other than 0")
        self._refuse_after_division()

    def _zero(self, call: TorchCall) -> None:
        """Zeroing whole rows, or keys that are hidden already, is the same as hiding them."""
        condition, keep, value = self._selection(call)
        if self._constant(value, call) != 0:
            raise Refusal("probabilities are replaced by something other than 0")
        self._refuse_after_division()
        follows_softmax = self.node is self.normalised[-1] and not keep
        if follows_softmax and (test := hidden_row_test(condition, *self.normalised)):
            self.nodes += test
            return
        hide = Fill(self._operand(condition, call), keep, -math.inf)
        if not set(ax.leaves(self.keys)) & set(ax.flat(hide.condition.axes)):
            self.terms.append(hide)
        elif self.terms and self._hides_the_same(self.terms[-1], hide):
            self.terms[-1] = hide
        else:
            raise Refusal("probabilities are zeroed where the scores may not have been hidden")

    def _refuse_after_division(self) -> None:
        """The op's result is divided last, so a row that was zeroed to hide 0 / 0 would be NaN."""
        if any(factor.divides for factor in self.result_factors):
            raise Refusal("probabilities are zeroed after a division by a tensor")

    def _hides_the_same(self, term: Term, hide: Fill) -> bool:
        if not isinstance(term, Fill) or isinstance(term.value, Operand) or term.keep != hide.keep:
            return False
        (first, first_axes), (second, second_axes) = term.condition, hide.condition
        return (
            term.value * term.weight <= (ABSORBING if len(self.terms) == 1 else -math.inf)
            and ax.flat(first_axes) == ax.flat(second_axes)
            and self.operands.effects.same_value(first, second, self.operands.anchor)
        )

    def finish(self, second: Product) -> Match:
        if self.sink_column:
            raise Refusal("the sinks' column is multiplied with v")
        if TorchCall.of(second.node).name == "baddbmm" or second.operands.count(self.node) != 1:
            raise Refusal("the second product is more than probabilities times v")
        operands, result = second.bind(Operand(self.node, self.axes))
        v = operands[1 - second.operands.index(self.node)]

        keys, scores = set(ax.leaves(self.keys)), set(ax.flat(self.axes))
        held = [set(ax.flat(side.axes)) for side in self.sides]
        k_side = 0 if keys and keys <= held[0] else 1
        q, k = self.sides[1 - k_side], self.sides[k_side]
        summed = (scores | set(ax.flat(v.axes))) - set(ax.flat(result.axes))
        if keys != summed or not keys <= held[k_side] or keys & held[1 - k_side]:
            raise Refusal("the softmax does not run over the keys", self.normalised[-1])
        for operand in (*self.shifts, *(x.operand for x in self.factors + self.result_factors)):
            if keys & set(ax.flat(operand.axes)):
                step = self.readers.get(operand.node)
                raise Refusal("the scores or probabilities are scaled or shifted key by key", step)
        if self.outer == 0:
            raise Refusal("the cap is 0")

        row_axis = self.product.row_axis(1 - k_side)
        head_dim = [x for x in ax.flat([*q.axes, *k.axes]) if x not in scores]
        v_head_dim = [x for x in ax.flat(v.axes) if x not in scores]
        query_axis = [] if row_axis is None else q.axes[row_axis]
        q, q_scale = self.operands.read_scaled(q, self.product.node)
        k, k_scale = self.operands.read_scaled(k, self.product.node)
        return Match(
            q=q,
            k=k,
            v=self.operands.read(v, second.node),
            result=result,
            dtype=torch.promote_types(*(value_of(x.node).dtype for x in (self.product, second))),
            scores=self.widest,
            query_axis=query_axis,
            keys=self.keys,
            head_dim=list(dict.fromkeys(head_dim)),
            v_head_dim=v_head_dim,
            # tanh is odd, so a negative cap is a negative scale.
            scale=q_scale * k_scale * self.inner * (self.outer or 1.0),
            q_factors=self.factors,
            softcap=None if self.outer is None else abs(self.outer),
            terms=self.terms,
            sinks=self.sinks,
            dropout=self.dropout,
            result_scale=self.result_scale,
            result_factors=self.result_factors,
            nodes=[*self.nodes, second.node],
        )


def _same_shape(result: Node, source: Node) -> bool:
    """Whether broadcasting left the source's size alone. A symbolic size is never 1."""
    before, after = shape_of(source), shape_of(result)
    pairs = zip([1] * (len(after) - len(before)) + before, after, strict=False)
    return len(after) >= len(before) and all(same(y, 1) or not same(x, 1) for x, y in pairs)


def _multiplier(number: float, divides: bool) -> float:
    if not math.isfinite(number) or (divides and number == 0):
        raise Refusal("a scale is not finite")
    return 1 / number if divides else number


_SCORE_STEPS = {
    **dict.fromkeys(("mul", "div", "neg"), _Chain._scale),
    **dict.fromkeys(("add", "sub"), _Chain._add),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max", "max", "maximum"), _Chain._clamp),
    "tanh": _Chain._tanh,
    **dict.fromkeys(("masked_fill", "where"), _Chain._fill),
    "cat": _Chain._append_sinks,
}
_PROBABILITY_STEPS = {
    **dict.fromkeys(("mul", "div"), _Chain._weigh),
    **dict.fromkeys(("getitem", "slice"), _Chain._slice),
    **dict.fromkeys(("dropout", "native_dropout"), _Chain._dropout),
    **dict.fromkeys(("masked_fill", "where"), _Chain._zero),
    "nan_to_num": _Chain._nan_to_num,
}
_ALLOWED_WITH_SINKS = {"cast", "clone", "sub", "getitem", "slice", "dropout", "native_dropout"}
