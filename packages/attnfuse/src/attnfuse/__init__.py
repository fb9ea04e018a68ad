"""Fused attention for PyTorch: any common variant, on the fastest kernel for the device."""

import sys
from importlib import metadata

import attnfuse_flash as flash_attn
from attnfuse import hf  # noqa: F401
from attnfuse_core import FallbackWarning, OutOfPagesError, UnsupportedError
from attnfuse_distributed import context_parallel_attention, shard_sequence, unshard_sequence
from attnfuse_export import decompose
from attnfuse_hf import register_transformers
from attnfuse_inductor import Report, Site, fuse_attention, incremental, report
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
from attnfuse_optimize import OptimizationReport, optimize, restore
from attnfuse_te import DotProductAttention, InferenceParams

# `import attnfuse.flash_attn.bert_padding` gives `attnfuse_flash.bert_padding`, and so on.
for _name, _module in [*sys.modules.items()]:
    if _name.partition(".")[0] == flash_attn.__name__:
        sys.modules[_name.replace("attnfuse_flash", "attnfuse.flash_attn")] = _module

__version__ = metadata.version("attnfuse")

__all__ = [
    "DotProductAttention",
    "Explanation",
    "FallbackWarning",
    "InferenceParams",
    "KVCache",
    "OptimizationReport",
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
    "incremental",
    "optimize",
    "register_transformers",
    "report",
    "restore",
    "scaled_dot_product_attention",
    "shard_sequence",
    "unshard_sequence",
]
