"""Runs a problem on the backend that was chosen for it."""

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import Options, Outputs, Problem, Tensors
from attnfuse_core.layout import in_memory_order
from attnfuse_ops.runtime import tally
from attnfuse_ops.runtime.plans import Results, prepare
from attnfuse_ops.runtime.selection import Choice
from attnfuse_ops.torch_private import is_profiling


def forward(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    """The whole route below autograd: prepare, select, run."""
    plan = prepare(tensors, options)
    return forward_on(plan.choice, plan.problem, tensors)


def backward(
    results: Results, tensors: Tensors, options: Options, choice: Choice | None = None
) -> list[Tensor]:
    """`choice` is forward's. An op can't be handed that, and so comes to the same one again."""
    plan = prepare(tensors, options, results)
    return backward_on(choice or plan.choice, plan.problem, results, tensors)


def bound(choice: Choice, problem: Problem, tensors: Tensors) -> Callable[[Problem, Tensors], Any]:
    """`forward_on` for this kind of call, in as few steps as the backend can offer."""
    direct = None if tally.OPEN else choice.backend.bind(problem, tensors)
    return direct or functools.partial(forward_on, choice)


def forward_on(choice: Choice, problem: Problem, tensors: Tensors) -> tuple[Tensor, Tensor]:
    if problem.score_mod is None and is_observed():  # Dynamo could not trace the question.
        with observed("forward", choice, problem):
            out, lse = choice.backend.forward(problem, tensors)
    else:
        out, lse = choice.backend.forward(problem, tensors)
    if choice.backend.arranges_results:
        return out, lse
    out, lse = in_memory_order(out, problem.out_order), lse.contiguous()
    if problem.score_mod is not None:  # Autograd follows the backend's own operators.
        return out, lse
    return out.detach(), lse.detach()  # They may be views, which autograd lets nobody edit.


def backward_on(
    choice: Choice, problem: Problem, results: Results, tensors: Tensors
) -> list[Tensor]:
    grad_out, grad_lse, out, lse = results
    arguments = problem, tensors, Outputs(out, lse), grad_out, grad_lse
    if is_observed():
        with observed("backward", choice, problem):
            gradients = choice.backend.backward(*arguments)
    else:
        gradients = choice.backend.backward(*arguments)
    if choice.backend.arranges_results:
        return [gradients[name] for name in problem.gradients]
    return [in_memory_order(gradients[name], order_of(name, problem)) for name in problem.gradients]


def order_of(gradient: str, call: Problem | Options) -> str | None:
    return call.gradient_order if gradient in ("q", "k", "v") else None


def kernels_in_profile(profile: torch.profiler.profile) -> Counter[tuple[str, str]]:
    """How often each (backend, kernel) ran while the profiler was recording."""
    found = (re.fullmatch(r"attnfuse\[(\w+):(.+)\]", event.name) for event in profile.events())
    return Counter((match[1], match[2]) for match in found if match)


def is_observed() -> bool:
    return bool(tally.OPEN) or is_profiling()


@contextlib.contextmanager
def observed(step: str, choice: Choice, problem: Problem) -> Iterator[None]:
    """Names the kernel in a profile, and counts the call in any open tally."""
    kind = tally.Kind.of(problem, step, choice.name)
    with tally.timed(kind, problem), contextlib.ExitStack() as stack:
        if is_profiling():
            kernel = choice.backend.kernel_name(problem)
            stack.enter_context(torch.profiler.record_function(f"attnfuse[{choice.name}:{kernel}]"))
        yield
