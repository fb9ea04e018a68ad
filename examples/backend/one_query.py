"""A backend from outside attnfuse: two matrix products for a single query.

After `pip install examples/backend`, `attnfuse.attention` sends it every call that it takes.
"""

import torch

from attnfuse_core import Feature, Outputs, Priority, Problem, Support, Tensors, as_bhsd, from_bhsd

# It is never handed a feature that is missing here, not even one that attnfuse gains later.
SUPPORT = Support(
    device_types=["cpu"], dtypes=[torch.float32], features=[Feature.SOFTCAP, Feature.LSE]
)


def refusals(problem: Problem) -> list[str]:
    return [] if problem.q_len == 1 else ["takes a single query"]


def priority(problem: Problem) -> int:
    """Ahead of attnfuse's own kernel for a few keys, and behind it for many."""
    return Priority.TUNED + (1 if problem.kv_len <= 256 else -1)


def kernel_name(problem: Problem) -> str:
    return "two products"


def forward(problem: Problem, tensors: Tensors) -> Outputs:
    q, k, v = (as_bhsd(x, problem.layout) for x in (tensors.q, tensors.k, tensors.v))
    scores = problem.scale * q @ k.mT
    if problem.softcap is not None:
        scores = problem.softcap * torch.tanh(scores / problem.softcap)
    return Outputs(from_bhsd(scores.softmax(-1) @ v, problem.layout), scores.logsumexp(-1))
