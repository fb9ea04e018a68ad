"""Which of torch's kernels takes a problem, and how it compares with other backends' kernels."""

import functools

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnfuse_core import Feature, Priority, Problem, Support, Trait
from attnfuse_core.call import FLOATS
from attnfuse_sdpa.bias import has_band, needs_bias
from attnfuse_sdpa.kernels import CPU_FLASH, EFFICIENT, FLASH, PUBLIC, Kernel

# Features that `backend.py` emulates on any kernel.
_TRANSLATED = (
    Feature.GROUPED_HEADS,
    Feature.UNEQUAL_HEAD_DIMS,
    Feature.CAUSAL,
    Feature.WINDOW,
    Feature.BIAS,
    Feature.MASK,
    Feature.LENGTHS,
    Feature.LEFT_PADDING,
    Feature.PAGED,
    Feature.DROPOUT,
    Feature.BACKWARD,
)

# The union over all kernels. `refusals` checks the one that the problem would get.
SUPPORT = Support(
    device_types=None,
    dtypes=FLOATS,
    features={*_TRANSLATED, *CPU_FLASH.features, *FLASH.features, *EFFICIENT.features},
    max_head_dim=65536,
    traits={Trait.UNORDERED_SUMS, Trait.TRUSTS_LSE, Trait.TORCHS_KERNELS, Trait.DEFINED_DROPOUT},
    checked_on=("cuda",),
)


def refusals(problem: Problem) -> list[str]:
    device, kernel = problem.device.type, kernel_for(problem)
    features = {*_TRANSLATED, *kernel.features}
    reasons = Support(None, kernel.dtypes, features).refusals(problem)
    exact = (problem.dtype, torch.float32) if kernel.float32_bias else (problem.dtype,)
    for dtype in dict.fromkeys(bias.dtype for bias in problem.biases):
        if not any(torch.promote_types(dtype, taken) == taken for taken in exact):
            reasons.append(f"would round a {dtype} bias to {problem.dtype}")
    if reasons:
        return reasons
    if device == "cuda" and not _gpu_runs(kernel, problem):
        return [f"torch has no fused kernel on this GPU for {problem.dtype} at this head dim"]
    return []


def priority(problem: Problem) -> int:
    is_proven = problem.device.type == "cuda" and _needs_no_translation(problem)
    return Priority.PROVEN if is_proven else Priority.GENERAL


def kernel_name(problem: Problem) -> str:
    return kernel_for(problem).name + (", on doubled keys" if problem.dropout else "")


def kernel_for(problem: Problem) -> Kernel:
    if problem.device.type != "cuda":
        return CPU_FLASH if problem.device.type == "cpu" else PUBLIC
    return FLASH if not needs_bias(problem, FLASH) and _gpu_runs(FLASH, problem) else EFFICIENT


def _needs_no_translation(problem: Problem) -> bool:
    """Whether the kernel needs no copy of q, k or v, and no mask but the caller's own."""
    kernel, dims = kernel_for(problem), {problem.head_dim, problem.v_head_dim}
    terms = len(problem.biases) + (problem.mask is not None)
    if terms:
        builds_mask = terms > 1 or has_band(problem) or problem.uneven or problem.dropout > 0
    else:
        builds_mask = needs_bias(problem, kernel)
    copies = (
        any(dim % kernel.alignment for dim in dims)
        or (len(dims) > 1 and kernel.equal_head_dims)
        or (problem.group > 1 and not kernel.groups_heads)
        or problem.scale <= 0
    )
    return not (builds_mask or copies)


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
    """Only torch knows which AMD GPUs it supports. Ask with both kernels enabled."""
    cuda = torch.backends.cuda
    can_use = cuda.can_use_flash_attention if kernel is FLASH else cuda.can_use_efficient_attention
    x = torch.empty(1, 1, 1, dim, dtype=dtype, device=device)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        return can_use(cuda.SDPAParams(x, x, x, None, 0.0, False, False))
