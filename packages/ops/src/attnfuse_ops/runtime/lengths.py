"""Learns for which other lengths a decision about a `Problem` would be the same.

Decoding brings a new length at every step, and most decisions never look at it.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from attnfuse_core import Problem, ScoreTerm
from attnfuse_core.validation import MAX_LENGTH

T = TypeVar("T")


class Reach(NamedTuple):
    """The problems that a decision holds for, among those of one kind of call."""

    q_lens: range
    kv_lens: range
    # A window that hides nothing is dropped, so this varies with the lengths too.
    window: tuple[int | None, int | None]

    def covers(self, problem: Problem) -> bool:
        within = problem.q_len in self.q_lens and problem.kv_len in self.kv_lens
        return within and (problem.left, problem.right) == self.window


def decide_with_reach(decide: Callable[[Problem], T], problem: Problem) -> tuple[T, Reach]:
    """`decide(problem)`. It runs on watched lengths, and again on real ones if it needs more."""
    q, kv = _Length(problem.q_len), _Length(problem.kv_len)

    def watched(term: ScoreTerm) -> ScoreTerm:
        *outer, rows, columns = term.shape
        shape: Any = (*outer, 1 if rows == 1 else q, 1 if columns == 1 else kv)
        return ScoreTerm(shape, term.dtype)

    changes: dict[str, Any] = {"q_len": q, "kv_len": kv, "biases": (*map(watched, problem.biases),)}
    changes["mask"] = problem.mask and watched(problem.mask)
    try:
        decision = decide(problem._replace(**changes))
    except Exception:  # If the fault is not with the stand-ins, it now comes again.
        q.pin()
        kv.pin()
    else:
        return decision, Reach(q.alike, kv.alike, (problem.left, problem.right))
    return decide(problem), Reach(q.alike, kv.alike, (problem.left, problem.right))


class _Length:
    """A length that can be compared with integers or the other one. Any other use of it raises."""

    def __init__(self, value: int) -> None:
        self.value = value
        self.alike = range(MAX_LENGTH + 1)  # those that every comparison so far would treat alike

    def pin(self) -> None:
        self.alike = range(self.value, self.value + 1)

    def __lt__(self, other: "int | _Length") -> bool:
        if isinstance(other, _Length):
            return other > self._pinned()
        bound, start, stop = operator.index(other), self.alike.start, self.alike.stop
        below = self.value < bound
        self.alike = range(start, min(stop, bound)) if below else range(max(start, bound), stop)
        return below

    def __le__(self, other: "int | _Length") -> bool:
        return other >= self._pinned() if isinstance(other, _Length) else self < other + 1

    def __gt__(self, other: "int | _Length") -> bool:
        return not self <= other

    def __ge__(self, other: "int | _Length") -> bool:
        return not self < other

    def __eq__(self, other: Any) -> bool:
        return self >= other and self <= other

    def __bool__(self) -> bool:
        return self > 0

    def __repr__(self) -> str:
        return repr(self._pinned())

    def _pinned(self) -> int:
        self.pin()
        return self.value
