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

_FIRST_PREFERRED_ARCH = 90


def refusals(problem: Problem) -> list[str]:
    """Reasons from the support rules and then, if the GPU is present, from cuDNN itself."""
    reasons = support.refusals(problem)
    if reasons or not (problem.gpu and problem.gpu.present):
        return reasons
    if not HAS_EXTENSION:
        return ["its extension was not built: install attnfuse again with ATTNFUSE_GPU=1"]
    return plans.rejections(recipe_for(problem).spec)


def priority(problem: Problem) -> int:
    # cuDNN splits the keys only for one query. And without `kv_lens`, each step brings a new
    # length, which would soon be padded by copying all of k and v.
    is_dense = not problem.has_kv_lens and problem.layout != "thd"
    if problem.q_len <= support.DECODE_QUERIES and (is_dense or problem.q_len > 1):
        return Priority.TUNED - 1
    # Before sm90, both torch and TransformerEngine prefer FlashAttention.
    is_preferred = problem.gpu is not None and problem.gpu.arch >= _FIRST_PREFERRED_ARCH
    return Priority.VENDOR if is_preferred else Priority.PROVEN - 1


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
