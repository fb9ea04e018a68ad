"""Lowers a score program to the instructions that csrc/interpreter.h runs.

A value that varies with the queries alone, or with the keys alone, is computed once for many
scores, in a narrow register. Only one that varies with both takes a wide register.
"""

import enum
import functools
import itertools
import struct

from attnfuse_core.score_analysis import CHECKS, steps_for
from attnfuse_core.score_program import OPERATIONS, Program, Step
from attnfuse_cpu import _native


class _Varies(enum.Flag):
    NEVER = 0
    BY_QUERY = 1
    BY_KEY = 2
    BY_SCORE = 3


_OF_INPUTS = {
    "score": _Varies.BY_SCORE,
    "head": _Varies.BY_QUERY,
    "query": _Varies.BY_QUERY,
    "key": _Varies.BY_KEY,
}
# Two wide registers lie in the block of scores itself. They may be the same memory.
_SCORES, _RESULT = -1, -2


@functools.lru_cache(maxsize=256)
def for_forward(text: str) -> tuple[bytes, bytes]:
    return _lowered(text, ("result",)), _lowered(text, CHECKS)


@functools.lru_cache(maxsize=256)
def for_backward(text: str) -> tuple[bytes, bytes]:
    return _lowered(text, ("result", "slope")), _lowered(text, ("scatter",))


def _lowered(text: str, outputs: tuple[str, ...]) -> bytes:
    """A `Program` of csrc/abi.h."""
    steps, varies = _with_spreads(steps_for(text, outputs), outputs)
    registers = _registers(steps, varies)
    keyless = [n for n, how in enumerate(varies) if _Varies.BY_KEY not in how]
    order = keyless + [n for n, how in enumerate(varies) if _Varies.BY_KEY in how]
    counts = max([-1, *registers]) + 1, _RESULT - min([_RESULT, *registers])
    words = [struct.pack("5q", *counts, _SCORES in registers, len(keyless), len(steps))]
    for n in order:
        name, operands, literal = steps[n]
        numbers = [_native.OPERATIONS.index(name), registers[n], *(registers[x] for x in operands)]
        numbers += [0] * (3 - len(operands))
        words.append(struct.pack("5qd" if name == "real" else "6q", *numbers, literal or 0))
    return b"".join(words)


def _with_spreads(program: Program, outputs: tuple[str, ...]) -> tuple[list[Step], list[_Varies]]:
    """A value of the keys has them in its lanes. To meet one of the queries, it is spread out."""
    steps: list[Step] = []
    varies: list[_Varies] = []

    @functools.cache
    def spread(n: int) -> int:
        is_float = OPERATIONS[steps[n].name].gives == "f"
        steps.append(Step("spread" if is_float else "int_spread", (n,)))
        varies.append(_Varies.BY_SCORE)
        return len(steps) - 1

    moved: list[int] = []
    for step in program:
        operands = [moved[n] for n in step.operands]
        how = _Varies.BY_SCORE if step.name in outputs else _OF_INPUTS.get(step.name, _Varies.NEVER)
        for n in operands:
            how |= varies[n]
        if how is _Varies.BY_SCORE:
            operands = [spread(n) if varies[n] is _Varies.BY_KEY else n for n in operands]
        moved.append(len(steps))
        steps.append(step._replace(operands=tuple(operands)))
        varies.append(how)
    return steps, varies


def _registers(steps: list[Step], varies: list[_Varies]) -> list[int]:
    """Wide ones are used again, so that they stay in cache."""
    last_use = {n: position for position, step in enumerate(steps) for n in step.operands}
    narrow, wide = itertools.count(), itertools.count(_RESULT - 1, -1)
    registers: list[int] = []
    free: list[int] = []
    for position, step in enumerate(steps):
        if varies[position] is not _Varies.BY_SCORE:
            registers.append(next(narrow))
            continue
        if step.name == "score":
            registers.append(_SCORES)
        elif steps[position + 1 :] == [Step("result", (position,))]:  # The scores are done with.
            registers.append(_RESULT)
        else:
            registers.append(free.pop() if free else next(wide))
        done = [n for n in {*step.operands, position} if last_use.get(n, position) == position]
        free += [registers[n] for n in sorted(done) if registers[n] < _RESULT]
    return registers
