"""Which calls FlashAttention 4 takes, and how it ranks among the other backends."""

import torch

from attnfuse_core import Feature, Priority, Problem, Support, Trait
from attnfuse_core.problem import PADDING_TILE
from attnfuse_fa4 import library

SUPPORT = Support(
    device_types=("cuda",),
    dtypes=(torch.float16, torch.bfloat16),
    traits={Trait.UNORDERED_SUMS, Trait.TRUSTS_LSE, Trait.READS_PADDING},
    checked_on=("cuda",),
    libraries=(library.__name__,),
    features={
        Feature.GROUPED_HEADS,
        Feature.UNEQUAL_HEAD_DIMS,
        Feature.CAUSAL,
        Feature.WINDOW,
        Feature.SOFTCAP,
        Feature.SINKS,
        Feature.LENGTHS,
        Feature.PACKED,
        Feature.PAGED,
        Feature.LSE,
        Feature.BACKWARD,
        Feature.SINKS_GRADIENT,
        Feature.LSE_GRADIENT,
    },
)

_ARCHS = (90, 100, 103)
_HEAD_DIMS = ((64, 64), (96, 96), (128, 128), (192, 128))
_DECODE_QUERIES = 32


def priority(problem: Problem) -> int:
    """Ahead of Triton, but for decoding on a chip where it can't split the keys."""
    is_slow = problem.q_len <= _DECODE_QUERIES and not splits_keys(problem)
    return Priority.TUNED - 2 if is_slow else Priority.TUNED + 1


def splits_keys(problem: Problem) -> bool:
    return problem.gpu is not None and problem.gpu.arch > 90 and not problem.training


def kernel_name(problem: Problem) -> str:
    return "FlashAttention 4"


def refusals(problem: Problem) -> list[str]:
    if not library.is_installed():
        return ["needs flash-attn-4, which is not installed"]
    has_band = problem.left is not None or problem.right is not None
    # It multiplies whole tiles of values, so a NaN past a sequence's end would spread. A cache
    # clears the rest of a page, but a tile of dense keys may reach further than that.
    size = problem.page_size
    is_cleared = problem.finite_padding and size is not None and PADDING_TILE % size == 0
    rules = {
        "needs sm90 or sm100": problem.gpu is None or problem.gpu.arch not in _ARCHS,
        "takes head dims of 64, 96, 128 and 192/128": (
            (problem.head_dim, problem.v_head_dim) not in _HEAD_DIMS
        ),
        "needs a positive scale": problem.scale <= 0,
        "does not support an empty dimension": (
            0 in (problem.batch, problem.q_heads, problem.q_len, problem.kv_len)
        ),
        "puts the diagonal at the bottom right only": (
            has_band
            and problem.align == "top_left"
            and (problem.uneven or problem.q_len != problem.kv_len)
        ),
        f"takes kv_lens only from a cache whose page size divides {PADDING_TILE}": (
            problem.has_kv_lens and not is_cleared
        ),
        "on sm90, trains grouped heads only if the head dims are equal": (
            problem.training
            and problem.gpu is not None
            and problem.gpu.arch == 90
            and problem.q_heads != problem.kv_heads
            and problem.head_dim != problem.v_head_dim
        ),
        "takes q_lens only in inference": problem.has_q_lens and problem.training,
    }
    return [reason for reason, applies in rules.items() if applies]
