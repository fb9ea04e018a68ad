"""`backward="flash"`: the FlashAttention-2 backward in torch, after any backend's forward."""

from attnfuse_core import Feature, Problem, Support, Trait
from attnfuse_core.call import FLOATS
from attnfuse_sdpa import choice
from attnfuse_sdpa.backend import backward

__all__ = ["SUPPORT", "backward", "kernel_name", "refusals"]

# The backend supports more, but only through other kernels.
SUPPORT = Support(
    device_types=("cuda", "cpu"),
    dtypes=FLOATS,
    max_head_dim=256,
    features={
        Feature.GROUPED_HEADS,
        Feature.UNEQUAL_HEAD_DIMS,
        Feature.CAUSAL,
        Feature.LSE,
        Feature.BACKWARD,
    },
    traits={Trait.TRUSTS_LSE},
)
_KERNELS = {"cuda": "flash", "cpu": "cpu_flash"}


def refusals(problem: Problem) -> list[str]:
    if reasons := choice.refusals(problem):
        return reasons
    if choice.kernel_name(problem) == _KERNELS[problem.device.type]:
        return []
    return [
        "needs float16 or bfloat16, sm80 or later, head dims that fit the GPU's shared memory, "
        "and a causal diagonal that ends at the bottom right and gives each query a key"
    ]


def kernel_name(problem: Problem) -> str:
    return f"torch's {_KERNELS[problem.device.type]} backward"
