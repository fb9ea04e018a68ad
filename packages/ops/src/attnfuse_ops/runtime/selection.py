"""Picks the backend of highest priority that does not refuse a problem, or one measured faster.

Dynamo traces `select` for a call with a `score_mod`. It knows no backend's name.
"""

import functools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from attnfuse_core import FallbackWarning, Feature, Problem, Trait, UnsupportedError, hooks_of
from attnfuse_ops.runtime import first_use, measurements
from attnfuse_ops.runtime.adapters import (
    Candidate,
    InTheResultsLayout,
    OnWiderCopies,
    WithOtherBackward,
)
from attnfuse_ops.runtime.backends import allowed_backends, installed_backends
from attnfuse_ops.torch_private import run_while_tracing

Refusals = dict[str, list[str]]


class Choice(NamedTuple):
    name: str
    backend: Candidate
    warnings: tuple[str, ...]  # for a call that runs, if this is not what its caller would expect

    def is_final(self) -> bool:
        """While a CUDA graph is captured, a better backend may still await its first check."""
        return not (self.warnings and first_use.is_capturing())


@dataclass(frozen=True)
class Explanation:
    """Which backend runs a call, on which of its kernels, and why the others refuse it.

    Attributes:
        backend, kernel: The names of the chosen backend and of its kernel.
        refused: The reasons of each backend that refuses the call.
        measured: If tuning made the choice, the seconds that each backend took.
    """

    backend: str
    kernel: str
    refused: Refusals
    # If a measurement made the choice, the seconds that each backend took.
    measured: measurements.Seconds | None = None

    def __str__(self) -> str:
        times = ", ".join(f"{name} {x * 1e3:.3g} ms" for name, x in (self.measured or {}).items())
        why = f", chosen by a measurement ({times})" if times else ""
        return f"runs on {self.backend} ({self.kernel}){why}{_listing(self.refused)}"


def select(problem: Problem) -> Choice:
    """The same for a problem every time, so backward always lands on forward's backend."""
    return _select(problem)[0]


def _select(problem: Problem) -> tuple[Choice, Refusals]:
    warned: list[str] = []
    name, backend, refused = _first_willing(problem, _candidates(problem), warned)
    passed_over = refused
    if problem.fp8 and _is_fallback(problem, name, backend):
        # Where no kernel reads FP8, a fused one on wider copies still beats holding every score.
        copies = f"attnfuse is running FP8 attention on {problem.dtype} copies."
        warned.append(copies + _listing(refused))
        widened = {each: OnWiderCopies(x) for each, x in installed_backends().items()}
        name, backend, refused = _first_willing(problem, widened, warned)
    if _is_fallback(problem, name, backend):
        warned.append(
            f"attnfuse is falling back to its {name} backend, whose memory grows with the square "
            f"of the length. Pass backend='{name}' to choose it without this warning."
            + _listing(refused)
        )
    return Choice(name, backend, tuple(warned)), passed_over


def explain_problem(problem: Problem) -> Explanation:
    """What `select` would do, with the reasons of every backend that refuses."""
    (choice, passed_over), candidates = _select(problem), _candidates(problem)
    refused = {
        name: why
        for name, x in candidates.items()
        if (why := passed_over.get(name) or x.refusals(problem))
    }
    is_measured = choice.name == _measured_winner(problem, _by_priority(problem, candidates))
    seconds = measurements.seconds_for(problem) if is_measured else None
    return Explanation(choice.name, choice.backend.kernel_name(problem), refused, seconds)


def may_fuse_programs(device: torch.device, dtype: torch.dtype, option: str | None) -> bool:
    """Whether a `score_mod` is worth tracing: an allowed kernel runs programs on such tensors."""
    return any(
        Feature.SCORE_PROGRAM in support.features
        and Trait.QUADRATIC not in support.traits
        and support.runs_on(device)
        and dtype in support.dtypes
        for support in [x.SUPPORT for x in allowed_backends(option).values()]
    )


def check_ahead(problem: Problem) -> dict[str, first_use.Verdict]:
    """Runs afresh the check at first use of each backend that takes the problem and wants one."""
    willing = {name: x for name, x in _candidates(problem).items() if not x.refusals(problem)}
    verdicts = {name: first_use.check_again(name, x, problem) for name, x in willing.items()}
    return {name: verdict for name, verdict in verdicts.items() if verdict is not None}


def checked_candidates(problem: Problem) -> tuple[dict[str, Candidate], dict[str, str]]:
    """The fused backends that take the problem and pass its small case, and the others' faults."""
    allowed = allowed_backends(problem.backend)
    willing = {
        name: x
        for name, x in _candidates(problem).items()
        if name in allowed and Trait.QUADRATIC not in x.traits and not x.refusals(problem)
    }
    verdicts = {name: first_use.check(name, x, problem) for name, x in willing.items()}
    faults = {name: f"it {x.remark}" for name, x in verdicts.items() if not x.serves}
    return {name: x for name, x in willing.items() if name not in faults}, faults


def announce(choice: Choice) -> None:
    """Gives each of a choice's warnings, unless this process has given it before."""
    for message in choice.warnings:
        _warn_even_if_traced(message)


def _candidates(problem: Problem) -> dict[str, Candidate]:
    backends = installed_backends()
    if problem.backward is not None and (problem.training or problem.score_mod is not None):
        second = None
        for backend in backends.values():
            second = hooks_of(backend).BACKWARDS.get(problem.backward, second)
        return {name: WithOtherBackward(x, second) for name, x in backends.items()}
    candidates = {name: Candidate(x) for name, x in backends.items()}
    if problem.out_order in ("bshd", "sbhd") and problem.gradient_order == problem.out_order:
        for name, x in backends.items():
            if not candidates[name].arranges_results:
                candidates[name] = InTheResultsLayout(x)
    return candidates


def _first_willing(
    problem: Problem, candidates: Mapping[str, Candidate], warned: list[str]
) -> tuple[str, Candidate, Refusals]:
    """It adds to `warned` what the checks at first use found."""
    refused: Refusals = {}
    for name in _in_order(problem, candidates):
        if not (reasons := candidates[name].refusals(problem)):
            serves, remark = first_use.verdict_on(name, candidates[name], problem)
            if remark:
                warned.append(f"attnfuse's {name} backend {remark}")
            if serves:
                return name, candidates[name], refused
            reasons = [remark]
        refused[name] = reasons
    who = "no backend can" if problem.backend is None else f"backend={problem.backend!r} can't"
    raise UnsupportedError(f"{who} run this attention:{_listing(refused)}")


def _in_order(problem: Problem, candidates: Mapping[str, Candidate]) -> list[str]:
    """The backends to ask."""
    names = _by_priority(problem, candidates)
    winner = _measured_winner(problem, names)
    return names if winner is None else [winner, *[name for name in names if name != winner]]


def _measured_winner(problem: Problem, ranked: list[str]) -> str | None:
    if problem.score_mod is not None or problem.named_backends:
        return None
    seconds = measurements.seconds_for(problem)
    usual = next((name for name in ranked if name in seconds), None)
    return usual and measurements.winner(seconds, usual, ranked)


def _by_priority(problem: Problem, candidates: Mapping[str, Candidate]) -> list[str]:
    """Those with no priority are sure to refuse, and go first to say why."""
    names = list(allowed_backends(problem.backend))
    if problem.named_backends:
        return names
    priorities = {name: candidates[name].priority(problem) for name in names}
    ranked = sorted([(-rank, name) for name, rank in priorities.items() if rank is not None])
    return [name for name in names if priorities[name] is None] + [x for _, x in ranked]


def _is_fallback(problem: Problem, name: str, backend: Candidate) -> bool:
    return Trait.QUADRATIC in backend.traits and problem.backend != name


def _listing(refused: Refusals) -> str:
    return "".join([f"\n  {name} refuses: {'; '.join(why)}" for name, why in refused.items()])


@run_while_tracing
def _warn_even_if_traced(message: str) -> None:
    warn_once(message)


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)
