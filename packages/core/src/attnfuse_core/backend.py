"""What a backend is."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from attnfuse_core.call import Gradients, Outputs, Tensors
from attnfuse_core.problem import Feature, Problem


class Backend(Protocol):
    """A module with these functions. Inputs are checked, but may be empty or have any strides.

    One that takes `Feature.FP8` also has `forward_fp8(problem, tensors, descale)`.
    """

    def refusals(self, problem: Problem) -> list[str]:
        """Every reason not to run the problem, backward included if it is training.

        The answer depends on the problem alone: that is how backward finds forward's backend.
        """

    def kernel_name(self, problem: Problem) -> str:
        """Which of the backend's kernels runs the problem, for `explain` and profiles."""

    def forward(self, problem: Problem, tensors: Tensors) -> Outputs:
        """New tensors, shaped like `empty_outputs`."""

    def backward(
        self,
        problem: Problem,
        tensors: Tensors,
        outputs: Outputs,
        grad_out: Tensor,
        grad_lse: Tensor | None,
    ) -> Gradients:
        """New tensors, for at least the names in `problem.gradients`."""


@dataclass(frozen=True)
class Support:
    """What a backend declares that it does. Anything else, a new feature too, is refused."""

    device_types: Collection[str]
    dtypes: Collection[torch.dtype]
    features: Collection[Feature]
    max_head_dim: int

    def refusals(self, problem: Problem) -> list[str]:
        if problem.device.type not in self.device_types:
            return [f"runs on {' or '.join(self.device_types)}, not on {problem.device.type}"]
        reasons = []
        if problem.dtype not in self.dtypes:
            reasons.append(f"does not support {problem.dtype}")
        elif any(bias.dtype not in (*self.dtypes, torch.float32) for bias in problem.biases):
            dtypes = " and ".join(str(bias.dtype) for bias in problem.biases)
            reasons.append(f"does not support a bias in {dtypes}")
        if (widest := max(problem.head_dim, problem.v_head_dim)) > self.max_head_dim:
            reasons.append(f"head dim {widest} is above {self.max_head_dim}")
        missing = [feature for feature in problem.features if feature not in self.features]
        return reasons + [f"does not support {feature.value}" for feature in missing]
