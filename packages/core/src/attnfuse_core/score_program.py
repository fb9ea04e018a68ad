"""A `score_mod` as data: a list of steps, each of which computes one number from earlier ones.

As text, `score + table[key]` is

    score;key;tensor 0;size 2;index 1 3;select 2 4;load 5;add 0 6;result 7

where an operand is the position of an earlier step. Exported programs hold such text, so an
operation never changes its meaning. Floats have 32 bits and integers 64. A boolean is 0 or 1.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple


class Operation(NamedTuple):
    """A letter for each operand and for the result: f is a float, i an integer, t a tensor."""

    takes: str
    gives: str


def _alike(names: str, takes: str, gives: str) -> dict[str, Operation]:
    return dict.fromkeys(names.split(), Operation(takes, gives))


# These take a literal in place of an operand.
LITERALS = {"real": float, "whole": int, "tensor": int}
OPERATIONS = {
    **_alike("score real", "", "f"),
    **_alike("batch head query key whole", "", "i"),
    # `number` reads `score_floats`, and `integer` reads `score_ints`. `element` is `number` with a
    # gradient, for stored programs that keep their captured tensors in those two.
    **_alike("number element to_float", "i", "f"),
    **_alike("integer int_abs", "i", "i"),
    **_alike("abs exp expm1 log log2 log10 log1p sqrt sigmoid erf", "f", "f"),
    **_alike("sin cos tan atan sinh cosh tanh floor round", "f", "f"),
    # The nearest float that the dtype has.
    **_alike("to_float16 to_bfloat16", "f", "f"),
    **_alike("add sub mul div fmod pow", "ff", "f"),
    "fma": Operation("fff", "f"),  # a * b + c, rounded once
    **_alike("less less_equal equal", "ff", "i"),
    **_alike("int_add int_sub int_mul int_floor_div int_and int_or int_xor", "ii", "i"),
    **_alike("int_less int_less_equal int_equal", "ii", "i"),
    "to_int": Operation("f", "i"),
    "where": Operation("iff", "f"),
    "int_where": Operation("iii", "i"),
    # (position, size): a negative position counts from the end, as in Python.
    "index": Operation("ii", "i"),
    # One of `captured`. `size` and `select` act on its first axis, and a load needs none left.
    "tensor": Operation("", "t"),
    "select": Operation("ti", "t"),
    "load": Operation("t", "f"),
    **_alike("size int_load", "t", "i"),
    "result": Operation("f", ""),
}
# What `score_analysis` adds to a program. No text holds these.
OUTPUTS = {
    "slope": Operation("f", ""),  # the result's derivative by the score
    # The result's derivative by this element, counted in row-major order, of the tensor that the
    # step's literal names: an index into `captured`, or None for `score_floats`.
    "scatter": Operation("if", ""),
    "bad_index": Operation("iii", ""),  # whether a position is out of bounds, it, and the size
    "bad_divisor": Operation("i", ""),  # whether an integer is divided by 0
}


class Step(NamedTuple):
    name: str
    operands: tuple[int, ...]
    literal: Any = None


Program = tuple[Step, ...]


class Steps:
    """A program that is being written. A step that it already has is not added again."""

    def __init__(self, program: Program = ()) -> None:
        self.steps = list(program)
        self._positions = {step: position for position, step in enumerate(program)}

    def add(self, name: str, *operands: int, literal: Any = None) -> int:
        step = Step(name, operands, literal)
        if name in OUTPUTS or step not in self._positions:
            self._positions[step] = len(self.steps)
            self.steps.append(step)
        return self._positions[step]

    def text(self) -> str:
        def words(step: Step) -> list[str]:
            numbers = step.operands if step.literal is None else (step.literal,)
            return [step.name, *[str(number) for number in numbers]]

        return ";".join([" ".join(words(step)) for step in self.steps])


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Program:
    """Raises unless every step is one that a backend can run as it stands."""
    steps: list[Step] = []
    for words in text.split(";"):
        try:
            steps.append(_step(words.split(" "), steps))
        except (KeyError, ValueError):
            raise ValueError(f"score_program must hold valid steps, got {words!r}") from None
    if [step.name == "result" for step in steps] != [False] * (len(steps) - 1) + [True]:
        raise ValueError(f"score_program must end in its one result, got {text!r}")
    return tuple(steps)


def origin(steps: Sequence[Step], position: int) -> tuple[int, int]:
    """Which of `captured` a step of kind t is part of, and how many of its axes are selected."""
    axis = 0
    while steps[position].name == "select":
        position, axis = steps[position].operands[0], axis + 1
    return steps[position].literal, axis


@functools.lru_cache(maxsize=256)
def tensors_read(text: str) -> frozenset[tuple[str, int, int]]:
    """The name of each step that takes a tensor, and that tensor's `origin`."""
    program = parse(text)
    readers = [step for step in program if OPERATIONS[step.name].takes.startswith("t")]
    named = [("tensor", step.literal, 0) for step in program if step.name == "tensor"]
    return frozenset([*named, *[(x.name, *origin(program, x.operands[0])) for x in readers]])


def _step(words: list[str], earlier: list[Step]) -> Step:
    name, *numbers = words
    if name in LITERALS:
        (literal,) = map(LITERALS[name], numbers)
        if name != "real" and not (-(2**63) if name == "whole" else 0) <= literal < 2**63:
            raise ValueError
        return Step(name, (), literal)
    operands = tuple(map(int, numbers))
    for operand, kind in zip(operands, OPERATIONS[name].takes, strict=True):
        if not 0 <= operand < len(earlier) or OPERATIONS[earlier[operand].name].gives != kind:
            raise ValueError
    return Step(name, operands)
