"""The backend over torch's own fused kernels, for where they are faster or attnfuse has none."""

from attnfuse_ops.sdpa.backend import backward, forward
from attnfuse_ops.sdpa.choice import kernel_name, refusals

__all__ = ["backward", "forward", "kernel_name", "refusals"]
