"""The backend's functions."""

import importlib.util

import torch
from torch import Tensor

from attnfuse_core import Gradients, Outputs, Priority, Problem, Tensors
from attnfuse_cudnn import support
from attnfuse_cudnn.spec import recipe_for

# pip leaves the extension out on a machine with no NVIDIA driver. The support rules don't need it.
HAS_EXTENSION = importlib.util.find_spec("attnfuse_cudnn._native") is not None
if HAS_EXTENSION:
    from attnfuse_cudnn import plans
    from attnfuse_cudnn.fp8 import Fp8Call
    from attnfuse_cudnn.graph_call import GraphCall


def refusals(problem: Problem) -> list[str]:
    """Reasons from the support rules and then, if the GPU is present, from cuDNN itself."""
    reasons = support.refusals(problem)
    if reasons or not (problem.gpu and problem.gpu.present):
        return reasons
    if not HAS_EXTENSION:
        return ["its extension was not built: install attnfuse again with ATTNFUSE_GPU=1"]
    return plans.rejections(recipe_for(problem).spec)


def priority(problem: Problem) -> int:
    # Decoding a few queries needs split-KV, which cuDNN has only for a single query.
    is_short_step = problem.has_kv_lens and 1 < problem.q_len <= support.DECODE_QUERIES
    return Priority.TUNED - 1 if is_short_step else Priority.VENDOR


def kernel_name(problem: Problem) -> str:
    name = "sdpa_fp8" if problem.fp8 else "sdpa"
    if not (problem.gpu and problem.gpu.present):
        return name
    recipe = recipe_for(problem)
    return f"{name} on padded copies" if recipe.stage_queries or recipe.stage_keys else name


def forward(problem: Problem, tensors: Tensors) -> Outputs:
    with torch.cuda.device(tensors.q.get_device()):
        return (Fp8Call if problem.fp8 else GraphCall)(problem, tensors).forward()


def backward(
    problem: Problem, tensors: Tensors, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
) -> Gradients:
    assert grad_lse is None, "gradients through lse are refused"
    with torch.cuda.device(tensors.q.get_device()):
        return GraphCall(problem, tensors).backward(outputs, grad_out)
