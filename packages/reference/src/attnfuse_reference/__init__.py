"""Attention in plain torch: the definition that every other backend is tested against."""

from attnfuse_core import Feature, Priority, Problem, Support, Trait
from attnfuse_core.call import FLOATS
from attnfuse_reference.passes import backward, forward

__all__ = ["SUPPORT", "backward", "forward", "kernel_name", "priority"]

# Those that the definition reads.
_FEATURES = {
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
    Feature.INDEXED_LEFT_PADDING,
    Feature.PACKED,
    Feature.PAGED,
    Feature.DROPOUT,
    Feature.FP8,
    Feature.SCORE_MOD,
    Feature.SCORE_PROGRAM,
    Feature.QUANTIZED_KV,
    Feature.CENTERED_KEYS,
    Feature.NARROW_KV,
    Feature.LSE,
    Feature.BACKWARD,
    Feature.BIAS_GRADIENT,
    Feature.ALIBI_GRADIENT,
    Feature.SINKS_GRADIENT,
    Feature.CAPTURED_GRADIENT,
    Feature.LSE_GRADIENT,
}
SUPPORT = Support(None, FLOATS, _FEATURES, traits={Trait.QUADRATIC, Trait.DEFINED_DROPOUT})


def priority(problem: Problem) -> int:
    return Priority.LAST_RESORT


def kernel_name(problem: Problem) -> str:
    return "torch"
