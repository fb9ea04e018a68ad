"""When a call may skip torch's dispatcher, which takes longer than a small attention does."""

from typing import Any

from torch.compiler import is_compiling

from attnfuse_ops._native import are_plain
from attnfuse_ops.torch_private import is_watched


def can_skip_dispatcher(tensors: tuple[Any, ...]) -> bool:
    """True if it would only hand the same tensors to our own kernels, and tell nobody."""
    return not is_compiling() and not is_watched() and are_plain(tensors)
