"""Attention in plain torch: the definition that every other backend is tested against."""

from attnfuse_core import Feature, Priority, Problem, Support, Trait
from attnfuse_core.call import FLOATS
from attnfuse_reference.definition import backward, forward, forward_fp8

__all__ = ["SUPPORT", "backward", "forward", "forward_fp8", "kernel_name", "priority", "refusals"]

SUPPORT = Support(
    device_types=None,
    dtypes=FLOATS,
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
        Feature.PACKED,
        Feature.PAGED,
        Feature.DROPOUT,
        Feature.FP8,
        Feature.SCORE_MOD,
        Feature.SCORE_PROGRAM,
        Feature.QUANTIZED_KV,
        Feature.NARROW_KV,
        Feature.LSE,
        Feature.BACKWARD,
        Feature.BIAS_GRADIENT,
        Feature.ALIBI_GRADIENT,
        Feature.SINKS_GRADIENT,
        Feature.CAPTURED_GRADIENT,
        Feature.LSE_GRADIENT,
    },
    traits={Trait.QUADRATIC, Trait.DEFINITION},
)


def refusals(problem: Problem) -> list[str]:
    return SUPPORT.refusals(problem)


def priority(problem: Problem) -> int:
    return Priority.LAST_RESORT


def kernel_name(problem: Problem) -> str:
    return "torch"
