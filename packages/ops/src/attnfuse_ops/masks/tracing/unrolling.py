"""Writes out the sums of rows.py, one column after another, in the steps that programs have."""

import functools
from typing import Any

from attnfuse_core.score_program import Step, Steps
from attnfuse_ops.torch_private import run_while_tracing

Traced = tuple[tuple[str, tuple[int, ...], Any], ...]
"""The fields of each `Step`."""


@run_while_tracing
def unrolled(traced: Traced) -> str:
    """The program's text. Dynamo would take seconds to trace this loop, so it just runs it."""
    return _unrolled(traced)


@functools.lru_cache(maxsize=256)
def _unrolled(traced: Traced) -> str:
    program = Steps()
    moved: dict[int, int] = {}  # where the steps that are the same for every column went

    def at_column(position: int, column: int, written: dict[int, int]) -> int:
        if position in moved:
            return moved[position]
        if position not in written:
            name, operands, literal = traced[position]
            if name == "column":
                name, literal = "whole", column
            places = [at_column(n, column, written) for n in operands]
            written[position] = program.add(name, *places, literal=literal)
        return written[position]

    def total(term: int, length: int, add: str) -> int:
        step, so_far = Step(*traced[term]), at_column(term, 0, {})
        for column in range(1, length):
            written: dict[int, int] = {}
            if step.name == "mul":
                factors = [at_column(n, column, written) for n in step.operands]
                so_far = program.add("fma", *factors, so_far)
            else:
                so_far = program.add(add, so_far, at_column(term, column, written))
        return so_far

    for position, (name, operands, literal) in enumerate(traced):
        if name in ("sum", "int_sum"):
            moved[position] = total(operands[0], literal, name.replace("sum", "add"))
        elif name != "column" and all(n in moved for n in operands):
            moved[position] = program.add(name, *[moved[n] for n in operands], literal=literal)
    return program.text()
