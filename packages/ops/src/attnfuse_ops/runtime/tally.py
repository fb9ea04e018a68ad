"""Counts and times attention calls, for `attnfuse run`. Unlike a profile, it keeps only totals."""

import contextlib
import dataclasses
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from attnfuse_core import Problem


class Kind(NamedTuple):
    """What the calls in one row of a tally share."""

    q: tuple[int, ...]
    k: tuple[int, ...]
    dtype: torch.dtype
    # "forward", "backward", "forward mode", or "compiled" for what compiled code leaves to torch
    step: str
    backend: str  # "torch" for a call that activation did not take
    reason: str = ""  # why it did not

    @classmethod
    def of(cls, problem: Problem, step: str, backend: str) -> "Kind":
        q = problem.batch, problem.q_heads, problem.q_len, problem.head_dim
        k = problem.batch, problem.kv_heads, problem.kv_len, problem.head_dim
        return cls(q, k, problem.dtype, step, backend)


@dataclasses.dataclass
class Total:
    calls: int = 0
    seconds: float = 0.0  # on the host, which does not wait for a GPU
    problems: set[Problem] = dataclasses.field(default_factory=set)


Tally = defaultdict[Kind, Total]

OPEN: list[Tally] = []
_ADDING = threading.Lock()


def start() -> Tally:
    """A new tally, which fills with every thread's calls until it is stopped."""
    OPEN.append(tally := Tally(Total))
    return tally


def stop(tally: Tally) -> Tally:
    with _ADDING:
        OPEN[:] = [other for other in OPEN if other is not tally]
    return tally


def add(kind: Kind, calls: int = 0, seconds: float = 0.0, problem: Problem | None = None) -> None:
    with _ADDING:
        for tally in OPEN:
            tally[kind].calls += calls
            tally[kind].seconds += seconds
            if problem is not None and problem.score_mod is None:  # A function may hold tensors.
                tally[kind].problems.add(problem)


@contextlib.contextmanager
def timed(kind: Kind, problem: Problem | None = None) -> Iterator[None]:
    began = time.perf_counter()
    yield
    add(kind, 1, time.perf_counter() - began, problem)
