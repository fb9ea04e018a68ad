"""attnfuse's cuDNN backend: fused attention graphs, run by the cuDNN that torch loaded."""

from attnfuse_cudnn.backend import backward, forward, kernel_name, priority, refusals
from attnfuse_cudnn.support import SUPPORT

__all__ = ["SUPPORT", "backward", "forward", "kernel_name", "priority", "refusals"]
