"""Puts flash-attn's arguments in the terms of `attention`, and its results in flash-attn's."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import Trait
from attnfuse_core.call import ruling_out
from attnfuse_ops import attention, installed_backends
from attnfuse_ops.library import route
from attnfuse_ops.runtime.arguments import check_is_tensor, pack

Window = Sequence[int]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None,
    causal: bool,
    window_size: Window,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_lse: bool,
    deterministic: bool = False,
    **more: Any,
) -> Any:
    """`more` goes to `attention` as it is. Returns the output, or that and `lse`."""
    check_is_tensor("q", q)
    if alibi_slopes is not None:
        check_is_tensor("alibi_slopes", alibi_slopes)
    run = _with_op_arguments if "kv_starts" in more or "batch_invariant" in more else attention
    with _keeping_dtypes(q.device.type):
        results = run(
            q,
            k,
            v,
            scale=softmax_scale,
            causal=causal,
            window=window_of(window_size),
            softcap=None if softcap <= 0 else softcap,
            alibi=None if alibi_slopes is None else alibi_slopes.detach(),
            return_lse=return_lse,
            backend=_repeatable_backends(q, k, v) if deterministic else None,
            **more,
        )
    if not return_lse:
        return results
    # In flash-attn no gradient passes through lse, and that of a query with no key is +inf.
    out, lse = results[0], results[1].detach()
    return out, lse.masked_fill(lse == -torch.inf, torch.inf)


def window_of(window_size: Window) -> tuple[int | None, int | None]:
    """A negative side is unbounded."""
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), got {window_size}")
    left, right = window_size
    return None if left < 0 else left, None if right < 0 else right


def check_shape(name: str, x: Tensor, axes: str, **sizes: int) -> None:
    """`axes` names them, as in "batch, seqlen". Some have their sizes given."""
    check_is_tensor(name, x)
    names = axes.split(", ")
    if x.dim() != len(names) or any(x.shape[names.index(n)] != sizes[n] for n in sizes):
        known = "".join([f", {axis} = {size}" for axis, size in sizes.items()])
        raise ValueError(f"{name} must have shape ({axes}){known}, got {tuple(x.shape)}")


def _with_op_arguments(q: Tensor, k: Tensor, v: Tensor, **call: Any) -> Any:
    """`attention`, with arguments that only the op takes."""
    out, lse = route.attend(*pack({"q": q, "k": k, "v": v, **call}))
    return (out, lse) if call["return_lse"] else out


def _keeping_dtypes(device: str) -> contextlib.AbstractContextManager[Any]:
    """flash-attn ignores autocast, which would also copy a whole cache."""
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return contextlib.nullcontext()


def _repeatable_backends(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    """Rules out those whose gradients vary from run to run. Forward always repeats."""
    trains = torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in (q, k, v))
    if not trains or q.is_cpu or torch.are_deterministic_algorithms_enabled():
        return None
    backends = installed_backends().items()
    return ruling_out([name for name, x in backends if Trait.UNORDERED_SUMS in x.SUPPORT.traits])
