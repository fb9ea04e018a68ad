"""Fused attention for PyTorch: any common variant, on the fastest kernel for the device."""

from attnfuse.functional import attention, explain
from attnfuse_core import FallbackWarning, UnsupportedError
from attnfuse_ops import Explanation

__all__ = ["Explanation", "FallbackWarning", "UnsupportedError", "attention", "explain"]
