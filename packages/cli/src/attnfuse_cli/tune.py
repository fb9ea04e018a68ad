"""Times every backend on each kind of call that a program made, for `attnfuse run --tune`."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from attnfuse_cli.benchmark.timing import best_times
from attnfuse_cli.common import first_line, is_too_large
from attnfuse_core import Problem, Tensors
from attnfuse_ops.runtime import measurements, selection
from attnfuse_ops.runtime.adapters import Candidate
from attnfuse_ops.runtime.first_use.small_case import OTHERS_DRAWN, Inputs, in_words

_ROUNDS = 3
# Pages and packing are timed with room for the longest sequence in each row, which may be far more
# than the program held.
_MOST_ELEMENTS = 2**29


@dataclass
class Tuned:
    kind: str
    seconds: measurements.Seconds = field(default_factory=dict)
    not_timed: dict[str, str] = field(default_factory=dict)  # each backend's reason, or all's


def tune(problems: Iterable[Problem], left_to_torch: Iterable[Problem]) -> list[Tuned]:
    """Keeps the times for later runs. The largest call of each kind stands for it."""
    on_torch = {measurements.kind_of(x): x for x in left_to_torch}
    by_size = sorted({*problems, *on_torch.values()}, key=lambda x: x.batch * x.q_len * x.kv_len)
    kinds = {measurements.kind_of(x): x for x in by_size if _has_a_choice(x)}
    # The program may have left another default device behind, or no gradients.
    with torch.device("cpu"), torch.enable_grad():
        return [_tuned(problem, kind in on_torch) for kind, problem in kinds.items()]


def _has_a_choice(problem: Problem) -> bool:
    is_empty = not problem.batch * problem.q_heads * problem.q_len * problem.kv_len
    return measurements.is_tunable(problem) and not (is_empty or problem.named_backends)


def _tuned(problem: Problem, against_torch: bool) -> Tuned:
    if problem.dropout:  # Its calls with and without gradients are one kind.
        problem = problem._replace(gradients=problem.gradients or ("q", "k", "v"))
    tuned = Tuned(f"{problem.batch} x {problem.q_heads} heads, {in_words(problem)}")
    tokens = problem.q_heads * problem.q_len + problem.kv_heads * problem.kv_len
    if unknown := set(problem.others) - OTHERS_DRAWN:
        tuned.not_timed["all"] = f"no inputs can be drawn for {min(unknown)}"
    elif problem.batch * tokens * problem.head_dim > _MOST_ELEMENTS:
        tuned.not_timed["all"] = "its inputs would take gigabytes"
    else:
        sound, tuned.not_timed = selection.checked_candidates(problem)
        try:
            tuned.seconds = _race(problem, sound, against_torch)
        except Exception as error:
            if not is_too_large(error):
                raise
            tuned.not_timed["all"] = first_line(error)
    if tuned.seconds:
        measurements.keep(problem, tuned.seconds)
    return tuned


def _race(
    problem: Problem, candidates: dict[str, Candidate], against_torch: bool
) -> measurements.Seconds:
    drawn = Inputs(problem).tensors().flattened()
    tensors = Tensors.unflattened([x if x is None else x.to(problem.device) for x in drawn])
    calls: dict[str, Callable[[], object]] = {
        name: functools.partial(_passes, x, problem, tensors) for name, x in candidates.items()
    }
    if against_torch:
        calls[measurements.TORCH] = _on_torch(problem, tensors)
    for call in calls.values():  # It may compile.
        call()
    return best_times(calls, problem.device, _ROUNDS if len(calls) > 1 else 1)


def _passes(candidate: Candidate, problem: Problem, tensors: Tensors) -> None:
    with torch.no_grad():
        outputs = candidate.forward(problem, tensors)
        if problem.training:
            grad_lse = outputs.lse.nan_to_num(0, 0, 0) if problem.return_lse else None
            candidate.backward(problem, tensors, outputs, outputs.out, grad_lse)


def _on_torch(problem: Problem, tensors: Tensors) -> Callable[[], None]:
    """For a problem that came from a call of SDPA."""
    inputs = {
        name: x.detach().requires_grad_(name in problem.gradients)
        for name, x in tensors.differentiable().items()
    }

    def call() -> None:
        out: Tensor = torch.nn.functional.scaled_dot_product_attention(
            *(inputs["q"], inputs["k"], inputs["v"], inputs.get("bias0", tensors.mask)),
            *(problem.dropout, problem.right == 0),
            scale=problem.scale,
            enable_gqa=problem.group > 1,
        )
        if problem.training:
            torch.autograd.grad(out, [inputs[name] for name in problem.gradients], out)

    return call


def in_lines(tuned: Tuned) -> list[str]:
    fastest = min(tuned.seconds.values(), default=math.inf)
    times = sorted(tuned.seconds.items(), key=lambda pair: pair[1])
    return [
        f"  {tuned.kind}",
        *(f"    {name}: {x * 1e3:.3f} ms, {x / fastest:.2f}x" for name, x in times),
        *(f"    {name}: not timed, as {why}" for name, why in tuned.not_timed.items()),
    ]
