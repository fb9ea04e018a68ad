"""Prepares a call: checks it, describes it as a `Problem`, and finds its backend.

That takes longer than a small attention, so the memo keeps the answers for each kind of call.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfuse_core import Backend, Options, Problem, Tensors, check_call, check_outputs
from attnfuse_core.call import RESULTS
from attnfuse_core.validation import label_of
from attnfuse_core.values import check_longest, has_values_to_check
from attnfuse_ops import _native
from attnfuse_ops.runtime import backends, bookkeepers, measurements, selection
from attnfuse_ops.runtime.arguments import typed
from attnfuse_ops.runtime.lengths import (
    ANY_LENGTH,
    UNBOUNDED,
    are_lengths_pinned,
    checked_lengths,
    decide_with_ranges,
    with_lengths,
)
from attnfuse_ops.runtime.memo import MEMO, Entry, Length
from attnfuse_ops.runtime.selection import Choice

Results = tuple[Any, ...]
"""Nothing for forward. For backward, the tensors that `RESULTS` names."""

# Options that count tokens. The checks ask only that they are not negative.
_COUNTS = ("window_left", "window_right", "max_seqlen_q", "max_seqlen_kv")
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype)


class _Kind:
    """What the calls that pass the same checks share. The memo files their choices under it."""

    def __init__(self, problem: Problem, given: Options, options: Options) -> None:
        # An option that is a tensor, say, may hold another value next time.
        self.is_constant = all(type(x) in _CONSTANTS for x in given)
        self.is_typed = all(type(x) is type(y) for x, y in zip(options, given, strict=True))
        # Whether the problem's lengths are sizes of q and k, and nothing else in it follows them.
        has_window = options.window_left is not None or options.window_right is not None
        self.is_dense = problem.layout != "thd" and problem.page_size is None and not has_window


class Plan(NamedTuple):
    """A checked call's problem, and who runs it."""

    problem: Problem
    checks_values: bool  # whether each call's lengths, offsets, pages or scales must be checked
    kind: _Kind

    @property
    def choice(self) -> Choice:
        """Raises if every backend refuses."""
        choice = self._selected()[0]
        selection.announce(choice)
        return choice

    def choose_without_warning(self) -> Choice:
        """For a caller that may yet go elsewhere."""
        return self._selected()[0]

    def generalized(
        self, tensors: Tensors, options: Options, results: Results = (), kept: Choice | None = None
    ) -> Entry | None:
        """The problem as an entry of the memo, for every call that may skip checks and selection.

        None if no call may. `kept` is a choice that holds at any length, as forward's does.
        """
        if self.checks_values or not self.kind.is_constant:
            return None
        choice, *ranges = (kept, ANY_LENGTH, ANY_LENGTH) if kept else self._selected()
        problem, lengths = self.problem, checked_lengths(self.problem, tensors, _named(results))
        for axis, size, alike in zip("qk", (problem.q_len, problem.kv_len), ranges, strict=True):
            least, greatest = max(alike.start, min(size, 1)), alike.stop - 1
            # A window that hides nothing is dropped, so the length must stay on its side of one.
            for bound in (options.window_left, options.window_right):
                if bound is not None and size <= bound:
                    greatest = min(greatest, bound)
                elif bound is not None:
                    least = max(least, bound + 1)
            lengths[axis] = Length(least, greatest, lengths[axis].places)
        problem = with_lengths(problem, lengths["q"], lengths["k"])
        return Entry(problem, [*lengths.values()], choice.is_final())

    def _selected(self) -> tuple[Choice, range, range]:
        problem = self.problem
        sizes = problem.q_len, problem.kv_len, problem.left, problem.right
        if (found := MEMO.find(self.kind, sizes)) is None:
            choice, *ranges = found = decide_with_ranges(selection.select, problem)
            lengths = [Length(x.start, x.stop - 1, [(sizes, n)]) for n, x in enumerate(ranges)]
            is_final = self.kind.is_constant and choice.is_final()
            MEMO.keep(self.kind, sizes, Entry(found, lengths, is_final))
        return found


def prepare(
    tensors: Tensors, options: Options, results: Results = (), contents: bool = True
) -> Plan:
    """Raises on bad input, of any type. Without `contents`, the caller checks what tensors hold."""
    plan: Plan | None = MEMO.find(Plan, (tensors, options, results))
    if plan is None:
        return _first_plan(tensors, options, results, contents)
    if not plan.kind.is_dense:
        options = options if plan.kind.is_typed else typed(tensors, options)
        plan = Plan(plan.problem.resized(tensors, options), *plan[1:])
    if plan.checks_values:
        _check_values(plan.problem, tensors, contents)
    return plan


def register_backend(name: str, backend: Backend) -> None:
    """Adds a backend that no installed package lists as an entry point."""
    backends.add(name, backend)
    bookkeepers.offered_on.cache_clear()
    measurements.table_for.cache_clear()
    MEMO.clear()


def forget() -> None:
    """Makes every call a first one again, and so every warning."""
    MEMO.clear()
    bookkeepers.offered_on.cache_clear()
    measurements.table_for.cache_clear()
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
    of_forward = _named(results)
    if options.score_mod is None:  # Or only torch's own ops read them, as torch.func's wrappers.
        check_memory(tensors.named() | of_forward)
    problem = Problem.of(tensors, options)
    plan = Plan(problem, has_values_to_check(problem), _Kind(problem, given, options))
    _check_values(problem, tensors, contents and plan.checks_values)
    check_outputs(tensors, options.layout, **of_forward)
    if plan.kind.is_constant:
        lengths = checked_lengths(problem, tensors, of_forward)
        kept = with_lengths(problem, lengths["q"], lengths["k"]) if plan.kind.is_dense else problem
        free = [*lengths.values(), *_counts(problem, tensors, given)]
        MEMO.keep(Plan, (tensors, given, results), Entry(plan._replace(problem=kept), free))
    return plan


def _named(results: Results) -> dict[str, Tensor]:
    return {name: x for name, x in zip(RESULTS, results, strict=False) if x is not None}


def _check_values(problem: Problem, tensors: Tensors, contents: bool) -> None:
    check_longest(problem, tensors)
    if contents:
        bookkeepers.check_contents(problem, tensors)


def _counts(problem: Problem, tensors: Tensors, options: Options) -> list[Length]:
    """The values of `_COUNTS` that pass the same checks as these do."""
    if are_lengths_pinned(problem, tensors):
        return []
    most = dict.fromkeys(_COUNTS, UNBOUNDED)
    if tensors.page_table is not None:
        most["max_seqlen_kv"] = tensors.page_table.shape[1] * tensors.k.shape[2]
    named = enumerate(options._asdict().items())
    return [
        Length(0, most[x], [(options, n)])
        for n, (x, value) in named
        if x in most and type(value) is int
    ]
