"""Attention in plain torch. The reference runs it whole, and higher derivatives block by block."""

from attnfuse_core.definition.attention import Attention
from attnfuse_core.definition.sequences import Indices
from attnfuse_core.features import Feature

__all__ = ["FEATURES", "Attention", "Indices"]

# Those that it defines.
FEATURES = {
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
