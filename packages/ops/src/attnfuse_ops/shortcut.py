"""Calls the forward op, without the dispatcher where it would do nothing but take time.

That time is several times a small attention's own, and a decoding loop pays it in every layer.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnfuse_core import Problem, Tensors, check_values
from attnfuse_ops import checked
from attnfuse_ops.arguments import op_settings
from attnfuse_ops.library import attention_forward
from attnfuse_ops.selection import select

# Dispatch modes, torch.func transforms and tracers each add a key to those that a thread includes.
_ROUTINE_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect).add(
    torch._C.DispatchKey.ADInplaceOrView
)
_OTHER_KEYS = ~_ROUTINE_KEYS.raw_repr()
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_PLAIN_SETTINGS = {type(None), bool, int, float, str}

_REPEATS: dict[Hashable, Problem] = {}


def call_forward(tensors: Tensors, settings: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Takes unchecked arguments. A call's first trip is always through the checks and the op."""
    if torch.compiler.is_compiling() or (signature := eager_signature(tensors, settings)) is None:
        return attention_forward(*tensors, **op_settings(tensors, settings))
    if problem := _REPEATS.get(signature):
        if problem.uneven:
            check_values(problem, tensors)
        out, lse = select(problem)[1].forward(problem, tensors)
        return out.contiguous(), lse.contiguous()
    settings = op_settings(tensors, settings)
    outputs = attention_forward(*tensors, **settings)
    if problem := checked.recall(tensors, settings):
        checked.remember(_REPEATS, signature, problem)
    return outputs


def eager_signature(tensors: Tensors, settings: dict[str, Any]) -> Hashable | None:
    """All that checks look at. None if autograd, a mode, a subclass or a profiler has a part."""
    if (
        torch._C._dispatch_tls_local_include_set().raw_repr() & _OTHER_KEYS
        or torch._C._is_torch_function_mode_enabled()
        or torch.autograd._profiler_enabled()
        or forward_ad._current_level >= 0
    ):
        return None
    types = [*map(type, settings.values())]  # or True would pass for 1
    if not _PLAIN_SETTINGS.issuperset(types):
        return None
    signature: list[Hashable] = [*settings, *settings.values(), *types]
    recording = torch.is_grad_enabled()
    for x in tensors.flattened():
        if x is None:
            signature.append(None)
        elif type(x) not in _PLAIN_TYPES or x.is_neg() or (recording and x.requires_grad):
            return None
        else:
            signature += x.shape, x.dtype, x.device
    q = tensors.q
    return tuple(signature) if q is not None and (q.is_cpu or q.is_cuda) else None
