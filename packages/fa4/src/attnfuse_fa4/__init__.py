"""attnfuse's backend over FlashAttention 4. It takes calls only if `flash-attn-4` is installed."""

from attnfuse_fa4.passes import backward, forward
from attnfuse_fa4.support import SUPPORT, kernel_name, priority, refusals

__all__ = ["SUPPORT", "backward", "forward", "kernel_name", "priority", "refusals"]
