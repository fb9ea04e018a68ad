"""Fused attention for PyTorch: any common variant, on the fastest kernel for the device."""

import sys
from importlib import metadata

import attnfuse_distributed as distributed  # noqa: F401
import attnfuse_flash as flash_attn  # noqa: F401
import attnfuse_hf as hf  # noqa: F401
import attnfuse_te as te  # noqa: F401
from attnfuse.aliases import Aliases
from attnfuse_core import FallbackWarning, OutOfPagesError, UnsupportedError
from attnfuse_distributed import context_parallel_attention, shard_sequence, unshard_sequence
from attnfuse_export import decompose
from attnfuse_hf import register_transformers
from attnfuse_inductor import Report, Site, fuse_attention, report
from attnfuse_ops import (
    Explanation,
    KVCache,
    SparseMask,
    activate,
    attention,
    attention_weights,
    deactivate,
    explain,
    flex_attention,
    scaled_dot_product_attention,
)
from attnfuse_te import DotProductAttention, InferenceParams

sys.meta_path.insert(0, Aliases())

__version__ = metadata.version("attnfuse")

__all__ = [
    "DotProductAttention",
    "Explanation",
    "FallbackWarning",
    "InferenceParams",
    "KVCache",
    "OutOfPagesError",
    "Report",
    "Site",
    "SparseMask",
    "UnsupportedError",
    "activate",
    "attention",
    "attention_weights",
    "context_parallel_attention",
    "deactivate",
    "decompose",
    "explain",
    "flex_attention",
    "fuse_attention",
    "register_transformers",
    "report",
    "scaled_dot_product_attention",
    "shard_sequence",
    "unshard_sequence",
]
