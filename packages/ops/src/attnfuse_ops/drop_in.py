"""torch's `scaled_dot_product_attention`, reshaped into a call of `attention`."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import Options, Tensors, UnsupportedError
from attnfuse_core.symbols import can_broadcast, certainly
from attnfuse_ops.arguments import as_type, autocast, draw_seed
from attnfuse_ops.route import attend

# By whether heads lie inside tokens, and then by how many of the two the batch lies inside.
_ORDERS = {False: ("bhsd", "hbsd", "hsbd"), True: ("bshd", "sbhd", "shbd")}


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

    Args:
        query, key, value: [..., L, E], [..., S, E] and [..., S, Ev].
        attn_mask: Broadcasts to [..., L, S]: boolean, where True keeps, or added to the scores.
            Or a causal bias from `torch.nn.attention.bias`.
        dropout_p: The probability of dropping each attention weight.
        is_causal: Query i sees keys 0 to i. Not with `attn_mask`.
        scale: Multiplies query·key. By default 1/sqrt(E).
        enable_gqa: Lets key and value have fewer heads than query, on the third axis from last.

    Returns:
        [..., L, Ev].
    """
    if type(dropout_p) is not float:  # torch takes `dropout_p=training and p`.
        dropout_p = 0.0 if dropout_p is False else as_type("dropout_p", dropout_p, float)
    if type(is_causal) is not bool or type(enable_gqa) is not bool:
        is_causal = as_type("is_causal", is_causal, bool)
        enable_gqa = as_type("enable_gqa", enable_gqa, bool)
    if not 0 <= dropout_p <= 1:
        raise RuntimeError(f"dropout_p must lie between 0 and 1, got {dropout_p}")
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
        if x.is_nested:
            raise UnsupportedError(f"{name} is nested: use attnfuse.attention with layout='thd'")
    q, k, v = autocast(query, key, value)

    # Of the axes before the last two, the last stands for heads and the others for the batch.
    outer = None
    if not _is_bhsd(q, k, v, enable_gqa):
        _check_qkv(q, k, v, enable_gqa)
        outer = _outer_shape(q, k, v, enable_gqa)
        q, k, v = _as_bhsd(q, k, v, outer)

    tensors, align = Tensors(q, k, v, []), "top_left"
    if attn_mask is not None:
        if is_causal:
            raise RuntimeError("Explicit attn_mask should not be set when is_causal=True")
        scores = (*(q.shape[:2] if outer is None else outer), q.shape[2], k.shape[2])
        if type(attn_mask).__name__ == "CausalBias":  # Importing the class would import Dynamo.
            is_causal, align = True, _alignment(attn_mask, scores)
        elif (term := _score_term(attn_mask, q, scores)).dtype == torch.bool:
            tensors = Tensors(q, k, v, [], mask=term)
        else:
            tensors = Tensors(q, k, v, [term])
    orders = _memory_orders(tensors, dropout_p) if outer is None else (None, None)
    options = Options(
        scale=scale, causal=is_causal, align=align, out_order=orders[0], gradient_order=orders[1]
    )
    if 0 < dropout_p < 1:
        tensors = tensors._replace(seed=draw_seed(q.device))
        options = options._replace(dropout=dropout_p)

    out = attend(tensors, options)[0]
    out = out * 0 if dropout_p == 1 else out
    return out if outer is None else out.view(*outer, *out.shape[2:])


def _is_bhsd(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> bool:
    """Whether they are valid, and as `attention` takes them. Nearly all are, so it must be fast."""
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if not len(q_shape) == len(k_shape) == len(v_shape) == 4:
        return False
    (batch, heads, _, head_dim), (k_batch, kv_heads, kv_len, k_head_dim) = q_shape, k_shape
    differ = (
        (batch != k_batch) | (batch != v_shape[0]) | (kv_heads != v_shape[1])
        | (kv_len != v_shape[2]) | (head_dim != k_head_dim)
    )  # fmt: skip
    return (
        not certainly(differ)
        and (heads == kv_heads or (enable_gqa and kv_heads != 0 and heads % kv_heads == 0))
        and (dtype := q.dtype) == k.dtype == v.dtype
        and dtype.is_floating_point
        and ((q.is_cpu and k.is_cpu and v.is_cpu) or q.device == k.device == v.device)
    )


def _memory_orders(tensors: Tensors, dropout: float) -> tuple[str | None, str | None]:
    """Those in which torch returns the output and the gradients. Its callers `view` them."""
    q, k, v = tensors[:3]
    batch_step, head_step, token_step, dim_step = q.stride()
    if dim_step != 1:
        return None, None
    if q.is_cpu:  # For these, torch falls back on plain matrix products.
        term = tensors.biases[0] if tensors.biases else tensors.mask
        is_odd = term is not None and (term.dim() not in (2, 4) or term.requires_grad)
        if is_odd or dropout or v.shape[3] != q.shape[3] or k.stride(3) != 1 or v.stride(3) != 1:
            return None, None
    # The output is laid out like q. An axis that q is expanded along keeps its usual place.
    orders = _ORDERS[certainly((head_step < token_step) & (head_step != 0))]
    moves = batch_step != 0
    order = orders[
        certainly((batch_step < head_step) & moves) + certainly((batch_step < token_step) & moves)
    ]
    return order, "bshd" if q.is_cpu else order


def _as_bhsd(q: Tensor, k: Tensor, v: Tensor, outer: tuple[int, ...]) -> tuple[Tensor, ...]:
    batch, heads = outer[:-1], outer[-1] if outer else 1
    q, k, v = (_as_4d(x, batch) for x in (q, k, v))
    if certainly(k.shape[1] != v.shape[1]):
        k, v = _with_heads(k, heads), _with_heads(v, heads)
    return _with_heads(q, heads), k, v


def _check_qkv(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> None:
    least = 3 if enable_gqa else 2
    if q.dtype != k.dtype or q.dtype != v.dtype or not q.is_floating_point():
        rule, got = "have the same floating-point dtype", f"{q.dtype}, {k.dtype} and {v.dtype}"
    elif q.device != k.device or q.device != v.device:
        rule, got = "be on the same device", f"{q.device}, {k.device} and {v.device}"
    elif min(q.dim(), k.dim(), v.dim()) < least:
        rule, got = f"be at least {least} dimensional", _shapes(q, k, v)
    elif certainly(q.shape[-1] != k.shape[-1]) or certainly(k.shape[-2] != v.shape[-2]):
        rule, got = "be [..., L, E], [..., S, E] and [..., S, Ev]", _shapes(q, k, v)
    else:
        return
    raise RuntimeError(f"Expected query, key, and value to {rule}, got {got}")


def _outer_shape(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The result's shape, less its last two axes."""
    shapes = [tuple(x.shape)[:-2] for x in (q, k, v)]
    if enable_gqa:
        heads = q.shape[-3]
        if any(n != heads and (n == 0 or heads % n != 0) for n in (k.shape[-3], v.shape[-3])):
            raise RuntimeError(
                "Number of heads in key and value must divide the number of heads in query, "
                f"got {_shapes(q, k, v)}"
            )
        shapes = [(*shape[:-1], heads) for shape in shapes]
    if shapes[0] == shapes[1] and shapes[0] == shapes[2]:
        return shapes[0]
    for a, b in itertools.combinations(shapes, 2):
        if any(m != n and m != 1 and n != 1 for m, n in zip(a[::-1], b[::-1], strict=False)):
            raise RuntimeError(
                "The size of each axis of query, key, and value but the last two must match "
                f"or be 1, unless enable_gqa covers it, got {_shapes(q, k, v)}"
            )
    return tuple(torch.broadcast_shapes(*shapes))


def _alignment(bias: Any, scores: tuple[int, ...]) -> str:
    """Where one of torch's causal biases puts its diagonal."""
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return "top_left"
    if (lengths := (bias.seq_len_q, bias.seq_len_kv)) != scores[-2:]:
        raise RuntimeError(f"attn_mask must be for lengths {scores[-2:]}, got {lengths}")
    return "bottom_right"


def _score_term(mask: Any, q: Tensor, scores: tuple[int, ...]) -> Tensor:
    """`attn_mask` as a mask or a bias of `attention`."""
    if not isinstance(mask, Tensor):
        raise TypeError(f"attn_mask must be a tensor or None, got {type(mask).__name__}")
    (mask,) = autocast(mask)
    if mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise RuntimeError(
            f"Expected attn_mask dtype to be bool, float32 or query's {q.dtype}, got {mask.dtype}"
        )
    if mask.device != q.device:
        raise RuntimeError(f"attn_mask must be on query's device, {q.device}, got {mask.device}")
    sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.dim() > len(scores) or not all(can_broadcast(n, full) for n, full in sizes):
        raise RuntimeError(f"attn_mask must broadcast to {scores}, got {tuple(mask.shape)}")
    if len(scores) > 4 and mask.dim() > 3:
        shared = all(certainly(n == 1) for n in mask.shape[:-3])
        mask = mask.flatten(0, -4) if shared else _as_4d(mask, scores[:-3])
    return mask


def _as_4d(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    """Broadcasts the axes before the last three to `batch`, and makes one axis of them."""
    if len(batch) == 1 and x.dim() == 4 and certainly(x.shape[0] == batch[0]):
        return x
    inner = (1, *x.shape)[-3:]
    return x.expand(*batch, *inner).reshape(math.prod(batch), *inner)


def _with_heads(x: Tensor, heads: int) -> Tensor:
    if certainly(x.shape[1] == heads):
        return x
    if x.shape[1] == 1:
        return x.expand(-1, heads, -1, -1)
    return x.repeat_interleave(heads // x.shape[1], dim=1)


def _shapes(*tensors: Tensor) -> str:
    return "shapes " + ", ".join(str(tuple(x.shape)) for x in tensors)
