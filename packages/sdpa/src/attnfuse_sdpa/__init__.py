"""The backend over torch's own fused kernels, for where they are faster or attnfuse has none."""

from attnfuse_sdpa import flash_backward
from attnfuse_sdpa.backend import backward, forward
from attnfuse_sdpa.choice import SUPPORT, kernel_name, priority, refusals

BACKWARDS = {"flash": flash_backward}

__all__ = ["BACKWARDS", "SUPPORT", "backward", "forward", "kernel_name", "priority", "refusals"]
