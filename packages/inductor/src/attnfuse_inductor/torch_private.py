"""Every private name of torch's that this package uses, and why no public one will do.

This loads sympy and torch's tracing tools, so nothing that `import attnfuse` runs may import it.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch

# Gives an op its Python shape rules, which take symbolic sizes. Some of those in C++ do not.
from torch._dispatch.python import enable_python_dispatcher

# The types of `torch.ops.aten.add.Tensor` and of `torch.ops.aten.add`, which have no other names.
from torch._ops import OpOverload, OpOverloadPacket

# The type of a traced value. Nothing public tells one from a subclass that wraps it.
from torch._subclasses import FakeTensor
from torch.fx import Node

# torch writes symbolic sizes with these. sympy's own are other types, and would not compare equal.
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

__all__ = ["FakeTensor", "FloorDiv", "OpOverload", "OpOverloadPacket", "enable_python_dispatcher"]

# The function of sizes that each of torch's sympy types stands for.
SIZE_FUNCTIONS: dict[type, Callable[[Any, Any], Any]] = {
    FloorDiv: operator.floordiv,
    Mod: operator.mod,
    PythonMod: operator.mod,
    Max: torch.sym_max,
    Min: torch.sym_min,
}

# A cast that always copies. `aten.to` may return its input, so a functional graph can't hold it.
to_copy = torch.ops.aten._to_copy.default

# torch puts the names below into the graphs that we read, so we have no choice of them.

# The modules that public functions, such as `torch.nn.functional.linear`, say that they are from.
MODULES = (
    *("torch._C", "torch._C._linalg", "torch._C._nn", "torch._C._special"),
    "torch._tensor",
)
# What public ops decompose into, and the rewriter's name for each.
SPELLINGS = {
    "_softmax": "softmax",
    "_safe_softmax": "softmax",
    "_to_copy": "cast",
    "_unsafe_view": "reshape",
}
# The inference paths of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`.
ATTENTION_IN_CPP = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")
# Export checks the dtype of each cast's input with this.
ASSERT_METADATA = "_assert_tensor_metadata"
# Dynamo records a `with` block as a call at each end.
SET_GRAD_ENABLED = "_set_grad_enabled"
ENTER_INFERENCE_MODE, EXIT_INFERENCE_MODE = "_enter_inference_mode", "_exit_inference_mode"
ENTER_AUTOCAST, EXIT_AUTOCAST = "_enter_autocast", "_exit_autocast"
# Likewise forward-mode autograd, and each torch.func transform, which puts its own name in front.
ENTER_TRANSFORM = ("_enter_dual_level", "_increment_nesting")
EXIT_TRANSFORM = ("_exit_dual_level", "_decrement_nesting")


def is_aten(op: OpOverloadPacket) -> bool:
    """Only an overload has a public `namespace`."""
    return op._qualified_op_name.startswith("aten::")


def is_mutable(op: OpOverload) -> bool:
    """Whether it writes to an argument. Only its schema says so, and that has no public name."""
    return op._schema.is_mutable


def is_erased(node: Node) -> bool:
    """An erased node still names its graph, and to search that for it takes linear time."""
    return node._erased


def inductor(mode: str | None, options: dict[str, Any] | None) -> Callable[..., Any]:
    """The backend that `torch.compile` makes of these two. Nothing public takes a mode's name."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


def forget_compiled(function: Callable[..., Any]) -> None:
    """`torch.compiler.reset` would throw away all of the user's compiled code too."""
    torch._dynamo.eval_frame.remove_from_cache(function)
