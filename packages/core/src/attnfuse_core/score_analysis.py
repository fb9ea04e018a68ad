"""What follows from a score program: derivatives, checks of indices, and where rounding counts."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from attnfuse_core.score_program import OPERATIONS, Program, Step, Steps, origin, parse

CHECKS = ("bad_index", "bad_divisor")
# The literal of a step whose last bit can change a bucket or a branch.
EXACT = "exact"
_APPROXIMATED = (
    *("exp", "expm1", "log", "log2", "log10", "log1p", "pow", "sqrt", "sigmoid", "erf"),
    *("sin", "cos", "tan", "atan", "sinh", "cosh", "tanh"),
)
_JUMPS = ("floor", "round", "fmod", "to_int", "to_float16", "to_bfloat16")
_COMPARISONS = ("less", "less_equal", "equal")

Trained = tuple[int | None, ...]


class _Float:
    """A step of a program, with enough arithmetic to write the rules below."""

    def __init__(self, steps: Steps, position: int) -> None:
        self.steps, self.position = steps, position

    def apply(self, name: str, *others: Any) -> "_Float":
        operands = [x.position for x in (self, *map(self.like, others))]
        return _Float(self.steps, self.steps.add(name, *operands))

    def like(self, x: Any) -> "_Float":
        if isinstance(x, _Float):
            return x
        return _Float(self.steps, self.steps.add("real", literal=float(x)))

    def __add__(self, other: Any) -> "_Float":
        return self.apply("add", other)

    def __sub__(self, other: Any) -> "_Float":
        return self.apply("sub", other)

    def __rsub__(self, other: Any) -> "_Float":
        return self.like(other) - self

    def __mul__(self, other: Any) -> "_Float":
        if self.steps.steps[self.position] == Step("real", (), 1.0):
            return self.like(other)
        return self.apply("mul", other)

    def __truediv__(self, other: Any) -> "_Float":
        return self.apply("div", other)


def _of_pow(g: _Float, y: _Float, a: _Float, b: _Float) -> tuple[_Float, _Float]:
    by_base = b.apply("equal", 0).apply("where", 0, g * b * a.apply("pow", b - 1))
    return by_base, a.apply("equal", 0).apply("where", 0, g * y * a.apply("log"))


def _sign(x: _Float) -> _Float:
    return x.apply("equal", 0).apply("where", 0, x.apply("less", 0).apply("where", -1, 1))


# From the derivative g by a step's value y, and its operands, to the derivative by each of those.
# `floor` and `round` have none. At a kink, these give what torch does.
_RULES: dict[str, Callable[..., tuple[_Float | None, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, 0 - g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, 0 - g * y / b),
    "fmod": lambda g, y, a, b: (g, g * ((y - a) / b).apply("round")),
    "fma": lambda g, y, a, b, c: (g * b, g * a, g),
    "pow": _of_pow,
    "to_float16": lambda g, y, a: (g,),
    "to_bfloat16": lambda g, y, a: (g,),
    "where": lambda g, y, c, a, b: (None, c.apply("where", g, 0), c.apply("where", 0, g)),
    "abs": lambda g, y, a: (g * _sign(a),),
    "exp": lambda g, y, a: (g * y,),
    "expm1": lambda g, y, a: (g * (y + 1),),
    "log": lambda g, y, a: (g / a,),
    "log2": lambda g, y, a: (g / (a * math.log(2)),),
    "log10": lambda g, y, a: (g / (a * math.log(10)),),
    "log1p": lambda g, y, a: (g / (a + 1),),
    "sqrt": lambda g, y, a: (g / (y + y),),
    "tanh": lambda g, y, a: (g * (1 - y * y),),
    "sigmoid": lambda g, y, a: (g * y * (1 - y),),
    "sin": lambda g, y, a: (g * a.apply("cos"),),
    "cos": lambda g, y, a: (0 - g * a.apply("sin"),),
    "tan": lambda g, y, a: (g * (y * y + 1),),
    "sinh": lambda g, y, a: (g * a.apply("cosh"),),
    "cosh": lambda g, y, a: (g * a.apply("sinh"),),
    "atan": lambda g, y, a: (g / (a * a + 1),),
    "erf": lambda g, y, a: (g * (0 - a * a).apply("exp") * (2 / math.sqrt(math.pi)),),
}


@functools.lru_cache(maxsize=256)
def steps_for(text: str, outputs: tuple[str, ...], trained: Trained = ()) -> Program:
    """The steps that it takes to give these outputs, such as "result", "slope" or `CHECKS`.

    There is a "scatter" only for the `trained` tensors.
    """
    program = _with_exact_steps(parse(text))
    steps = Steps(program[:-1])
    _add_derivatives(steps, program, trained)
    _add_checks(steps, program)
    steps.add("result", *program[-1].operands)  # Last, so that it can take the scores' place.
    return _pruned(steps.steps, outputs)


def trained_tensors(gradients: Sequence[str]) -> dict[str, int | None]:
    """Those of a problem's `gradients` that a program reads, each with its scatters' literal."""
    return {
        name: None if name == "score_floats" else int(name.removeprefix("captured"))
        for name in gradients
        if name == "score_floats" or name.startswith("captured")
    }


def _with_exact_steps(program: Program) -> Program:
    """Marks steps that decide a jump. Jumps on the score don't count: it is inexact anyway."""
    of_score: set[int] = set()
    for position, step in enumerate(program):
        if step.name == "score" or not of_score.isdisjoint(step.operands):
            of_score.add(position)
    decisive: set[int] = set()
    for position, step in reversed([*enumerate(program)]):
        if position in decisive or (
            step.name in (*_JUMPS, *_COMPARISONS) and position not in of_score
        ):
            decisive.update(step.operands)
    return tuple(
        step._replace(literal=EXACT) if n in decisive and step.name in _APPROXIMATED else step
        for n, step in enumerate(program)
    )


def _add_derivatives(steps: Steps, program: Program, trained: Trained) -> None:
    result = _Float(steps, *program[-1].operands)
    derivatives, slope = {result.position: result.like(1)}, result.like(0)
    for position, step in reversed([*enumerate(program[:-1])]):
        if (g := derivatives.get(position)) is None:
            continue
        if step.name == "score":
            slope = g
        elif step.name == "element" and None in trained:
            steps.add("scatter", *step.operands, g.position)
        elif step.name == "load" and (index := origin(program, *step.operands)[0]) in trained:
            steps.add("scatter", _row_major(steps, *step.operands), g.position, literal=index)
        elif step.name in _RULES:
            values = [_Float(steps, n) for n in (position, *step.operands)]
            for n, part in zip(step.operands, _RULES[step.name](g, *values), strict=True):
                if part is not None and OPERATIONS[program[n].name].gives == "f":
                    derivatives[n] = derivatives[n] + part if n in derivatives else part
    steps.add("slope", slope.position)


def _row_major(steps: Steps, position: int) -> int:
    """A step that says how many elements of its tensor come before this one."""
    name, operands, _ = steps.steps[position]
    if name == "tensor":
        return steps.add("whole", literal=0)
    whole, index = operands
    start = steps.add("int_mul", _row_major(steps, whole), steps.add("size", whole))
    return steps.add("int_add", start, index)


def _add_checks(steps: Steps, program: Program) -> None:
    zero = steps.add("whole", literal=0)
    for name, operands, _ in program:
        if name == "int_floor_div":
            steps.add("bad_divisor", steps.add("int_equal", operands[1], zero))
        elif name == "index":
            position, size = operands
            below = steps.add("int_less", position, steps.add("int_sub", zero, size))
            above = steps.add("int_less_equal", size, position)
            steps.add("bad_index", steps.add("int_or", below, above), position, size)


def _pruned(steps: list[Step], outputs: tuple[str, ...]) -> Program:
    needed = {position for position, step in enumerate(steps) if step.name in outputs}
    for position in reversed(range(len(steps))):
        if position in needed:
            needed.update(steps[position].operands)
    renamed = {old: new for new, old in enumerate(sorted(needed))}
    return tuple(
        steps[old]._replace(operands=tuple(renamed[n] for n in steps[old].operands))
        for old in renamed
    )
