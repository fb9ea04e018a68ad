"""Fused attention for PyTorch: any common variant, on the fastest kernel for the device."""

from importlib import metadata

from attnfuse.distributed import context_parallel_attention, shard_sequence, unshard_sequence
from attnfuse.drop_in import scaled_dot_product_attention
from attnfuse.functional import attention, explain
from attnfuse.hf import register_transformers
from attnfuse.te import DotProductAttention, InferenceParams
from attnfuse_core import FallbackWarning, UnsupportedError
from attnfuse_inductor import Report, Site, fuse_attention, report
from attnfuse_ops import Explanation
from attnfuse_ops.cache import KVCache

__version__ = metadata.version("attnfuse")

__all__ = [
    "DotProductAttention",
    "Explanation",
    "FallbackWarning",
    "InferenceParams",
    "KVCache",
    "Report",
    "Site",
    "UnsupportedError",
    "attention",
    "context_parallel_attention",
    "explain",
    "fuse_attention",
    "register_transformers",
    "report",
    "scaled_dot_product_attention",
    "shard_sequence",
    "unshard_sequence",
]
