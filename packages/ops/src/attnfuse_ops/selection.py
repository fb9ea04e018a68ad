"""Picks the first backend, in order of preference, that does not refuse a problem."""

import functools
import importlib
import importlib.util
import warnings
from dataclasses import dataclass
from typing import cast

from attnfuse_core import Backend, FallbackWarning, Problem, UnsupportedError
from attnfuse_ops.flash_backward import FlashBackward

# Fastest first: each name, and the module that implements `Backend` for it.
BACKENDS = {
    "cudnn": "attnfuse_cudnn",
    "triton": "attnfuse_triton",
    "sdpa": "attnfuse_ops.sdpa",
    "cpu": "attnfuse_cpu",
    "reference": "attnfuse_reference",
}


@dataclass(frozen=True)
class Explanation:
    """Which backend runs a call, on which of its kernels, and why the others refuse it."""

    backend: str
    kernel: str
    refused: dict[str, list[str]]

    def __str__(self) -> str:
        return f"runs on {self.backend} ({self.kernel}){_listing(self.refused)}"


def check_backend_name(name: str | None) -> None:
    """Several names, joined by commas, are tried in that order."""
    if name is not None and not BACKENDS.keys() >= set(name.split(",")):
        raise ValueError(f"backend must be None or one of {tuple(BACKENDS)}, got {name!r}")


@functools.cache
def load(name: str) -> Backend | None:
    """The backend, or None if it is not installed. One that is there but broken raises."""
    if importlib.util.find_spec(BACKENDS[name]) is None:
        return None
    return cast(Backend, importlib.import_module(BACKENDS[name]))


def installed_backends() -> dict[str, Backend]:
    return {name: backend for name in BACKENDS if (backend := load(name))}


def explain_problem(problem: Problem, forced: str | None = None) -> Explanation:
    """What `select` would do, with the reasons of every backend that refuses."""
    if forced is not None:
        problem = problem._replace(backend=forced)
    name, backend, _ = first_willing(problem)
    refused = {other: reasons for other in BACKENDS if (reasons := _refusals(other, problem))}
    return Explanation(name, backend.kernel_name(problem), refused)


@functools.lru_cache(maxsize=1024)
def select(problem: Problem) -> tuple[str, Backend]:
    """A pure function of the problem, so backward always lands on forward's backend."""
    name, backend, refused = first_willing(problem)
    if name == "reference" and problem.backend != "reference":
        warn_of_reference(refused)
    return name, backend


def first_willing(problem: Problem) -> tuple[str, Backend, dict[str, list[str]]]:
    check_backend_name(forced := problem.backend)
    refused = {}
    for name in problem.candidates(BACKENDS):
        if reasons := _refusals(name, problem):
            refused[name] = reasons
        else:
            return name, cast(Backend, _load_for(name, problem)), refused
    raise refusal(forced, refused)


def refusal(forced: str | None, refused: dict[str, list[str]]) -> UnsupportedError:
    who = "no backend can" if forced is None else f"backend={forced!r} can't"
    return UnsupportedError(f"{who} run this attention:{_listing(refused)}")


def _load_for(name: str, problem: Problem) -> Backend | None:
    backend = load(name)
    if backend and problem.backward == "flash" and problem.training:
        return FlashBackward(backend, cast(Backend, load("sdpa")))
    return backend


def _refusals(name: str, problem: Problem) -> list[str]:
    backend = _load_for(name, problem)
    return backend.refusals(problem) if backend else [f"attnfuse-{name} is not installed"]


def _listing(refused: dict[str, list[str]]) -> str:
    return "".join(f"\n  {name} refuses: {'; '.join(why)}" for name, why in refused.items())


def warn_of_reference(refused: dict[str, list[str]]) -> None:
    _warn_once(
        "attnfuse is falling back to its reference backend, whose memory grows with the square "
        "of the length. Pass backend='reference' to choose it without this warning."
        + _listing(refused)
    )


def warn_of_copies(dtype: object, refused: dict[str, list[str]]) -> None:
    _warn_once(f"attnfuse is running FP8 attention on {dtype} copies.{_listing(refused)}")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)
