"""Turns a call into its `Problem`. Checks take longer than a small attention, and calls repeat."""

from collections.abc import Hashable
from typing import Any

from attnfuse_core import Options, Problem, Tensors, check_call, check_values

_PROBLEMS: dict[Hashable, Problem] = {}
_MAX_PROBLEMS = 1024


def describe(tensors: Tensors, settings: dict[str, Any]) -> Problem:
    """Raises on bad input."""
    if problem := recall(tensors, settings):
        return problem
    options = Options(**settings)
    check_call(tensors, options)
    problem = Problem.of(tensors, options)
    check_values(problem, tensors)
    if not Problem.reads_values(tensors, options):
        remember(_PROBLEMS, _signature(tensors, settings), problem)
    return problem


def remember(known: dict[Hashable, Problem], signature: Hashable, problem: Problem) -> None:
    if len(known) >= _MAX_PROBLEMS:
        known.clear()
    known[signature] = problem


def recall(tensors: Tensors, settings: dict[str, Any]) -> Problem | None:
    """The same, but only for a call like one that has been described before."""
    problem = _PROBLEMS.get(_signature(tensors, settings))
    if problem is not None:
        check_values(problem, tensors)
    return problem


def _signature(tensors: Tensors, settings: dict[str, Any]) -> Hashable:
    described = [None if x is None else (x.shape, x.dtype, x.device) for x in tensors.flattened()]
    return frozenset(settings.items()), *described
