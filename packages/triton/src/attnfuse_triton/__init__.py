"""attnfuse's Triton backend: every variant of attention on NVIDIA GPUs, in one kernel family."""

from attnfuse_triton.backend import backward, forward, kernel_name, refusals

__all__ = ["backward", "forward", "kernel_name", "refusals"]
