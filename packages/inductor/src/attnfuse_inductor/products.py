"""Matrix products, however they are spelled, as an einsum of two operands."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from attnfuse_inductor.axes import Axis, Operand, broadcast, expression, new_axis
from attnfuse_inductor.calls import TorchCall, is_tensor, shape_of
from attnfuse_inductor.sites import Refusal

Labels = Sequence[Hashable]


def is_product(node: Node) -> bool:
    name = TorchCall.of(node).name
    return name in ("matmul", "baddbmm", "einsum") and len(operands_of(node)) == 2


@dataclass(frozen=True)
class Product:
    node: Node
    operands: Sequence[Node]
    labels: Sequence[Labels]  # of each operand's axes
    result_labels: Labels

    @classmethod
    def of(cls, node: Node) -> "Product":
        call = TorchCall.of(node)
        operands = operands_of(node)
        ranks = [len(shape_of(x)) for x in operands]
        equation = call.arg(0, "equation") if call.name == "einsum" else "...ij,...jk->...ik"
        if call.in_place or not isinstance(equation, str) or min(ranks) < 2:
            raise Refusal(f"this form of {call.spelling} is not supported")

        inputs, result = _terms(equation)
        labels = [_labels(x, rank) for x, rank in zip(inputs, ranks, strict=True)]
        result_labels = _labels(result, len(shape_of(node)))
        for mine, theirs in (labels, labels[::-1]):
            if len(set(mine)) < len(mine) or set(mine) - {*theirs, *result_labels}:
                raise Refusal(f"einsum {equation!r} is more than a matrix product")
        return cls(node, operands, labels, result_labels)

    def bind(self, known: Operand | None = None) -> tuple[list[Operand], Operand]:
        """The operands and the result. Axes that `known` does not have get new atoms."""
        axis: dict[Hashable, Axis] = {}
        if known is not None:
            labels = self.labels[self.operands.index(known.node)]
            axis.update(zip(labels, known.axes, strict=True))
        pairs = zip(self.operands, self.labels, strict=True)
        sizes = [x for node, labels in pairs for x in zip(labels, shape_of(node), strict=True)]
        # Equal sizes may be written differently. `2 * s` says more about views than a symbol does.
        for label, size in sorted(sizes, key=lambda x: expression(x[1]).is_Symbol):
            axis[label] = axis.get(label) or new_axis(size)
        operands = [
            broadcast(operand, [axis[label] for label in labels])
            for operand, labels in zip(self.operands, self.labels, strict=True)
        ]
        return operands, Operand(self.node, [axis[label] for label in self.result_labels])

    def row_axis(self, side: int) -> int | None:
        """The last axis of one operand that the other operand lacks: for q, its queries."""
        own = [n for n, label in enumerate(self.labels[side]) if label not in self.labels[1 - side]]
        return own[-1] if own else None


def operands_of(node: Node) -> list[Node]:
    call = TorchCall.of(node)
    if call.name == "einsum":
        rest: Any = call.node.args[1:]
        found = rest[0] if rest and isinstance(rest[0], Sequence) else rest
    elif call.name == "baddbmm":
        found = [call.arg(1, "batch1"), call.arg(2, "batch2")]
    else:
        found = [call.input, call.arg(1, "other", "mat2")]
    return [x for x in found if is_tensor(x)]


def matrix_sizes(equation: str, shapes: Sequence[Sequence[int]]) -> tuple[int, int, int]:
    """The result of an unchecked einsum as a batch of matrices: their number, rows and columns."""
    inputs, result = _terms(equation)
    left, right, *_ = (
        {label: n for label, n in zip(_labels(x, len(shape)), shape, strict=False) if n != 1}
        for x, shape in zip([*inputs, ""], shapes, strict=False)
    )
    kept = [x for x in left.keys() | right.keys() if not isinstance(x, str) or x in result]
    return (
        math.prod(left[x] for x in kept if x in left and x in right),
        math.prod(left[x] for x in kept if x not in right),
        math.prod(right[x] for x in kept if x not in left),
    )


def _terms(equation: str) -> tuple[list[str], str]:
    """Those of the operands, and that of the result, which an equation may leave out."""
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        once = sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1)
        result = "..." + "".join(once)
    return inputs.split(","), result


def _labels(term: str, rank: int) -> Labels:
    """An ellipsis becomes numbers, counted from its right end as broadcasting does."""
    before, _, after = term.partition("...")
    return [*before, *range(rank - len(before) - len(after), 0, -1), *after]
