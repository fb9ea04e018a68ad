"""Which of torch's kernels takes a problem, and when this backend should leave it to another."""

import functools

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnfuse_core import Feature, Problem, Support
from attnfuse_ops import selection
from attnfuse_ops.sdpa.bias import needs_bias
from attnfuse_ops.sdpa.kernels import CPU_FLASH, EFFICIENT, FLASH, PUBLIC, Kernel

# What `backend.py` can put in the terms of any kernel.
_TRANSLATED = (
    Feature.GROUPED_HEADS,
    Feature.UNEQUAL_HEAD_DIMS,
    Feature.CAUSAL,
    Feature.WINDOW,
    Feature.BIAS,
    Feature.MASK,
    Feature.LENGTHS,
    Feature.PAGED,
    Feature.BACKWARD,
)
_MAX_HEAD_DIM = 65536

# The instructions that let torch's CPU kernel outrun ours, and how many queries it takes to
# repay packing k and v for them.
_AMX = {torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16"}
_AMX_QUERIES = 64


def refusals(problem: Problem) -> list[str]:
    device, kernel = problem.device.type, kernel_for(problem)
    features = {*_TRANSLATED, *kernel.features}
    reasons = Support([device], kernel.dtypes, features, _MAX_HEAD_DIM).refusals(problem)
    exact = (problem.dtype, torch.float32) if kernel.float32_bias else (problem.dtype,)
    for dtype in dict.fromkeys(bias.dtype for bias in problem.biases):
        if not any(torch.promote_types(dtype, taken) == taken for taken in exact):
            reasons.append(f"would round a {dtype} bias to {problem.dtype}")
    if reasons:
        return reasons
    if device == "cuda" and not _gpu_runs(kernel, problem):
        return [f"torch has no fused kernel on this GPU for {problem.dtype} at this head dim"]
    ours_may_run = "cpu" in problem.candidates(selection.BACKENDS)
    if device == "cpu" and ours_may_run and _ours_is_faster(problem):
        return ["is slower here than the cpu backend; backend='sdpa' runs it anyway"]
    return []


def kernel_name(problem: Problem) -> str:
    return kernel_for(problem).name


def kernel_for(problem: Problem) -> Kernel:
    if problem.device.type != "cuda":
        return CPU_FLASH if problem.device.type == "cpu" else PUBLIC
    return FLASH if not needs_bias(problem, FLASH) and _gpu_runs(FLASH, problem) else EFFICIENT


def _ours_is_faster(problem: Problem) -> bool:
    ours = selection.load("cpu")
    if ours is None or ours.refusals(problem):
        return False
    # torch computes every score that a window or padding hides; ours skips them.
    skips = {Feature.WINDOW, Feature.LENGTHS}.intersection(problem.features)
    amx = problem.dtype in _AMX and torch.cpu.get_capabilities().get(_AMX[problem.dtype])
    return bool(skips) or not amx or problem.q_len < _AMX_QUERIES


def _gpu_runs(kernel: Kernel, problem: Problem) -> bool:
    if problem.dtype not in kernel.dtypes:
        return False
    head_dim = max(problem.head_dim, problem.v_head_dim, 1)
    if problem.gpu is None:
        head_dim += -head_dim % kernel.alignment
        return _amd_runs(kernel, problem.device, problem.dtype, head_dim)
    arch = problem.gpu.arch
    if kernel is EFFICIENT:
        return arch >= (80 if problem.dtype == torch.bfloat16 else 50)
    # Backward needs more shared memory at the widest heads than the smaller GPUs have.
    widest = 192 if problem.training and arch not in (80, 90, 100, 103) else 256
    built = not problem.gpu.present or torch.backends.cuda.is_flash_attention_available()
    return built and arch >= 80 and head_dim <= widest


@functools.cache
def _amd_runs(kernel: Kernel, device: torch.device, dtype: torch.dtype, dim: int) -> bool:
    """Only torch knows which AMD GPUs it was built for. Its switches must not sway the answer."""
    cuda = torch.backends.cuda
    can_use = cuda.can_use_flash_attention if kernel is FLASH else cuda.can_use_efficient_attention
    x = torch.empty(1, 1, 1, dim, dtype=dtype, device=device)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        return can_use(cuda.SDPAParams(x, x, x, None, 0.0, False, False))
