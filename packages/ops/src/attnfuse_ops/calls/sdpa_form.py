"""Checks a call of torch's SDPA, and reshapes it into one of `attention`."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting

from attnfuse_core import Options, Tensors
from attnfuse_core.symbols import can_broadcast, certainly
from attnfuse_ops.library.autograd import bind
from attnfuse_ops.library.route import attend
from attnfuse_ops.runtime.arguments import as_type, draw_seed
from attnfuse_ops.runtime.memo import Entry
from attnfuse_ops.torch_private import (
    FUSES_ONE_KV_HEAD,
    FUSES_THREE_AXES,
    is_in_torch_func,
    is_traced,
    untracked_view,
)

# By whether heads lie inside tokens, and then by how many of the two the batch lies inside.
_ORDERS = {False: ("bhsd", "hbsd", "hsbd"), True: ("bshd", "sbhd", "shbd")}


class Form(NamedTuple):
    """How a checked call of SDPA is put to `attention`. It holds no tensor, so it can be kept.

    Callers may edit any tensor that torch would not save for backward, or make it in inference
    mode. torch's fused kernels save all but a boolean mask, and its plain matrix products save
    nothing that a caller can count on. Our backward needs them all, so it gets copies of those.
    """

    options: Options
    # The result's shape less its last two axes, or None if q, k and v need no reshaping. The last
    # of these axes stands for heads, and the others for the batch.
    outer: tuple[int, ...] | None
    drops_all: bool
    is_fused: bool  # whether torch would surely use a fused kernel
    is_recorded: bool  # by autograd

    def run(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor]:
        """The result comes first in a tuple, as it does from a backend."""
        return (self.result(attend(self.inputs(q, k, v, mask), self.options)[0]),)

    def bind(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Entry:
        """`run`, for `enter`. Most calls need no more than `attention` does, at any length."""
        has_copies = self.is_recorded and (
            not self.is_fused or (mask is not None and mask.dtype == torch.bool)
        )
        if self.outer is not None or self.drops_all or self.options.dropout or has_copies:
            return Entry((self.run, q, k, v, mask), lengths=[])
        return bind(self.tensors(q, k, v, mask), self.options)

    def tensors(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensors:
        if (outer := self.outer) is not None:
            q, k, v = _as_bhsd(q, k, v, outer)
            if mask is not None and len(outer) > 2 and mask.dim() > 3:
                shared = all(certainly(n == 1) for n in mask.shape[:-3])
                mask = mask.flatten(0, -4) if shared else _as_4d(mask, outer[:-1])
        if mask is None:
            return Tensors(q, k, v, [])
        return (
            Tensors(q, k, v, [], mask=mask)
            if mask.dtype == torch.bool
            else Tensors(q, k, v, [mask])
        )

    def inputs(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensors:
        """`tensors` for a call that will run: with the copies, and dropout's seed."""
        if self.is_recorded:
            if not self.is_fused:
                q, k, v = copied(q), copied(k), copied(v)
            if mask is not None and (mask.dtype == torch.bool or not self.is_fused):
                mask = copied(mask)
        tensors = self.tensors(q, k, v, mask)
        return tensors._replace(seed=draw_seed(q.device)) if self.options.dropout else tensors

    def result(self, out: Tensor) -> Tensor:
        """It is a view only where torch's would be: autograd limits what may be done to one."""
        out = out * 0 if self.drops_all else out
        if self.outer is None:
            return out.clone() if self.is_recorded and not self.is_fused else out
        shape = (*self.outer, *out.shape[-2:])
        if self.is_recorded:
            return out.view(shape) if self.is_fused else out.view(shape).clone()
        return out.view(shape) if is_compiling() else untracked_view(out, shape)


def copied(x: Tensor) -> Tensor:
    """A copy that is still expanded wherever x is, unless each element may need a gradient."""
    is_expanded = [certainly(stride == 0) for stride in x.stride()]
    if any(is_expanded) and not (x.requires_grad or is_in_torch_func()):
        compact = x[tuple([slice(1 if each else None) for each in is_expanded])]
        return _clone(compact).expand(x.shape)
    return _clone(x)


def _clone(x: Tensor) -> Tensor:
    if not (is_dynamo_compiling() or is_traced(x)) or is_exporting():
        return x.clone()
    # Inductor would drop a clone, and save the original. It makes one pass of these two steps.
    return ~(~x) if x.dtype == torch.bool else x.neg().neg()


def form_of(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    align: str = "top_left",
    is_fused: bool | None = None,
) -> Form:
    """Checks SDPA's arguments, once autocast is done with them and none is nested.

    `is_fused` is for a caller that has asked torch. Otherwise it follows from the arguments.
    """
    dropout_p, is_causal, scale, enable_gqa = typed_settings(
        dropout_p, is_causal, scale, enable_gqa
    )
    if not 0 <= dropout_p <= 1:
        raise RuntimeError(f"dropout_p must lie between 0 and 1, got {dropout_p}")
    outer = None
    if not _is_bhsd(q, k, v, enable_gqa):
        _check_qkv(q, k, v, enable_gqa)
        outer = _outer_shape(q, k, v, enable_gqa)
    if mask is not None:
        if is_causal:
            raise RuntimeError("Explicit attn_mask should not be set when is_causal=True")
        _check_mask(mask, q, (*(q.shape[:2] if outer is None else outer), q.shape[-2], k.shape[-2]))

    out_order = gradient_order = None
    is_certain = is_fused is not None or q.is_cpu
    if is_fused is None:
        has_fused_shapes = outer is None or _has_fused_shapes(q, k, v, enable_gqa)
        is_fused = has_fused_shapes and _torch_would_fuse(q, k, v, mask, dropout_p)
    if is_fused:
        out_order = _memory_order(q)
        gradient_order = "bshd" if q.is_cpu else out_order
        # Of a GPU's kernels, only some on some GPUs take grouped heads in float32 or with a mask.
        if not is_certain and q.shape[-3] != k.shape[-3]:
            is_fused = mask is None and q.dtype != torch.float32
    options = Options(
        scale=scale,
        causal=is_causal,
        align=align,
        dropout=dropout_p if dropout_p < 1 else 0.0,
        out_order=out_order,
        gradient_order=gradient_order,
    )
    # Under `vmap`, a tensor does not show that it requires grad.
    is_recorded = torch.is_grad_enabled() and (
        any(x is not None and x.requires_grad for x in (q, k, v, mask)) or is_in_torch_func()
    )
    return Form(options, outer, dropout_p == 1, is_fused, is_recorded)


def typed_settings(
    dropout_p: Any, is_causal: Any, scale: Any, enable_gqa: Any
) -> tuple[float, bool, float | None, bool]:
    return (
        0.0 if dropout_p is False else as_type("dropout_p", dropout_p, float),  # `training and p`
        as_type("is_causal", is_causal, bool),
        None if scale is None else as_type("scale", scale, float),
        as_type("enable_gqa", enable_gqa, bool),
    )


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


def _has_fused_shapes(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> bool:
    """Whether torch's fused kernels take valid shapes that are not `_is_bhsd`."""
    if not q.dim() == k.dim() == v.dim() or q.dim() not in ((3, 4) if FUSES_THREE_AXES else (4,)):
        return False
    if certainly(k.shape[-3] != v.shape[-3]):
        return False
    if q.dim() == 4 and certainly((q.shape[0] != k.shape[0]) | (q.shape[0] != v.shape[0])):
        return False
    kv_heads = k.shape[-3]
    return enable_gqa or q.shape[-3] == kv_heads or (FUSES_ONE_KV_HEAD and kv_heads == 1)


def _torch_would_fuse(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> bool:
    """If not, torch falls back on plain matrix products, whose output is contiguous."""
    if q.stride()[-1] != 1:
        return False
    if not q.is_cpu:
        return q.dtype != torch.float64
    if mask is not None and (mask.requires_grad or (q.dim() == 4 and mask.dim() not in (2, 4))):
        return False
    return not dropout and v.shape[-1] == q.shape[-1] and k.stride()[-1] == v.stride()[-1] == 1


def _memory_order(q: Tensor) -> str:
    """torch's fused kernels lay their output out like q, and its callers `view` it."""
    batch_step, head_step, token_step, _ = (0, *q.stride())[-4:]
    # An axis that q is expanded along keeps its usual place, and the others move around it.
    moves = batch_step != 0
    is_inside_tokens = certainly((batch_step < token_step) & moves)
    if certainly(head_step == 0):
        return "shbd" if is_inside_tokens else "bhsd"
    orders = _ORDERS[certainly(head_step < token_step)]
    return orders[certainly((batch_step < head_step) & moves) + is_inside_tokens]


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


def _check_mask(mask: Tensor, q: Tensor, scores: tuple[int, ...]) -> None:
    if mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise RuntimeError(
            f"Expected attn_mask dtype to be bool, float32 or query's {q.dtype}, got {mask.dtype}"
        )
    if mask.device != q.device:
        raise RuntimeError(f"attn_mask must be on query's device, {q.device}, got {mask.device}")
    sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.dim() > len(scores) or not all(can_broadcast(n, full) for n, full in sizes):
        raise RuntimeError(f"attn_mask must broadcast to {scores}, got {tuple(mask.shape)}")


def _as_4d(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    """Broadcasts the axes before the last three to `batch`, and makes one axis of them."""
    if len(batch) == 1 and x.dim() == 4 and certainly(x.shape[0] == batch[0]):
        return x
    if not batch and x.dim() == 3:
        return x.unsqueeze(0)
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
