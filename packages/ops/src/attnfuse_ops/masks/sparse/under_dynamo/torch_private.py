"""Dynamo's private names. Importing them takes a second, so only compiled code does."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import config
from torch._dynamo.decorators import DynamoConfigPatchProxy
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import get_current_node
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch.overrides import TorchFunctionMode

from attnfuse_ops.masks.sparse.recording import with_zeros_for_scalars
from attnfuse_ops.torch_private import run_while_tracing

# Dynamo fails if two subgraphs read one symbolic float, as two layers would.
_CONSTANT_FLOATS = DynamoConfigPatchProxy(config.patch(specialize_float=True))
_ENTERED = contextlib.ExitStack()  # Dynamo traces on one thread at a time.


def call_as_graph(wrap: Callable[..., Any], function: Callable[[], Any]) -> Any:
    """Has Dynamo trace `function`, and leaves `wrap(graph)` to run in its place, outside Dynamo."""

    def body() -> Any:
        if not torch.compiler.is_dynamo_compiling():  # The graph broke, so this runs as it is.
            return function()
        _enter_zero_indices()
        with _CONSTANT_FLOATS:
            result = function()
        _leave_zero_indices()
        return result

    return dynamo_bypassing_wrapper(wrap, body)


class _ZeroScalarIndices(TorchFunctionMode):
    """`x[i]` asks a 0-dim index for its value, which Dynamo lacks when it works out a node's shape.

    Dynamo enters such a mode for FlexAttention too. Traced code can't, inside a checkpoint.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and get_current_node() is not None:
            args = args[0], with_zeros_for_scalars(args[1])
        return func(*args, **(kwargs or {}))


@run_while_tracing
def _enter_zero_indices() -> None:
    _ENTERED.enter_context(_ZeroScalarIndices())
    InstructionTranslator.current_tx().output.add_cleanup_hook(_ENTERED.close)  # if tracing fails


@run_while_tracing
def _leave_zero_indices() -> None:
    _ENTERED.close()
