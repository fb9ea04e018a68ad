"""`attention`, its ops, and the choice of a backend behind them. Importing this registers them."""

from attnfuse_ops import stored  # noqa: F401
from attnfuse_ops.cache import KVCache
from attnfuse_ops.calls.activation import activate, deactivate
from attnfuse_ops.calls.drop_in import scaled_dot_product_attention
from attnfuse_ops.calls.flex_drop_in import flex_attention
from attnfuse_ops.calls.functional import attention, explain
from attnfuse_ops.calls.weights import attention_weights

# Each registers ops or their rules, which a stored program may need before any call is made.
from attnfuse_ops.library import (
    autograd,  # noqa: F401
    batching,  # noqa: F401
    kernels,  # noqa: F401
    ranks,  # noqa: F401
    score_mod,  # noqa: F401
)
from attnfuse_ops.library.after_import import import_after
from attnfuse_ops.library.route import explain_call
from attnfuse_ops.library.schemas import attention_forward
from attnfuse_ops.masks.sparse import SparseMask
from attnfuse_ops.runtime.arguments import draw_seed
from attnfuse_ops.runtime.backends import installed_backends
from attnfuse_ops.runtime.plans import register_backend
from attnfuse_ops.runtime.running import kernels_in_profile
from attnfuse_ops.runtime.selection import Explanation, explain_problem
from attnfuse_ops.torch_private import INDUCTORS_CUSTOM_CALLS

# The first two import their namesakes in `library`, which have the rules for the other ops.
import_after("torch.distributed.tensor", "attnfuse_ops.cache.dtensor")
import_after("torch.utils.flop_counter", "attnfuse_ops.cache.flops")
import_after(INDUCTORS_CUSTOM_CALLS, "attnfuse_ops.calls.compiled")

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
