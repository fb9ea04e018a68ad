"""Every private name of torch's that this package uses, and why no public one will do.

This loads sympy and torch's tracing tools, so nothing that `import attnfuse` runs may import it.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from traceback import FrameSummary
from typing import Any
from unittest import mock

import sympy
import torch

# Gives an op its Python shape rules, which take symbolic sizes. Some of those in C++ do not.
from torch._dispatch.python import enable_python_dispatcher

# The types of `torch.ops.aten.add.Tensor` and of `torch.ops.aten.add`, which have no other names.
from torch._ops import OpOverload, OpOverloadPacket

# The type of a traced value. Nothing public tells one from a subclass that wraps it.
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, free_unbacked_symbols

# Flattens arguments and results as export does, with the types that libraries have registered.
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

# torch writes symbolic sizes with these. sympy's own are other types, and would not compare equal.
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

__all__ = ["FakeTensor", "FloorDiv", "OpOverload", "OpOverloadPacket", "enable_python_dispatcher"]
__all__ += ["TreeSpec", "tree_flatten", "tree_unflatten"]

# The function of sizes that each of torch's sympy types stands for.
SIZE_FUNCTIONS: dict[type, Callable[[Any, Any], Any]] = {
    FloorDiv: operator.floordiv,
    Mod: operator.mod,
    PythonMod: operator.mod,
    Max: torch.sym_max,
    Min: torch.sym_min,
}

DIVISIONS = (FloorDiv, Mod, PythonMod)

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
# Two ops that `tokens.rules` has a rule for.
VIEW = "_unsafe_view"
BATCH_NORM_IN_EVAL = "_native_batch_norm_legit_no_training"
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


def arguments_of(node: Node, with_defaults: bool = True) -> dict[str, Any]:
    """A call's arguments by the names in its op's schema, which has no public name."""
    if not isinstance(node.target, OpOverload):
        return {}
    formal = node.target._schema.arguments
    given = dict(zip((x.name for x in formal), node.args, strict=False)) | node.kwargs
    defaults = {x.name: x.default_value for x in formal}
    if with_defaults:
        return defaults | given
    return {name: x for name, x in given.items() if x != defaults[name]}


def guards_on(
    inputs: Sequence[Any],
) -> tuple[Callable[[Sequence[int]], bool], dict[sympy.Basic, str]]:
    """A test of sizes against all that a trace assumed of its inputs, and each assumption's line.

    An exported program keeps only the ranges of its sizes.
    """
    shapes, sizes = inputs[0].fake_mode.shape_env, [size for x in inputs for size in x.shape]
    test = shapes.produce_guards_expression(sizes, ignore_static=False) or "True"
    admits, names = (
        eval(f"lambda L: {test}", dict(SYMPY_INTERP)),
        [f"t{n}" for n in range(len(sizes))],
    )
    guards = {}
    for guard in shapes.guards:
        frame, assumed = guard.sloc.framework_loc, shapes.simplify(guard.expr)
        source = f"{frame.filename}:{frame.lineno}" if isinstance(frame, FrameSummary) else ""
        guards[guard.expr if assumed is sympy.true else assumed] = source
    return (lambda others: admits(dict(zip(names, others, strict=True)))), guards


def depends_on_data(symbol: sympy.Symbol) -> bool:
    return bool(free_unbacked_symbols(symbol))


@contextlib.contextmanager
def transformers_in_python() -> Iterator[None]:
    """Lets export see inside `nn.Transformer`'s modules.

    They compare a mask's values with a causal mask's, only to choose a kernel, and no public switch
    stops that. Their fast path is one opaque op.
    """

    def as_told(mask: Any, is_causal: bool | None = None, size: int | None = None) -> bool:
        return is_causal is True

    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with mock.patch.object(torch.nn.modules.transformer, "_detect_is_causal_mask", as_told):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


# A module's attributes that have no effect on its forward, such as hooks for backward.
IDLE_IN_FORWARD = frozenset(vars(torch.nn.Module())) - {
    *("training", "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
}

# Turns autocast off for every device. A trace has its casts written out.
no_autocast = torch._C._DisableAutocast

# Whether nothing has asked to write to the tensor's storage since `mark_copy_on_write`.
is_copy_on_write: Callable[[torch.Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def mark_copy_on_write(x: torch.Tensor) -> None:
    """The lazy copy is dropped at once, so a later write finds one owner and copies nothing."""
    torch._lazy_clone(x)


def versions_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Each counts the writes to a tensor. Only autograd reads it in public."""
    return [x._version for x in tensors]


# The `torch.compile` that the caller runs under, or None. `torch.compiler.disable` has no inverse.
current_compiler = torch._C._dynamo.eval_frame.get_eval_frame_callback


def call_under(compiler: Any, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    prior = torch._C._dynamo.eval_frame.set_eval_frame(compiler)
    try:
        return function(*arguments)
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(prior)


def count_graph_breaks() -> int:
    return len(torch._dynamo.utils.graph_break_reasons)


def graph_breaks_after(count: int) -> list[str]:
    """In words. Only `torch._dynamo.explain` shows them otherwise, and it drops compiled code."""
    return [_in_words(x) for x in torch._dynamo.utils.graph_break_reasons[count:]]


def break_that_ends(module: GraphModule) -> str | None:
    reason = getattr(module, "compile_subgraph_reason", None)
    return _in_words(reason) if reason is not None and reason.graph_break else None


def _in_words(reason: Any) -> str:
    where = "".join(f" at {x.filename}:{x.lineno}" for x in reason.user_stack[-1:])
    return f"a graph break{where} ({reason.reason.strip().splitlines()[0]})"
