"""Backends made of other backends. Selection wraps its candidates in these as a call needs."""

from typing import Any

from torch import Tensor

from attnfuse_core import (
    Backend,
    Gradients,
    Outputs,
    Problem,
    Tensors,
    Trait,
    refusals_of,
)
from attnfuse_core.fp8 import widened


class Candidate:
    """A backend as selection sees it. This one changes nothing."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.traits = backend, backend.SUPPORT.traits

    def put(self, problem: Problem) -> Problem:
        """The problem as the backend gets it."""
        return problem

    def refusals(self, problem: Problem) -> list[str]:
        return refusals_of(self.backend, self.put(problem))

    def priority(self, problem: Problem) -> int | None:
        """None if the problem is outside what the backend declares."""
        problem = self.put(problem)
        return None if self.backend.SUPPORT.refusals(problem) else self.backend.priority(problem)

    def kernel_name(self, problem: Problem) -> str:
        return self.backend.kernel_name(self.put(problem))

    def forward(self, problem: Problem, tensors: Tensors) -> Outputs:
        return self.backend.forward(self.put(problem), tensors)

    def backward(
        self,
        problem: Problem,
        tensors: Tensors,
        outputs: Outputs,
        grad_out: Tensor,
        grad_lse: Tensor | None,
    ) -> Gradients:
        return self.backend.backward(problem, tensors, outputs, grad_out, grad_lse)


class OnWiderCopies(Candidate):
    """Runs an FP8 call on a backend that can't read FP8."""

    def put(self, problem: Problem) -> Problem:
        return problem._replace(fp8=False)

    def kernel_name(self, problem: Problem) -> str:
        return f"{super().kernel_name(problem)}, on {problem.dtype} copies"

    def forward(self, problem: Problem, tensors: Tensors) -> Outputs:
        return super().forward(problem, widened(tensors, problem.dtype))


class WithOtherBackward(Candidate):
    """One backend's forward and another's backward. Only `out` and `lse` pass between them."""

    def __init__(self, backend: Backend, second: Backend | None) -> None:
        super().__init__(backend)
        self.second: Any = second
        if second is not None and Trait.TRUSTS_LSE in second.SUPPORT.traits:
            self.traits = (*self.traits, Trait.TRUSTS_LSE)

    def put(self, problem: Problem) -> Problem:
        """Inference, so that the first backend's limits on training do not bind, with an lse."""
        return problem._replace(gradients=(), return_lse=True, backward=None)

    def refusals(self, problem: Problem) -> list[str]:
        reasons = ["is not installed"] if self.second is None else refusals_of(self.second, problem)
        reasons = [f"backward={problem.backward!r} {why}" for why in reasons]
        return reasons or super().refusals(problem)

    def kernel_name(self, problem: Problem) -> str:
        return f"{super().kernel_name(problem)}, then {self.second.kernel_name(problem)}"

    def backward(
        self,
        problem: Problem,
        tensors: Tensors,
        outputs: Outputs,
        grad_out: Tensor,
        grad_lse: Tensor | None,
    ) -> Gradients:
        return self.second.backward(problem, tensors, outputs, grad_out, grad_lse)
