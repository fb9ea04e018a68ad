"""Replaces attnfuse's ops with torch's, while a program is retraced to leave this process."""

import contextvars
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from attnfuse_core import Options, Tensors, UnsupportedError
from attnfuse_export import block_masks, for_onnx
from attnfuse_export.torch_private import RetracingMode
from attnfuse_ops.cache.op import STORE_FIELDS, split
from attnfuse_ops.cache.step import plan_step, run_in_stages
from attnfuse_ops.library.kernels import fp8_as_forward
from attnfuse_ops.library.score_mod import index_copies

_IS_DECOMPOSING = contextvars.ContextVar("is_decomposing", default=False)


def decompose(program: ExportedProgram) -> ExportedProgram:
    """A new program with ATen operators alone, which loads where attnfuse is not installed.

    Attention becomes `scaled_dot_product_attention` where that fits, and is spelled out elsewhere.
    Its dynamic shapes stay. Raises `UnsupportedError` for an op that only attnfuse can run.
    """
    if not isinstance(program, ExportedProgram):
        got = type(program).__name__
        raise TypeError(f"program must be the result of torch.export.export, got {got}")
    token = _IS_DECOMPOSING.set(True)
    try:
        plain = program.run_decompositions({})
    finally:
        _IS_DECOMPOSING.reset(token)
    if left := _our_ops_in(plain):
        raise UnsupportedError(
            f"{', '.join(left)} has no form in ATen operators. Build a SparseMask outside the "
            "model, export it for one rank, and decompose it before any run_decompositions."
        )
    return plain


def _our_ops_in(program: ExportedProgram) -> list[str]:
    modules = [x for x in program.graph_module.modules() if isinstance(x, torch.fx.GraphModule)]
    # Functionalising an op that mutates makes it the first argument of another.
    called = [x for m in modules for node in m.graph.nodes for x in (node.target, *node.args[:1])]
    return sorted({x.name() for x in called if getattr(x, "namespace", None) == "attnfuse"})


def _is_for_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def _forward(*inputs: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    from attnfuse_export import in_aten  # It brings sympy, which is slow to import.

    tensors, options = Tensors(*inputs), Options(**settings)
    tensors = block_masks.with_dense_mask(tensors)
    if not _is_for_onnx():
        return in_aten.forward(tensors, options)
    if options.dropout:
        raise UnsupportedError(
            f"ONNX can't draw attnfuse's dropout mask, got dropout={options.dropout}: "
            "export the model in eval mode"
        )
    with for_onnx.OnnxOperators():
        return in_aten.forward(tensors, options)


def _cached(op: Any, *inputs: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    if _is_for_onnx():
        raise UnsupportedError(
            "an ONNX file keeps no state, so it can't hold a KVCache: "
            "make past keys and values inputs and outputs of the model"
        )
    store, slots, new = split(op, inputs)
    options = Options(**settings)._replace(backend="reference")
    plan, new = plan_step(store, slots, new, options, traceable=True)
    return run_in_stages(plan, store, slots, new)


def _rule(
    replacement: Callable[..., Any], mode: Any, op: Any, types: Any, args: Any, kwargs: Any
) -> Any:
    if not (_IS_DECOMPOSING.get() or _is_for_onnx()):
        return mode.__torch_dispatch__(op, types, args, kwargs)
    with mode:
        return replacement(*args, **kwargs)


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    "attnfuse::attention_forward": _forward,
    "attnfuse::attention_fp8": fp8_as_forward,
    "attnfuse::checked_indices": index_copies,
    "attnfuse::sparse_from_blocks": block_masks.as_booleans,
    **{op: functools.partial(_cached, op) for op in STORE_FIELDS},
}
for op, replacement in _REPLACEMENTS.items():
    torch.library.register_torch_dispatch(op, RetracingMode, functools.partial(_rule, replacement))
