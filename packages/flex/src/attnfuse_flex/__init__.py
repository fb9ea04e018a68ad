"""attnfuse's backend over FlexAttention, for calls with a `score_mod`."""

from attnfuse_flex.backend import SUPPORT, forward, kernel_name, priority, refusals

__all__ = ["SUPPORT", "forward", "kernel_name", "priority", "refusals"]
