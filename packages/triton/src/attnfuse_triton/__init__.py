"""attnfuse's Triton backend: every variant of attention on NVIDIA GPUs, in one kernel family."""

from attnfuse_triton.backend import (
    SUPPORT,
    backward,
    bookkeeper,
    forward,
    kernel_name,
    priority,
    refusals,
)

__all__ = ["SUPPORT", "backward", "bookkeeper", "forward", "kernel_name", "priority", "refusals"]
