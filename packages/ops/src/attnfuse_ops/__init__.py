"""attnfuse's custom ops, and the choice of a backend behind them. Importing this registers them."""

# Each registers ops or their rules, which a stored program may need before any call is made.
from attnfuse_ops import autograd, batching, ranks, traced_checks  # noqa: F401
from attnfuse_ops.after_import import import_after
from attnfuse_ops.cache import KVCache
from attnfuse_ops.drop_in import scaled_dot_product_attention
from attnfuse_ops.fp8 import call_fp8, explain_fp8
from attnfuse_ops.functional import attention, explain
from attnfuse_ops.library import attention_forward, draw_seed, explain_call, kernels_in_profile
from attnfuse_ops.selection import BACKENDS, Explanation, explain_problem, installed_backends
from attnfuse_ops.shortcut import call_forward

import_after("torch.distributed.tensor", "attnfuse_ops.dtensor")  # (registers sharding rules)

__all__ = [
    "BACKENDS",
    "Explanation",
    "KVCache",
    "attention",
    "attention_forward",
    "call_forward",
    "call_fp8",
    "draw_seed",
    "explain",
    "explain_call",
    "explain_fp8",
    "explain_problem",
    "installed_backends",
    "kernels_in_profile",
    "scaled_dot_product_attention",
]
