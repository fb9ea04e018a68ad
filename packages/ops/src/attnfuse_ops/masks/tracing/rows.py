"""Rows of captured tensors, and sums over them, as in `torch.dot(a[q_idx], b[kv_idx])`.

A row is traced once, as its element at a "column" step, and a "sum" step adds up the columns.
Programs have neither step: unrolling.py writes each sum out, so backends see only single numbers.
"""

import functools
import operator

import torch

from attnfuse_ops.masks.tracing.value import FLOAT, INT, WIDENED, Elements, Value

# A program grows by a few steps for each element of a row.
MAX_LENGTH = 1024
# On rows, each of these sums the product of its tensors. `mean` then divides.
REDUCTIONS = frozenset(
    "sum mean dot vdot vecdot inner einsum matmul __matmul__ __rmatmul__".split()  # noqa: SIM905
)


class Row:
    """A vector for each score. `element` is its value at the column that a sum is adding."""

    def __init__(self, element: Value, length: int) -> None:
        self.element, self.shape = element, (length,)
        self.trace, self.dtype = element.trace, element.dtype

    @classmethod
    def of(cls, elements: Elements) -> "Row":
        trace = elements.trace
        if torch.jit.is_tracing():  # It has no guards, so it would miss a change of length.
            raise trace.stop("a row of a tensor")
        if not 1 <= elements.shape[0] <= MAX_LENGTH:
            raise trace.stop(f"a row that is empty or longer than {MAX_LENGTH}")
        length = operator.index(elements.shape[0])  # This specializes a symbolic size.
        column = trace.add("column") if length > 1 else trace.add("whole", literal=0)
        position = trace.add("select", elements.position, column)
        return cls(Elements(trace, position, elements.dtype, ()).load(), length)


def reduced(name: str, rows: list[Row], dtype: torch.dtype) -> Value:
    """One of `REDUCTIONS`. As in torch, it accumulates wide and rounds to `dtype` at the end."""
    trace, length = rows[0].trace, max([x.shape[0] for x in rows])
    wide = FLOAT if WIDENED[dtype] == FLOAT else INT
    term = functools.reduce(operator.mul, [x.element.cast(dtype).cast(wide) for x in rows])
    step = trace.add("sum" if wide == FLOAT else "int_sum", term.position, literal=length)
    total = Value(trace, step, wide)
    return (total / length if name == "mean" else total).cast(dtype)
