"""Rules about what a tensor holds, which the host can't always see."""

import torch
from torch import Tensor

from attnfuse_core import torch_private


def is_readable(x: Tensor) -> bool:
    """Whether the host can look at x without waiting for a device or breaking a graph."""
    return x.is_cpu and not torch.compiler.is_compiling()


def require(valid: Tensor, rule: str, got: Tensor) -> Tensor:
    """Raises, or asserts on the device. There the caller goes on, and must heed the result."""
    valid = valid.all()
    if not is_readable(valid):
        torch_private.assert_async(valid, rule)
    elif not valid:
        raise ValueError(f"{rule}, got {got.tolist() if got.numel() <= 64 else got}")
    return valid
