"""Prepares a call: checks it, describes it as a `Problem`, and finds its backend.

Doing that takes longer than a small attention, so it is done once for each kind of call. A kind is
all that the checks look at, less the lengths. The native memo tells kinds apart.
"""

import functools
from typing import Any

from torch import Tensor

from attnfuse_core import (
    Backend,
    Options,
    Problem,
    Tensors,
    check_call,
    check_outputs,
)
from attnfuse_core.call import RESULTS, TENSORS, argument_of
from attnfuse_core.layout import axes_of
from attnfuse_core.validation import MAX_LENGTH, label_of
from attnfuse_core.values import check_longest, has_values_to_check
from attnfuse_ops import _native
from attnfuse_ops.runtime import backends, bookkeepers, selection
from attnfuse_ops.runtime.arguments import typed
from attnfuse_ops.runtime.lengths import Reach, decide_with_reach
from attnfuse_ops.runtime.selection import Choice

Results = tuple[Any, ...]
"""Nothing for forward. For backward, the tensors that `RESULTS` names."""

_MEMO = _native.Memo()
# What a way in has made of a plan, by `_native.signature`. It is emptied whenever plans are.
SHORTCUTS: dict[bytes | None, Any] = {}
_MOST_SHORTCUTS = 1024
_CHOICES_OF_A_KIND = 16
# Options that count tokens. The checks ask only that they are not negative.
_COUNTS = ("window_left", "window_right", "max_seqlen_q", "max_seqlen_kv")


class Plan:
    """A checked call's problem, and who runs it."""

    def __init__(self, problem: Problem, kind: "_Kind") -> None:
        self.problem, self._kind, self.checks_values = problem, kind, kind.checks_values
        self._choice: Choice | None = None

    @property
    def choice(self) -> Choice:
        """Raises if every backend refuses."""
        if self._choice is None:
            choice = self._kind.choice_for(self.problem)
            selection.announce(choice)
            if not choice.is_final():
                return choice
            self._choice = choice
        return self._choice

    def foresee(self) -> Choice:
        """`choice` without its warnings, for a caller that may yet go elsewhere."""
        return self._choice or self._kind.choice_for(self.problem)

    def resized(self, tensors: Tensors, options: Options) -> "Plan":
        """The plan of another call of this kind."""
        options = options if self._kind.is_typed else typed(tensors, options)
        return Plan(self.problem.resized(tensors, options), self._kind)


class _Kind:
    """What the calls of one kind share."""

    def __init__(self, checks_values: bool, is_typed: bool) -> None:
        self.checks_values = checks_values
        self.is_typed = is_typed  # whether `typed` leaves their options as they are
        self._choices: list[tuple[Choice, Reach]] = []

    def choice_for(self, problem: Problem) -> Choice:
        for choice, reach in self._choices:
            if reach.covers(problem):
                return choice
        choice, reach = decide_with_reach(selection.select, problem)
        if choice.is_final():
            self._choices = [(choice, reach), *self._choices[: _CHOICES_OF_A_KIND - 1]]
        return choice


def prepare(
    tensors: Tensors, options: Options, results: Results = (), contents: bool = True
) -> Plan:
    """Raises on bad input, of any type. Without `contents`, the caller checks what tensors hold."""
    plan: Plan | None = _MEMO.find(tensors, options, results)
    if plan is None:
        return _first_plan(tensors, options, results, contents)
    if plan.checks_values:
        if Problem.reads_values(tensors, options):
            plan = plan.resized(tensors, options)
        _check_values(plan.problem, tensors, contents)
    return plan


def prepare_own(tensors: Tensors, options: Options) -> Plan:
    """`prepare` for a call whose lengths, offsets and pages we worked out or checked ourselves."""
    return _MEMO.find(tensors, options, ()) or _first_plan(tensors, options, (), contents=False)


def keep_shortcut(seen_as: bytes, way: Any) -> None:
    if len(SHORTCUTS) >= _MOST_SHORTCUTS:  # Each step of decoding adds one.
        SHORTCUTS.clear()
    SHORTCUTS[seen_as] = way


def register_backend(name: str, backend: Backend) -> None:
    """Adds a backend that no installed package lists as an entry point."""
    backends.add(name, backend)
    bookkeepers.offered_on.cache_clear()
    _MEMO.clear()
    SHORTCUTS.clear()


def forget() -> None:
    """Makes every call a first one again, and so every warning."""
    _MEMO.clear()
    bookkeepers.offered_on.cache_clear()
    SHORTCUTS.clear()
    selection.warn_once.cache_clear()


def check_memory(named: dict[str, Tensor]) -> None:
    """Kernels follow sizes and strides, wherever those lead."""
    for name, x in named.items():
        if _native.lacks_memory(x):
            raise ValueError(
                f"{label_of(name)} must have memory for its shape {tuple(x.shape)} and strides "
                f"{x.stride()}, got a tensor whose storage was freed or cut short"
            )


def _first_plan(tensors: Tensors, given: Options, results: Results, contents: bool) -> Plan:
    options = typed(tensors, given)
    check_call(tensors, options)
    backends.check_backend_name(options.backend)
    of_forward = {name: x for name, x in zip(RESULTS, results, strict=False) if x is not None}
    if options.score_mod is None:  # Or only torch's own ops read them, as torch.func's wrappers.
        check_memory(tensors.named() | of_forward)
    is_typed = all(type(x) is type(y) for x, y in zip(options, given, strict=True))
    problem = Problem.of(tensors, options)
    plan = Plan(problem, _Kind(has_values_to_check(problem), is_typed))
    _check_values(problem, tensors, contents and plan.checks_values)
    check_outputs(tensors, options.layout, **of_forward)
    guards = functools.partial(_guards, tensors, given, of_forward, plan.problem)
    _MEMO.keep(tensors, given, results, plan, guards)
    return plan


def _check_values(problem: Problem, tensors: Tensors, contents: bool) -> None:
    check_longest(problem, tensors)
    if contents:
        bookkeepers.check_contents(problem, tensors)


def _guards(
    tensors: Tensors, options: Options, results: dict[str, Tensor], problem: Problem
) -> list[tuple[int, int, int]]:
    """The sizes that pass the same checks as these do, in the terms of the memo's `Guard`."""
    listed = [
        (name, x)
        for name, field in [*tensors._asdict().items(), *results.items()]
        for x in (field if isinstance(field, list | tuple) else [field])
        if x is not None
    ]
    paged = tensors.page_table is not None
    # With these, the lengths that a mask or a bias must fit are not those of q and k.
    pinned = (paged or problem.layout == "thd") and any(map(_spans_tokens, tensors.named()))

    guards: list[tuple[int, int, int]] = []
    first_of: dict[str, int] = {}
    for name, x in listed:
        broadcasts = name in TENSORS and TENSORS[name].broadcasts
        axes = axes_of(name, problem.layout, paged).rjust(x.dim(), "*")
        for axis, size in zip(axes[len(axes) - x.dim() :], x.shape, strict=True):
            if axis in "qk" and not pinned and not (broadcasts and size == 1):
                guards.append((0, MAX_LENGTH, first_of.setdefault(axis, len(guards))))
            elif axis in "n*":
                guards.append((min(size, 1), 2**63 - 1, len(guards)))
            else:
                guards.append((size, size, len(guards)))
    for name, value in options._asdict().items():
        if type(value) is int:
            least, greatest = (0, 2**63 - 1) if name in _COUNTS and not pinned else (value, value)
            if name == "max_seqlen_kv" and tensors.page_table is not None:
                greatest = min(greatest, tensors.page_table.shape[1] * tensors.k.shape[2])
            guards.append((least, greatest, len(guards)))
    return guards


def _spans_tokens(name: str) -> bool:
    return not {"q", "k"}.isdisjoint(TENSORS[argument_of(name)].axes)
