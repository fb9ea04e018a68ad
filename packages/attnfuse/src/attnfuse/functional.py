"""`attention` and `explain`. Dynamo traces the first, so it only packs arguments for the op."""

import inspect
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import Options, Tensors
from attnfuse_ops import Explanation, call_forward, draw_seed, explain_call
from attnfuse_ops.cache import KVCache, call_cached, explain_cached


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: str = "bhsd",
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    align: str = "bottom_right",
    softcap: float | None = None,
    bias: Tensor | None = None,
    alibi: Tensor | None = None,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    q_lens: Tensor | None = None,
    kv_lens: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_kv: int | None = None,
    page_table: Tensor | None = None,
    cache: KVCache | None = None,
    slots: Tensor | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Fused attention, on the fastest backend that takes the call.

    Args:
        q, k, v: Queries, keys and values. k and v may have fewer heads than q, and v another
            head dim.
        layout: "bhsd", "bshd", "sbhd", or "thd" for packed sequences. The output has it too.
        scale: Multiplies q·k. By default 1/sqrt(q's head dim).
        causal: Hides the keys past each query's diagonal.
        window: (left, right): how many keys before and after its diagonal a query sees, both
            inclusive. None on a side is unbounded.
        align: Where the diagonal of `causal`, `window` and `alibi` sits when there are not as
            many queries as keys: "bottom_right" or "top_left".
        softcap: Caps scores to `softcap * tanh(score / softcap)`, before any bias or mask.
        bias: Added to the scores; broadcasts to [B, Hq, Sq, Skv]. -inf hides a key.
        alibi: Slopes, [Hq] or [B, Hq], for a penalty on the distance from the diagonal.
        mask: Boolean, True keeps; broadcasts to [B, Hq, Sq, Skv].
        sinks: [Hq] logits that join the softmax's denominator.
        q_lens, kv_lens: [B] real lengths of right-padded sequences.
        cu_seqlens_q, cu_seqlens_kv: [B + 1] offsets of packed sequences.
        max_seqlen_q, max_seqlen_kv: Bounds on the longest packed sequence. Without them, a call
            on a GPU waits for the device.
        page_table: [B, pages] page numbers, for inference. k and v are then pools of shape
            [pages, Hkv, page size, D] in every layout, and `kv_lens` is required.
        cache: Appends k and v to it, and then attends over all that it holds. Lengths and offsets
            count the new tokens; a mask or a bias spans the cached keys too.
        slots: [B] the cache's sequence that each one of the batch extends. By default its own.
        dropout: The probability of dropping each attention weight.
        return_lse: Also return the log of each softmax denominator.
        backend: Forces a backend, which raises `UnsupportedError` rather than fall back.

    Returns:
        The output, or `(out, lse)`. A query that sees no key gives zeros.
    """
    # Spelled out, because Dynamo in torch 2.11 can't trace `locals()`.
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "layout": layout,
        "scale": scale,
        "causal": causal,
        "window": window,
        "align": align,
        "softcap": softcap,
        "bias": bias,
        "alibi": alibi,
        "mask": mask,
        "sinks": sinks,
        "q_lens": q_lens,
        "kv_lens": kv_lens,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_kv": cu_seqlens_kv,
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_kv": max_seqlen_kv,
        "page_table": page_table,
        "dropout": dropout,
        "return_lse": return_lse,
        "backend": backend,
    }
    tensors, settings = _pack(arguments)
    if dropout:
        tensors = tensors._replace(seed=draw_seed(q.device))
    if cache is None and slots is None:
        out, lse = call_forward(tensors, settings)
    else:
        out, lse = call_cached(cache, slots, tensors, settings)
    return (out, lse) if return_lse else out


def explain(q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Explanation:
    """Says which backend `attention` would use for the same arguments, and why others refuse.

    It computes no attention, and leaves torch's generator as it was.
    """
    cache, slots = arguments.pop("cache", None), arguments.pop("slots", None)
    tensors, settings = _pack(inspect.signature(attention).bind(q, k, v, **arguments).arguments)
    tensors = tensors._replace(seed=torch.empty((), dtype=torch.int64, device=q.device))
    if cache is None and slots is None:
        return explain_call(tensors, Options(**settings))
    return explain_cached(cache, slots, tensors, Options(**settings))


_DEFAULTS = Options._field_defaults
_SIDES = ("window_left", "window_right")
_TENSORS = frozenset({*Tensors._fields, "bias"})


def _pack(arguments: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
    """`attention`'s arguments as the op takes them. Defaults are left out: each costs time."""
    tensors, settings = {}, {}
    for name, x in arguments.items():
        if x is None and name not in ("q", "k", "v"):
            continue
        if name in _TENSORS:
            if not isinstance(x, Tensor):
                raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
            tensors[name] = x
        elif name == "window":
            if not isinstance(x, (tuple, list)) or len(x) != 2:
                raise TypeError(f"window must be a pair (left, right) or None, got {x!r}")
            settings.update({side: n for side, n in zip(_SIDES, x, strict=True) if n is not None})
        elif _DEFAULTS[name] is None or x != _DEFAULTS[name]:
            settings[name] = x
    q, k, v = _autocast(tensors.pop("q"), tensors.pop("k"), tensors.pop("v"))
    biases = [tensors.pop("bias")] if "bias" in tensors else []
    return Tensors(q, k, v, biases, **tensors), settings


def _autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Casts as autocast does for SDPA. A bias is left alone: finfo.min would round to -inf."""
    device = "cpu" if tensors[0].is_cpu else tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(
        x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors
    )
