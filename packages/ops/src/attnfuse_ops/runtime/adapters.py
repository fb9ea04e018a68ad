"""Backends made of other backends. Selection wraps its candidates in these as a call needs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from attnfuse_core import (
    Backend,
    Gradients,
    Outputs,
    Problem,
    Tensors,
    Trait,
    as_bhsd,
    from_bhsd,
    hooks_of,
    refusals_of,
)
from attnfuse_core.fp8 import widened


class Candidate:
    """A backend as selection sees it. This one changes nothing."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.traits = backend, backend.SUPPORT.traits
        self.arranges_results = Trait.ANY_MEMORY_ORDER in self.traits
        self.checked_on = backend.SUPPORT.checked_on

    def put(self, problem: Problem) -> Problem:
        """The problem as the backend gets it."""
        return problem

    def unwrapped(self, problem: Problem) -> tuple["Candidate", Problem]:
        """The same kernels, without what we do around them."""
        problem = self.put(problem)
        if not self.arranges_results:
            problem = problem._replace(out_order=None, gradient_order=None)
        return Candidate(self.backend), problem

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

    def bind(self, problem: Problem, tensors: Tensors) -> Callable[[Problem, Tensors], Any] | None:
        """The backend's own, unless the call or its results need adapting."""
        is_direct = self.arranges_results and self.put(problem) is problem
        return hooks_of(self.backend).bind(problem, tensors) if is_direct else None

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


class InTheResultsLayout(Candidate):
    """Spares a copy of the results, on a backend that writes them contiguous in the call's layout.

    The call is in layout "bhsd", and wants all its results in the memory order of another layout.
    """

    def put(self, problem: Problem) -> Problem:
        return problem._replace(layout=str(problem.out_order), out_order=None, gradient_order=None)

    def forward(self, problem: Problem, tensors: Tensors) -> Outputs:
        layout = str(problem.out_order)
        out, lse = super().forward(problem, _in_layout(tensors, layout))
        return Outputs(as_bhsd(out, layout), lse)

    def backward(
        self,
        problem: Problem,
        tensors: Tensors,
        outputs: Outputs,
        grad_out: Tensor,
        grad_lse: Tensor | None,
    ) -> Gradients:
        layout = str(problem.out_order)
        outputs, grad_out = (
            outputs._replace(out=from_bhsd(outputs.out, layout)),
            from_bhsd(grad_out, layout),
        )
        found = self.backend.backward(
            self.put(problem), _in_layout(tensors, layout), outputs, grad_out, grad_lse
        )
        return {
            name: as_bhsd(x, layout) if name in ("q", "k", "v") else x for name, x in found.items()
        }


def _in_layout(tensors: Tensors, layout: str) -> Tensors:
    q, k, v = [from_bhsd(x, layout) for x in tensors[:3]]
    return (
        tensors._replace(q=q) if tensors.page_table is not None else tensors._replace(q=q, k=k, v=v)
    )


class WithOtherBackward(Candidate):
    """One backend's forward and another's backward. Only `out` and `lse` pass between them."""

    def __init__(self, backend: Backend, second: Backend | None) -> None:
        super().__init__(backend)
        self.second: Any = second
        self.arranges_results = False
        if second is not None and Trait.TRUSTS_LSE in second.SUPPORT.traits:
            self.traits = (*self.traits, Trait.TRUSTS_LSE)

    def put(self, problem: Problem) -> Problem:
        """Inference, so that the first backend's limits on training do not bind, with an lse."""
        return problem._replace(gradients=(), return_lse=True, backward=None)

    def unwrapped(self, problem: Problem) -> tuple[Candidate, Problem]:
        return self, problem  # Only the pair shows that one's results suit the other.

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
