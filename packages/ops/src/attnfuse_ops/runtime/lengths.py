"""Works out for which other lengths a call's checks, and its choice of backend, would be the same.

Decoding brings a new length at every step, and most decisions never look at it.
"""

import operator
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch import Tensor

from attnfuse_core import Problem, ScoreTerm, Tensors
from attnfuse_core.call import TENSORS, argument_of
from attnfuse_core.layout import axes_of
from attnfuse_core.validation import MAX_LENGTH
from attnfuse_ops.runtime.memo import Length

T = TypeVar("T")
UNBOUNDED = 2**63 - 1
ANY_LENGTH = range(MAX_LENGTH + 1)


def with_lengths(problem: Problem, q_len: Any, kv_len: Any) -> Problem:
    """The problem with stand-ins wherever it holds a length."""

    def resized(term: ScoreTerm) -> ScoreTerm:
        *outer, rows, columns = term.shape
        shape = (*outer, 1 if rows == 1 else q_len, 1 if columns == 1 else kv_len)
        return ScoreTerm(shape, term.dtype)

    biases, mask = tuple(map(resized, problem.biases)), problem.mask and resized(problem.mask)
    return problem._replace(q_len=q_len, kv_len=kv_len, biases=biases, mask=mask)


def are_lengths_pinned(problem: Problem, tensors: Tensors) -> bool:
    """Whether a mask or a bias must fit lengths that are not those of q and k."""
    axes = "".join(TENSORS[argument_of(name)].axes for name in tensors.named())
    return (problem.page_size is not None or problem.layout == "thd") and bool({"q", "k"} & {*axes})


def checked_lengths(
    problem: Problem, tensors: Tensors, results: dict[str, Tensor]
) -> dict[Hashable, Length]:
    """The sizes that pass the same checks as these do. The tokens are under "q" and "k"."""
    is_paged, is_pinned = problem.page_size is not None, are_lengths_pinned(problem, tensors)
    lengths: dict[Hashable, Length] = {}
    for label, x in (tensors.named() | results).items():
        name = argument_of(label)
        broadcasts = name in TENSORS and TENSORS[name].broadcasts
        axes = axes_of(name, problem.layout, is_paged).rjust(x.dim(), "*")
        for n, (axis, size) in enumerate(zip(axes[len(axes) - x.dim() :], x.shape, strict=True)):
            if axis in "qk" and not is_pinned and not (broadcasts and size == 1):
                lengths.setdefault(axis, Length(0, MAX_LENGTH, [])).places.append((x, n))
            else:  # It is pinned by name, as one tensor may be two arguments.
                bounds = (min(size, 1), UNBOUNDED) if axis in "n*" else (size, size)
                lengths[label, n] = Length(*bounds, [(x, n)])
    return lengths


def decide_with_ranges(decide: Callable[[Problem], T], problem: Problem) -> tuple[T, range, range]:
    """`decide(problem)`, and the values of `q_len` and `kv_len` that it holds for.

    It runs on stand-ins that note each comparison, and again on real lengths if it needs more.
    """
    q, kv = _StandIn(problem.q_len), _StandIn(problem.kv_len)
    try:
        return decide(with_lengths(problem, q, kv)), q.alike, kv.alike
    except Exception:  # If the fault is not with the stand-ins, it now comes again.
        q.pin()
        kv.pin()
    return decide(problem), q.alike, kv.alike


class _StandIn:
    """A length that can be compared with integers or the other one. Any other use of it raises."""

    def __init__(self, value: int) -> None:
        self.value = value
        self.alike = ANY_LENGTH  # those that every comparison so far would treat alike

    def pin(self) -> None:
        self.alike = range(self.value, self.value + 1)

    def __lt__(self, other: "int | _StandIn") -> bool:
        if isinstance(other, _StandIn):
            return other > self._pinned()
        bound, start, stop = operator.index(other), self.alike.start, self.alike.stop
        below = self.value < bound
        self.alike = range(start, min(stop, bound)) if below else range(max(start, bound), stop)
        return below

    def __le__(self, other: "int | _StandIn") -> bool:
        return other >= self._pinned() if isinstance(other, _StandIn) else self < other + 1

    def __gt__(self, other: "int | _StandIn") -> bool:
        return not self <= other

    def __ge__(self, other: "int | _StandIn") -> bool:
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
