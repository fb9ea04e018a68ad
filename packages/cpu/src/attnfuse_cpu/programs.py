"""Lowers a score program to the instructions that csrc/interpreter.h runs.

A value that varies with the queries alone, or with the keys alone, is computed once for many
scores, in a narrow register. Only one that varies with both takes a wide register.
"""

import enum
import functools
import itertools
import struct

from attnfuse_core.score_analysis import CHECKS, EXACT, Trained, steps_for
from attnfuse_core.score_program import OPERATIONS, Program, Step, origin
from attnfuse_cpu import _native, torch_math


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
# The order of `ScoreMod::sources`.
_FLOATS, _INTS, _CAPTURED = range(3)
_POOLS = {"number": _FLOATS, "element": _FLOATS, "integer": _INTS}


@functools.lru_cache(maxsize=256)
def for_forward(text: str) -> tuple[bytes, bytes]:
    return _lowered(text, ("result",)), _lowered(text, CHECKS)


@functools.lru_cache(maxsize=256)
def for_backward(text: str, trained: Trained) -> tuple[bytes, bytes]:
    return _lowered(text, ("result", "slope")), _lowered(text, ("scatter",), trained)


def _lowered(text: str, outputs: tuple[str, ...], trained: Trained = ()) -> bytes:
    """A `Program` of csrc/abi.h."""
    program = steps_for(text, outputs, trained)
    steps, varies = _with_spreads(tuple(_instruction(program, x) for x in program), outputs)
    registers = _registers(steps, varies)
    keyless = [n for n, how in enumerate(varies) if _Varies.BY_KEY not in how]
    order = keyless + [n for n, how in enumerate(varies) if _Varies.BY_KEY in how]
    counts = max([-1, *registers]) + 1, _RESULT - min([_RESULT, *registers])
    flags = _SCORES in registers, any(step.literal == EXACT for step in program)
    words = [struct.pack("6q", *counts, *flags, len(keyless), len(steps))]
    for n in order:
        name, operands, literal = steps[n]
        numbers = [_native.OPERATIONS.index(name), registers[n], *(registers[x] for x in operands)]
        numbers += [0] * (3 - len(operands))
        words.append(struct.pack("5qdq" if name == "real" else "7q", *numbers, *literal or (0, 0)))
    return b"".join(words)


def _instruction(program: Program, step: Step) -> Step:
    """With an `Instruction`'s literal and detail. A step of kind t becomes an offset."""
    name, operands, literal = step
    if name == "tensor":
        return Step("whole", (), (0, 0))
    if name in _POOLS:
        return Step("int_load" if name == "integer" else "load", operands, (_POOLS[name], 0))
    if name == "scatter":
        return Step(name, operands, (_FLOATS if literal is None else _CAPTURED + literal, 0))
    if name in ("size", "select", "load", "int_load"):
        index, axis = origin(program, operands[0])
        # A size is the same wherever the earlier indices lead.
        return Step(name, () if name == "size" else operands, (_CAPTURED + index, axis))
    if literal == EXACT and (address := torch_math.address_of(name)) is not None:
        return Step("torch_math", operands, (address, torch_math.MODE))
    return Step(name, operands, ({None: 0, EXACT: 1}.get(literal, literal), 0))


def _with_spreads(program: Program, outputs: tuple[str, ...]) -> tuple[list[Step], list[_Varies]]:
    """A value of the keys has them in its lanes. To meet one of the queries, it is spread out."""
    steps: list[Step] = []
    varies: list[_Varies] = []

    @functools.cache
    def spread(n: int) -> int:
        is_float = steps[n].name == "torch_math" or OPERATIONS[steps[n].name].gives == "f"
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
        elif position == len(steps) - 2 and steps[-1] == Step("result", (position,)):
            registers.append(_RESULT)  # The scores are done with.
        else:
            registers.append(free.pop() if free else next(wide))
        done = [n for n in {*step.operands, position} if last_use.get(n, position) == position]
        free += [registers[n] for n in sorted(done) if registers[n] < _RESULT]
    return registers
