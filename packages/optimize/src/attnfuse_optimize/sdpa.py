"""The pass for modules that call torch's `scaled_dot_product_attention` themselves."""

from typing import Any

import torch

from attnfuse_ops.calls.activation import LocalActivation
from attnfuse_optimize.bytecode import names_used
from attnfuse_optimize.changes import MethodWrapper
from attnfuse_optimize.survey import Survey

# The last two reach it through code that `names_used` does not follow: torch's, and diffusers'
# table of backends.
_CALLS = {"scaled_dot_product_attention", "multi_head_attention_forward", "dispatch_attention_fn"}
# `nn.TransformerEncoderLayer`'s fast path never calls its `self_attn`.
_CALLS |= {"_transformer_encoder_layer_fwd"}


class Activated(MethodWrapper):
    EFFECT = "its calls of torch's SDPA go to attnfuse"

    def __init__(self) -> None:
        self.activation = LocalActivation()

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # A graph can't hold the switch.
            return self.inner(*args, **kwargs)
        return self.activation.run(self.inner, args, kwargs)

    def undo(self, module: torch.nn.Module) -> None:
        super().undo(module)
        self.activation.close()


def activate_in_callers(survey: Survey) -> None:
    for module in survey.unsettled():
        if _CALLS & names_used(module):
            survey.change(module, Activated(), Activated.EFFECT)
