"""Sends torch's own `scaled_dot_product_attention` down our route, whoever calls it."""

from attnfuse_ops.calls.activation.switch import activate, deactivate

__all__ = ["activate", "deactivate"]
