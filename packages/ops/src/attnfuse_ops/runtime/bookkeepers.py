"""Finds a backend's kernels for checking lengths and for appending to a cache, if any has them."""

import functools

import torch

from attnfuse_core import Problem, Tensors, hooks_of, values
from attnfuse_core.bookkeeping import Bookkeeper
from attnfuse_core.call import parse_backends
from attnfuse_ops._native import are_plain
from attnfuse_ops.runtime import first_use, selection
from attnfuse_ops.runtime.backends import installed_backends


def bookkeeper_for(problem: Problem, tensors: Tensors) -> Bookkeeper | None:
    """None leaves the work to torch's operators, which are all that a tracer can follow."""
    if problem.score_mod is None:
        for keeper in offered_on(problem.device, problem.backend):
            if are_plain(tensors) and _is_sound(keeper, problem.device):
                return keeper
    return None


def check_contents(problem: Problem, tensors: Tensors) -> None:
    (bookkeeper_for(problem, tensors) or values).check_contents(problem, tensors)


@functools.cache
def offered_on(device: torch.device, backend_option: str | None) -> tuple[Bookkeeper, ...]:
    """By the backends that the caller has not ruled out."""
    ruled_out = parse_backends(backend_option)[1]
    backends = [x for name, x in installed_backends().items() if name not in ruled_out]
    offers = [hooks_of(x).bookkeeper(device) for x in backends]
    return tuple(keeper for keeper in offers if keeper is not None)


def _is_sound(keeper: Bookkeeper, device: torch.device) -> bool:
    serves, fault = first_use.verdict_on_bookkeeper(keeper, device)
    if fault:
        selection.warn_once(
            f"attnfuse will check lengths and append to caches on {device} in many small launches, "
            f"since its kernels for that fail there: {fault}"
        )
    return serves
