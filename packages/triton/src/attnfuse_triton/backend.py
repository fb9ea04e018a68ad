"""The backend's functions. Triton is slow to import, so that waits for the first call to run."""

import functools
import os

import torch
from torch import Tensor

from attnfuse_core import (
    Feature,
    Gradients,
    Outputs,
    Priority,
    Problem,
    Support,
    Tensors,
    Trait,
    gpu_of,
)
from attnfuse_core.bookkeeping import Bookkeeper
from attnfuse_triton import versions
from attnfuse_triton.tiles import SMALLEST_TILE, is_decode

_MAX_TRAINING_HEAD_DIM = 256
_MAX_PROGRAMS = 2**31 - 1
_OLDEST_ARCH = 80


@functools.cache
def interpreting() -> bool:
    """Whether Triton runs kernels in its interpreter. It decides that once, as they are defined."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


SUPPORT = Support(
    device_types=("cuda", "cpu") if interpreting() else ("cuda",),
    dtypes=(torch.float32, torch.bfloat16, torch.float16),
    max_head_dim=576,
    traits={Trait.DEFINED_DROPOUT},
    checked_on=("cuda",),
    libraries=("triton",),
    features={
        Feature.GROUPED_HEADS,
        Feature.UNEQUAL_HEAD_DIMS,
        Feature.CAUSAL,
        Feature.WINDOW,
        Feature.SOFTCAP,
        Feature.BIAS,
        Feature.ALIBI,
        Feature.MASK,
        Feature.SPARSE_MASK,
        Feature.RESET,
        Feature.SINKS,
        Feature.LENGTHS,
        Feature.LEFT_PADDING,
        Feature.BATCH_INVARIANCE,
        Feature.PACKED,
        Feature.PAGED,
        Feature.QUANTIZED_KV,
        Feature.CENTERED_KEYS,
        Feature.NARROW_KV,
        Feature.DROPOUT,
        Feature.LSE,
        Feature.BACKWARD,
        Feature.BIAS_GRADIENT,
        Feature.ALIBI_GRADIENT,
        Feature.SINKS_GRADIENT,
        Feature.LSE_GRADIENT,
    },
)


def priority(problem: Problem) -> int:
    return Priority.TUNED


def refusals(problem: Problem) -> list[str]:
    if interpreting() and problem.backend != "triton":
        return ["TRITON_INTERPRET is set, and only backend='triton' chooses the interpreter"]
    reasons = versions.refusals(interpreting())
    if not interpreting() and (problem.gpu is None or problem.gpu.arch < _OLDEST_ARCH):
        reasons.append(f"needs an NVIDIA GPU of sm{_OLDEST_ARCH} or later")
    widest = max(problem.head_dim, problem.v_head_dim)
    if problem.training and widest > _MAX_TRAINING_HEAD_DIM:
        reasons.append(f"head dim {widest} is above {_MAX_TRAINING_HEAD_DIM} in training")
    if _max_programs(problem) > _MAX_PROGRAMS:
        reasons.append("has more tiles than a grid can hold")
    return reasons


def kernel_name(problem: Problem) -> str:
    name = "decode" if is_decode(problem) else "prefill"
    return f"{name}, interpreted" if interpreting() else name


def forward(problem: Problem, tensors: Tensors) -> Outputs:
    from attnfuse_triton import launch, passes

    return passes.forward(problem, tensors, launch.run)


def backward(
    problem: Problem, tensors: Tensors, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
) -> Gradients:
    from attnfuse_triton import launch, passes

    return passes.backward(problem, tensors, outputs, grad_out, grad_lse, launch.run)


def bookkeeper(device: torch.device) -> Bookkeeper | None:
    gpu = gpu_of(device)
    if gpu is None or gpu.arch < _OLDEST_ARCH or interpreting() or versions.refusals(False):
        return None
    from attnfuse_triton import bookkeeping

    return bookkeeping


def _max_programs(problem: Problem) -> int:
    """A bound on the size of any grid."""
    longest = max(problem.q_len, problem.kv_len if problem.training else 0)
    return problem.batch * problem.q_heads * -(-longest // SMALLEST_TILE)
