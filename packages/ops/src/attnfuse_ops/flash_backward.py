"""`backward="flash"`: any backend's forward, and then the FlashAttention-2 backward in torch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attnfuse_core import Backend, Feature, Gradients, Outputs, Problem, Support, Tensors

# The `sdpa` backend has more, but only by way of another kernel.
_SUPPORT = Support(
    device_types=("cuda", "cpu"),
    dtypes=(torch.float64, torch.float32, torch.bfloat16, torch.float16),
    max_head_dim=256,
    features={
        Feature.GROUPED_HEADS,
        Feature.UNEQUAL_HEAD_DIMS,
        Feature.CAUSAL,
        Feature.LSE,
        Feature.BACKWARD,
    },
)
_KERNELS = {"cuda": "flash", "cpu": "cpu_flash"}


@dataclass(frozen=True)
class FlashBackward:
    """A backend made of two. All that passes between them is `out` and `lse`."""

    first: Backend
    sdpa: Backend

    def refusals(self, problem: Problem) -> list[str]:
        reasons = self._backward_refusals(_for_backward(problem))
        reasons = [f"backward='flash' {why}" for why in reasons]
        return reasons or self.first.refusals(_for_forward(problem))

    def kernel_name(self, problem: Problem) -> str:
        forward = self.first.kernel_name(_for_forward(problem))
        return f"{forward}, then torch's {_KERNELS[problem.device.type]} backward"

    def forward(self, problem: Problem, tensors: Tensors) -> Outputs:
        return self.first.forward(_for_forward(problem), tensors)

    def backward(
        self,
        problem: Problem,
        tensors: Tensors,
        outputs: Outputs,
        grad_out: Tensor,
        grad_lse: Tensor | None,
    ) -> Gradients:
        return self.sdpa.backward(_for_backward(problem), tensors, outputs, grad_out, grad_lse)

    def _backward_refusals(self, problem: Problem) -> list[str]:
        if reasons := _SUPPORT.refusals(problem) or self.sdpa.refusals(problem):
            return reasons
        if self.sdpa.kernel_name(problem) == _KERNELS[problem.device.type]:
            return []
        return [
            "needs float16 or bfloat16, sm80 or later, head dims that fit the GPU's shared memory, "
            "and a causal diagonal that ends at the bottom right and gives each query a key"
        ]


def _for_forward(problem: Problem) -> Problem:
    """Inference, so the first backend's limits on training do not bind, with a true `lse`."""
    return problem._replace(gradients=(), return_lse=True, backward=None)


def _for_backward(problem: Problem) -> Problem:
    return problem._replace(backend="sdpa", backward=None)
