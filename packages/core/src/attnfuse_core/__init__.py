"""What every attnfuse package shares: how a call is described, checked and handed to a backend."""

from attnfuse_core.backend import Backend, Priority, Support, hooks_of, refusals_of
from attnfuse_core.call import Gradients, Options, Outputs, ScoreMod, Tensors
from attnfuse_core.contents import require
from attnfuse_core.errors import FallbackWarning, OutOfPagesError, UnsupportedError
from attnfuse_core.features import Feature, Trait
from attnfuse_core.gpu import Gpu, gpu_of
from attnfuse_core.layout import as_bhsd, empty_outputs, from_bhsd, kv_layout, lse_dtype
from attnfuse_core.problem import Problem, ScoreTerm
from attnfuse_core.validation import check_call, check_descale, check_outputs
from attnfuse_core.values import check_values

__all__ = [
    "Backend",
    "FallbackWarning",
    "Feature",
    "Gpu",
    "Gradients",
    "Options",
    "OutOfPagesError",
    "Outputs",
    "Priority",
    "Problem",
    "ScoreMod",
    "ScoreTerm",
    "Support",
    "Tensors",
    "Trait",
    "UnsupportedError",
    "as_bhsd",
    "check_call",
    "check_descale",
    "check_outputs",
    "check_values",
    "empty_outputs",
    "from_bhsd",
    "gpu_of",
    "hooks_of",
    "kv_layout",
    "lse_dtype",
    "refusals_of",
    "require",
]
