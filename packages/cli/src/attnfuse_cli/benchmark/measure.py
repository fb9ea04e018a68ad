"""Checks each contender's result on a workload, and then times those that are right."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from attnfuse_cli.benchmark.contenders import REFERENCE, Contender, ours
from attnfuse_cli.benchmark.timing import Clock, latency, take_turns
from attnfuse_cli.benchmark.workloads import Inputs, Workload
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

    def seconds(self, inputs: Inputs, clock: Clock = latency) -> dict[str, float]:
        """Each contender's best of three turns."""

        def turn(contender: Contender) -> float:
            with contender.setting():
                return clock(functools.partial(_results, contender, inputs), inputs.q.device)

        return take_turns({x: functools.partial(turn, c) for x, c in self.passed.items()}, rounds=3)


def check(work: Workload, entrants: Mapping[str, Contender], inputs: Inputs) -> Race:
    """Runs each contender once, which also compiles it, and compares it with the reference."""
    dtype, race = inputs.q.dtype, Race()
    # A gross check that the right thing is timed. The conformance tests hold the tight one.
    tolerance = 1e-4 if dtype == torch.float32 else 8 * torch.finfo(dtype).eps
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
            error = _error(results, expected[work.sinks and not contender.omits_sinks])
            if error <= tolerance:
                race.passed[name] = contender
                continue
            why = f"is off by {error:.1e}"
        race.not_timed[name] = why
        if is_fault:
            race.faults[name] = why
    return race


def _results(contender: Contender, inputs: Inputs) -> list[Tensor]:
    """The output and, in training, the gradients of q, k and v."""
    q, k, v, grad_out = inputs
    out = contender.attend(q, k, v)
    if grad_out is None:
        return [out]
    return [out.detach(), *torch.autograd.grad(out, (q, k, v), grad_out)]


def _expected(work: Workload, inputs: Inputs) -> list[Tensor]:
    """For the last queries of the first sequence, which keeps the reference's memory in bounds."""
    rows = min(work.checked_queries or work.q_len, work.q_len)
    q, k, v = (
        x[:1].detach().float().requires_grad_(work.training)
        for x in (inputs.q[:, :, -rows:], inputs.k, inputs.v)
    )
    grad_out = None if inputs.grad_out is None else inputs.grad_out[:1, :, -rows:].float()
    reference = ours(replace(work, as_mask=False), q.dtype, q.device, REFERENCE)
    results = _results(reference, Inputs(q, k, v, grad_out))
    return results if rows == work.q_len else results[:2]  # Every query adds to k's and v's.


def _error(results: list[Tensor], expected: list[Tensor]) -> float:
    """The largest difference, as a share of its tensor's largest value. NaN carries through."""
    errors = [
        (results[i][:1, :, -right.shape[2] :] - right).abs().max() / right.abs().max()
        for i, right in enumerate(expected)
    ]
    return torch.stack(errors).max().item()
