"""Sends torch's own `scaled_dot_product_attention` down our route, whoever calls it."""

from attnfuse_ops.calls.activation.state import may_run_again
from attnfuse_ops.calls.activation.switch import LocalActivation, activate, deactivate

__all__ = ["LocalActivation", "activate", "deactivate", "may_run_again"]
