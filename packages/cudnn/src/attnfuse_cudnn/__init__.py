"""attnfuse's cuDNN backend: fused attention graphs, run by the cuDNN that torch loaded."""

from attnfuse_cudnn.backend import backward, forward, forward_fp8, kernel_name, refusals

__all__ = ["backward", "forward", "forward_fp8", "kernel_name", "refusals"]
