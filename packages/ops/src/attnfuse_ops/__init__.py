"""`attention`, its ops, and the choice of a backend behind them. Importing this registers them."""

# Each registers ops or their rules, which a stored program may need before any call is made.
from attnfuse_ops import autograd, batching, library, ranks, score_mod  # noqa: F401
from attnfuse_ops.activation import activate, deactivate
from attnfuse_ops.after_import import import_after
from attnfuse_ops.arguments import draw_seed
from attnfuse_ops.backends import installed_backends
from attnfuse_ops.cache import KVCache
from attnfuse_ops.drop_in import scaled_dot_product_attention
from attnfuse_ops.flex_drop_in import flex_attention
from attnfuse_ops.functional import attention, explain
from attnfuse_ops.plans import register_backend
from attnfuse_ops.route import explain_call
from attnfuse_ops.running import kernels_in_profile
from attnfuse_ops.schemas import attention_forward
from attnfuse_ops.selection import Explanation, explain_problem
from attnfuse_ops.sparse import SparseMask
from attnfuse_ops.weights import attention_weights

import_after("torch.distributed.tensor", "attnfuse_ops.dtensor")  # (registers sharding rules)
import_after("torch.utils.flop_counter", "attnfuse_ops.flops")

__all__ = [
    "Explanation",
    "KVCache",
    "SparseMask",
    "activate",
    "attention",
    "attention_forward",
    "attention_weights",
    "deactivate",
    "draw_seed",
    "explain",
    "explain_call",
    "explain_problem",
    "flex_attention",
    "installed_backends",
    "kernels_in_profile",
    "register_backend",
    "scaled_dot_product_attention",
]
