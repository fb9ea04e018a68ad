"""Whether a backend may serve a problem: from memory, from disk, or by running its small case."""

import os
from collections.abc import Callable
from typing import NamedTuple

import torch

from attnfuse_core import Problem, hooks_of
from attnfuse_core.bookkeeping import Bookkeeper
from attnfuse_ops.runtime.adapters import Candidate
from attnfuse_ops.runtime.first_use.comparison import mismatch
from attnfuse_ops.runtime.first_use.isolation import run_isolated
from attnfuse_ops.runtime.first_use.record import Record
from attnfuse_ops.runtime.first_use.small_case import OTHERS_DRAWN, in_words, small_case
from attnfuse_ops.runtime.first_use.small_step import misplacement

FAILED = "failed its check at first use"


class Verdict(NamedTuple):
    serves: bool = True
    remark: str = ""  # why it does not, or why it does without a check


# Never emptied or changed: backward finds forward's backend by asking again.
_VERDICTS: dict[Problem | tuple[Bookkeeper, torch.device], Verdict] = {}


def verdict_on(name: str, candidate: Candidate, problem: Problem) -> Verdict:
    """For a problem that the backend does not refuse."""
    if not _wants_check(candidate, problem) or _is_switched_off():
        return Verdict()
    verdict = _verdict_on(*_case_for(name, candidate, problem))
    if verdict.serves or not hooks_of(candidate.backend).fall_back():
        return verdict
    return Verdict(True, f"{verdict.remark}. It now runs {candidate.kernel_name(problem)}")


def _verdict_on(candidate: Candidate, case: Problem) -> Verdict:
    if (verdict := _VERDICTS.get(case)) is not None:
        return verdict
    if (fault := Record.of(candidate.backend, case).read()) is not None:
        verdict = _judged(case, fault)
    elif not is_capturing():
        verdict = _checked(candidate, case)
    else:
        when = "while a CUDA graph is being captured: make the call once before that"
        verdict = Verdict(False, f"can't run its check at first use ({in_words(case)}) {when}")
        if not (case.training or case.dropout):  # Nothing later has to repeat this choice.
            return verdict
    return _VERDICTS.setdefault(case, verdict)


def verdict_on_bookkeeper(keeper: Bookkeeper, device: torch.device) -> Verdict:
    """It stays off the disk: a process with no compiler must find that out, and still attend."""
    if (verdict := _VERDICTS.get((keeper, device))) is not None:
        return verdict
    if is_capturing():
        return Verdict(False)
    fault, _ = _fault_of(lambda: misplacement(keeper, device))
    return _VERDICTS.setdefault((keeper, device), Verdict(not fault, fault))


def check_again(name: str, candidate: Candidate, problem: Problem) -> Verdict | None:
    """Replaces the verdict that later processes will find. None if the backend wants no check."""
    return check(name, candidate, problem) if _wants_check(candidate, problem) else None


def check(name: str, candidate: Candidate, problem: Problem) -> Verdict:
    """Runs the problem's small case now, whether or not the backend asks for that."""
    return _checked(*_case_for(name, candidate, problem))


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _wants_check(candidate: Candidate, problem: Problem) -> bool:
    if problem.device.type not in candidate.checked_on:
        return False
    if problem.score_mod is not None or problem.score_program is not None:
        return False  # Nothing says that the caller's function makes sense at other sizes.
    sizes = (problem.batch, problem.q_heads, problem.q_len, problem.kv_len)
    is_empty = 0 in (*sizes, problem.head_dim, problem.v_head_dim)
    can_run = not is_empty and (problem.gpu is None or problem.gpu.present)
    return can_run and hooks_of(candidate.backend).needs_check(problem)


def _is_switched_off() -> bool:
    if (setting := os.environ.get("ATTNFUSE_CHECK", "1")) not in ("0", "1"):
        raise ValueError(f"ATTNFUSE_CHECK must be 0 or 1, got {setting!r}")
    return setting == "0"


def _case_for(name: str, candidate: Candidate, problem: Problem) -> tuple[Candidate, Problem]:
    candidate, problem = candidate.unwrapped(problem)
    case = small_case(problem)._replace(backend=name)
    if case.dropout and not case.training:
        # Checkpointing runs the call again with gradients, and must get the same backend's mask.
        trained = case._replace(gradients=("q", "k", "v"))
        if not case.fp8 and case.kv_dtype is None and not candidate.refusals(trained):
            return candidate, trained
    return candidate, case


def _checked(candidate: Candidate, case: Problem) -> Verdict:
    if unknown := set(case.others) - OTHERS_DRAWN:
        return Verdict(True, f"runs with no check at first use, which lacks {min(unknown)}")
    if reasons := candidate.refusals(case):
        return _judged(case, f"it refuses that case: {'; '.join(reasons)}")
    fault, is_lasting = _fault_of(lambda: mismatch(candidate, case) or "")
    if is_lasting:
        Record.of(candidate.backend, case).write(fault)
    return _judged(case, fault)


def _fault_of(run: Callable[[], str]) -> tuple[str, bool]:
    """What the check found wrong, or "", and whether another process would find the same."""
    try:
        return run_isolated(run), True
    except (torch.OutOfMemoryError, MemoryError):
        raise  # That says nothing about the kernel.
    except Exception as error:  # The next may have the compiler or the room that this one lacks.
        return f"{type(error).__name__}: {error}", False


def _judged(case: Problem, fault: str) -> Verdict:
    if not fault:
        return Verdict()
    return Verdict(False, f"{FAILED} ({in_words(case)}): {fault}")
