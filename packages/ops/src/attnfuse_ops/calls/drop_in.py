"""A drop-in for torch's `scaled_dot_product_attention`."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.nn.functional import scaled_dot_product_attention as torchs

from attnfuse_ops.calls import nested
from attnfuse_ops.calls.activation.decision import ForTorch, fused_on_gpu
from attnfuse_ops.calls.activation.torch_private import sdp_flags
from attnfuse_ops.calls.sdpa_form import Form, form_of, typed_settings
from attnfuse_ops.library.route import attend
from attnfuse_ops.library.schemas import LIBRARY, define
from attnfuse_ops.runtime.arguments import autocast
from attnfuse_ops.runtime.memo import DECLINED, Entry, enter
from attnfuse_ops.torch_private import (
    is_any_autocast_enabled,
    is_in_torch_func,
)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A drop-in for `torch.nn.functional.scaled_dot_product_attention`.

    It keeps torch's conventions where `attention` has others: the axes before the last two
    broadcast, causal masking starts at the top left, autocast casts a float mask too, and bad
    input raises RuntimeError. Dropout drops other elements than torch's would.

    The output and the gradients have torch's strides. Nested tensors run as packed sequences, and
    take no `attn_mask`. On a GPU, a call that torch can fuse runs on torch's kernel.

    Args:
        query, key, value: [..., L, E], [..., S, E] and [..., S, Ev]. They may all be nested.
        attn_mask: Broadcasts to [..., L, S]: boolean, where True keeps, or added to the scores.
            Or a causal bias from `torch.nn.attention.bias`.
        dropout_p: The probability of dropping each attention weight.
        is_causal: Query i sees keys 0 to i. Not with `attn_mask`.
        scale: Multiplies query·key. By default 1/sqrt(E).
        enable_gqa: Lets key and value have fewer heads than query, on the third axis from last.

    Returns:
        [..., L, Ev].
    """
    call = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    if not is_dynamo_compiling() and (outputs := enter(_bind_uncast, call)) is not None:
        return outputs[0]
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    is_nested = query.is_nested or key.is_nested or value.is_nested
    if is_nested:
        nested.check(query, key, value, attn_mask)
        q, k, v = autocast(*[nested.flattened(x) for x in (query, key, value)])
    else:
        q, k, v = autocast(query, key, value)

    align = "top_left"
    if attn_mask is not None:
        if not isinstance(attn_mask, Tensor):
            raise TypeError(f"attn_mask must be a tensor or None, got {type(attn_mask).__name__}")
        # Importing the class would import Dynamo. With `is_causal`, it is refused as any mask is.
        if type(attn_mask).__name__ == "CausalBias" and not is_causal:
            attn_mask, is_causal, align = None, True, _alignment(attn_mask, q, k)
        else:
            (attn_mask,) = autocast(attn_mask)

    settings = dropout_p, is_causal, scale, enable_gqa, align
    if not is_nested:
        return _dense(q, k, v, attn_mask, *settings)
    form = form_of(q, k, v, attn_mask, *settings)
    tensors, options = form.inputs(q, k, v, attn_mask), form.options
    if nested.has_ragged_tokens(query):
        out = attend(*nested.packed(tensors, options, query, key, value))[0]
        out = out.transpose(0, 1).unflatten(0, tensors.q.shape[:2])
    else:
        out = attend(tensors, options)[0]
    return nested.like(query, form.result(out))


def _dense(*call: Any) -> Tensor:
    """Takes the arguments of `form_of`."""
    if not is_dynamo_compiling() and (outputs := enter(_bind, call)) is not None:
        return outputs[0]
    if torch.jit.is_tracing():
        return _traceable(*call[:4], *typed_settings(*call[4:8]), call[8])
    form = form_of(*call)
    if way := _left_to_torch(form, call):
        return way.run(torchs, call[:4], typed_settings(*call[4:8]))[0]
    return form.run(*call[:4])[0]


def _left_to_torch(form: Form, call: tuple[Any, ...]) -> ForTorch | None:
    """On a GPU, a call that torch fuses stays on the kernel that torch picks, as when activated."""
    q = call[0]
    if not q.is_cuda or form.options.align != "top_left" or is_exporting():
        return None
    if not is_dynamo_compiling():
        return fused_on_gpu(call[:4], typed_settings(*call[4:8]))
    is_fused = form.is_fused and q.shape[-1] % 8 == 0 and call[2].shape[-1] % 8 == 0
    return ForTorch("Dynamo can't ask torch") if is_fused and not is_in_torch_func() else None


def _bind(*call: Any) -> Entry:
    given = call[:3] if call[3] is None else call[:4]
    if not all(isinstance(x, Tensor) for x in given) or any(
        isinstance(x, Tensor) for x in call[4:]
    ):
        return DECLINED
    form = form_of(*call)
    if way := _left_to_torch(form, call):
        return Entry((way.run, torchs, call[:4], typed_settings(*call[4:8])), lengths=[])
    entry = form.bind(*call[:4])
    # On a GPU, torch may have a fused kernel for other lengths, or once its switches are back on.
    is_final = entry.is_final and all(sdp_flags())
    return entry._replace(lengths=[], is_final=is_final) if call[0].is_cuda else entry


def _bind_uncast(*call: Any) -> Entry:
    return DECLINED if is_any_autocast_enabled() else _bind(*call)


# `torch.jit.trace` would keep the example's shapes and grad mode. An op looks at each call afresh.
_traceable = define(
    "scaled_dot_product_attention",
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, bool is_causal, "
    "float? scale, bool enable_gqa, str align",
    "Tensor",
)
LIBRARY.impl(_traceable, _dense, "CompositeImplicitAutograd")


def _alignment(bias: Any, q: Tensor, k: Tensor) -> str:
    """Where one of torch's causal biases puts its diagonal."""
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return "top_left"
    expected = (*q.shape[-2:-1], *k.shape[-2:-1])
    if (lengths := (bias.seq_len_q, bias.seq_len_kv)) != expected:
        raise RuntimeError(f"attn_mask must be for lengths {expected}, got {lengths}")
    return "bottom_right"
