"""Calls the forward op, without the dispatcher where it would do nothing but take time.

That time is several times a small attention's own, and a decoding loop pays it in every layer.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnfuse_core import Tensors
from attnfuse_ops import checked
from attnfuse_ops.library import attention_forward, forward_problem

# Dispatch modes, torch.func transforms and tracers each add a key to those that a thread includes.
_ROUTINE_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect).add(
    torch._C.DispatchKey.ADInplaceOrView
)
_OTHER_KEYS = ~_ROUTINE_KEYS.raw_repr()
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def call_forward(tensors: Tensors, settings: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """A call's first trip is always through the op, whose schema checks the arguments' types."""
    unobserved = not torch.compiler.is_compiling() and _is_unobserved(tensors)
    if unobserved and (problem := checked.recall(tensors, settings)):
        return forward_problem(problem, tensors)
    return attention_forward(*tensors, **settings)


def _is_unobserved(tensors: Tensors) -> bool:
    """Whether no autograd, mode, subclass or profiler has a part in the call."""
    if (
        torch._C._dispatch_tls_local_include_set().raw_repr() & _OTHER_KEYS
        or torch._C._is_torch_function_mode_enabled()
        or torch.autograd._profiler_enabled()
        or forward_ad._current_level >= 0
    ):
        return False
    recording = torch.is_grad_enabled()
    for x in tensors.flattened():
        if x is None:
            continue
        if type(x) not in _PLAIN_TYPES or (recording and x.requires_grad) or x.is_neg():
            return False
    return tensors.q.is_cpu or tensors.q.is_cuda
