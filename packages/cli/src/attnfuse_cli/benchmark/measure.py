"""Checks each contender's result on a workload, and then times those that are right."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from attnfuse_cli.benchmark.contenders import REFERENCE, Contender, ours
from attnfuse_cli.benchmark.timing import Clock, latency, take_turns
from attnfuse_cli.benchmark.workloads import Workload, WorkloadInputs
from attnfuse_core import UnsupportedError


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Race:
    """The contenders that `check` has passed, and the reason why each of the others is left out.

    It holds no inputs, so that many races can wait their turn on one device.
    """

    passed: dict[str, Contender] = field(default_factory=dict)
    not_timed: dict[str, str] = field(default_factory=dict)
    # The part of `not_timed` that is a bug of ours: a wrong result, or an error that is no refusal.
    faults: dict[str, str] = field(default_factory=dict)

    def seconds(self, inputs: WorkloadInputs, clock: Clock = latency) -> dict[str, float]:
        """Each contender's best of three turns."""

        def turn(contender: Contender) -> float:
            with contender.setting():
                return clock(functools.partial(_results, contender, inputs), inputs.q.device)

        return take_turns({x: functools.partial(turn, c) for x, c in self.passed.items()}, rounds=3)


def check(work: Workload, entrants: Mapping[str, Contender], inputs: WorkloadInputs) -> Race:
    """Runs each contender once, which also compiles it, and compares it with the reference."""
    dtype, race = inputs.q.dtype, Race()
    kinds = {work.sinks and not contender.omits_sinks for contender in entrants.values()}
    expected = {sinks: _expected(replace(work, sinks=sinks), inputs) for sinks in kinds}

    for name, contender in entrants.items():
        is_fault = contender.is_ours
        try:
            with contender.setting():
                results = _results(contender, inputs)
        except Exception as raised:  # torch has no error of its own for a refusal.
            is_fault &= not isinstance(raised, UnsupportedError)
            why = f"raises {type(raised).__name__}: {' '.join(str(raised).split())[:300]}"
        else:
            error = _error(work, results, expected[work.sinks and not contender.omits_sinks])
            if error <= tolerance(dtype):
                race.passed[name] = contender
                continue
            why = f"is off by {error:.1e}"
        race.not_timed[name] = why
        if is_fault:
            race.faults[name] = why
    return race


def tolerance(dtype: torch.dtype) -> float:
    """For a gross check that the right thing is timed. The conformance tests hold the tight one."""
    return max(1e-4, 8 * torch.finfo(dtype).eps)


def largest_error(results: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    """The largest difference, as a share of its tensor's largest value. NaN carries through."""
    errors = [(x - y).abs().max() / y.abs().max() for x, y in zip(results, expected, strict=True)]
    return torch.stack(errors).max().item()


def _results(contender: Contender, inputs: WorkloadInputs) -> list[Tensor]:
    """The output and, in training, the gradients of q, k and v."""
    q, k, v, grad_out = inputs
    out = contender.attend(q, k, v)
    if grad_out is None:
        return [out]
    return [out.detach(), *torch.autograd.grad(out, (q, k, v), grad_out)]


def _expected(work: Workload, inputs: WorkloadInputs) -> list[Tensor]:
    """The last sequence's results, computed in chunks of queries to bound the memory."""
    q, k, v = (x[-1:].detach().float().requires_grad_(work.training) for x in inputs[:3])
    reference = ours(replace(work, as_mask=False), q.dtype, q.device, REFERENCE)
    outs, run = [], work.checked_at_a_time or work.q_len
    for first in range(0, work.q_len, run):
        rows = slice(first, first + run)
        keys = slice(work.length - work.q_len + rows.stop if work.causal else None)
        out = reference.attend(q[:, :, rows], k[:, :, keys], v[:, :, keys])
        if inputs.grad_out is not None:
            torch.autograd.backward(out, inputs.grad_out[-1:, :, rows].float())
        outs.append(out.detach())
    return [torch.cat(outs, 2), *(x.grad for x in (q, k, v) if x.grad is not None)]


def _error(work: Workload, results: list[Tensor], expected: list[Tensor]) -> float:
    """By runs of tokens: under a causal mask, the first ones would dwarf an error in the last."""
    run = work.checked_at_a_time or max(work.length, work.q_len)
    actual, right = ([y for x in xs for y in x[-1:].split(run, 2)] for xs in (results, expected))
    return largest_error(actual, right)
