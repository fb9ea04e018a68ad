"""Puts flash-attn's arguments in the terms of `attention`, and its results in flash-attn's."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import Trait
from attnfuse_core.call import ruling_out
from attnfuse_core.validation import check_integers
from attnfuse_ops import attention, installed_backends
from attnfuse_ops.library import route
from attnfuse_ops.masks.tracing import with_program
from attnfuse_ops.runtime.arguments import check_is_tensor, pack

Window = Sequence[int]
Scores = tuple[float | None, bool, Window, float, Tensor | None]
"""`softmax_scale`, `causal`, `window_size`, `softcap` and `alibi_slopes`."""

_OP_ARGUMENTS = ("kv_starts", "batch_invariant", "seed")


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
    lse_of_no_keys: float = torch.inf,
    **more: Any,
) -> Any:
    """`more` goes to `attention` as it is. Returns the output, or that and `lse`."""
    check_is_tensor("q", q)
    call = keywords_of(softmax_scale, causal, window_size, softcap, alibi_slopes)
    trains = torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in (q, k, v))
    call["backend"] = backends_for(None, q) if deterministic and trains else None
    run = _with_op_arguments if any(name in more for name in _OP_ARGUMENTS) else attention
    with keeping_dtypes(q.device.type):
        results = run(q, k, v, return_lse=return_lse, **call | more)
    if not return_lse:
        return results
    out, lse = results[0], results[1].detach()  # In flash-attn no gradient passes through lse.
    return out, lse.masked_fill(lse == -torch.inf, lse_of_no_keys)


def keywords_of(
    softmax_scale: float | None,
    causal: bool,
    window_size: Window,
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    if alibi_slopes is not None:
        check_is_tensor("alibi_slopes", alibi_slopes)
    return {
        "scale": softmax_scale,
        "causal": causal,
        "window": window_of(window_size),
        "softcap": None if softcap <= 0 else softcap,
        "alibi": None if alibi_slopes is None else alibi_slopes.detach(),
    }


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


def check_integer_shape(name: str, x: Tensor, axes: str, **sizes: int) -> None:
    check_shape(name, x, axes, **sizes)
    check_integers(name, x)


def check_like(name: str, x: Tensor, shape: Sequence[int]) -> None:
    check_is_tensor(name, x)
    if tuple(x.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(x.shape)}")


def pool_of(name: str, cache: Tensor) -> Tensor:
    """A view with the axes of attnfuse's pages."""
    check_shape(name, cache, "rows or blocks, tokens, nheads_k, headdim")
    return cache.transpose(1, 2)


def split_qkv(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """Views of q, k and v. Autograd lets these be edited in place, unlike those of `unbind`."""
    check_is_tensor("qkv", qkv)
    if qkv.dim() != 4:
        check_shape("qkv", qkv, "batch, seqlen, parts, nheads, headdim", parts=3)
        return qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2]
    heads = qkv.shape[2]
    if num_heads_q is None or not 0 < num_heads_q < heads or (heads - num_heads_q) % 2:
        raise ValueError(
            f"num_heads_q must leave k and v equal shares of qkv's {heads} heads, got {num_heads_q}"
        )
    values = (heads + num_heads_q) // 2
    return qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:values], qkv[:, :, values:]


def _with_op_arguments(q: Tensor, k: Tensor, v: Tensor, **call: Any) -> Any:
    """`attention`, with arguments that only the op takes."""
    packed = pack({"q": q, "k": k, "v": v, **call})
    out, lse = route.attend(*(with_program(*packed) if "score_mod" in call else packed))
    return (out, lse) if call["return_lse"] else out


def keeping_dtypes(device: str) -> contextlib.AbstractContextManager[Any]:
    """flash-attn ignores autocast, which would also copy a whole cache."""
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return contextlib.nullcontext()


def backends_for(needed: Trait | None, repeated: Tensor | None = None) -> str | None:
    """Rules out those that lack a trait, or would vary a tensor's gradient from run to run."""
    is_repeatable = repeated is None or repeated.is_cpu
    is_repeatable = is_repeatable or torch.are_deterministic_algorithms_enabled()
    traits = {name: x.SUPPORT.traits for name, x in installed_backends().items()}
    lacking = [name for name, x in traits.items() if needed is not None and needed not in x]
    varying = [name for name, x in traits.items() if Trait.UNORDERED_SUMS in x]
    return ruling_out(lacking + [x for x in varying if not is_repeatable and x not in lacking])
