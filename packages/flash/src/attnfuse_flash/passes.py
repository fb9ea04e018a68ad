"""Attention's two passes as separate calls, from which libraries build ring attention."""

import sys
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import Trait, UnsupportedError, as_bhsd, from_bhsd, lse_dtype
from attnfuse_flash.conventions import (
    Scores,
    attend,
    backends_for,
    check_like,
    keeping_dtypes,
    keywords_of,
)
from attnfuse_flash.packing import Batch
from attnfuse_ops import draw_seed
from attnfuse_ops.library import route
from attnfuse_ops.library.schemas import attention_backward
from attnfuse_ops.runtime.arguments import check_is_tensor, op_settings, pack

Buffers = tuple[Tensor | None, Tensor | None, Tensor | None]


def forward(
    q: Tensor, k: Tensor, v: Tensor, batch: Batch, scores: Scores, dropout_p: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, `lse`, an empty tensor for the weights, and the `rng_state` for `backward`."""
    check_is_tensor("q", q)
    rng_state = torch.zeros(2, dtype=torch.int64, device=q.device)
    if dropout_p:
        rng_state[0] = draw_seed(q.device)
    call = batch.call | _dropping(dropout_p, rng_state)
    call["backend"] = backends_for(_needed_for(dropout_p))
    with torch.no_grad():
        out, lse = attend(q, batch.keys("k", k), batch.keys("v", v), *scores, True, **call)
    return out, lse, q.new_empty(0), rng_state


@torch.no_grad()
def backward(
    results: tuple[Tensor, Tensor, Tensor],
    inputs: tuple[Tensor, Tensor, Tensor],
    buffers: Buffers,
    batch: Batch,
    scores: Scores,
    deterministic: bool,
    dropout_p: float = 0.0,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Writes the gradients of q, k and v into the buffers, and returns each row's dout · out.

    `results` are dout, out and lse. In a ring the last two cover more keys than these, and not
    every kernel's backward takes that. So this runs the block again, and differentiates its merge.
    """
    (dout, out, lse), (q, k, v), layout = results, inputs, batch.call["layout"]
    for name, x in zip("qkv", inputs, strict=True):
        check_is_tensor(name, x)
    for name, x, buffer in zip("qkv", inputs, buffers, strict=True):
        if buffer is not None:
            check_like(f"d{name}", buffer, x.shape)
    _refuse_float32_in_a_ring(q.dtype)

    call = batch.call | keywords_of(*scores) | _dropping(dropout_p, rng_state)
    call |= {"q": batch.queries(q), "k": batch.keys("k", k), "v": batch.keys("v", v)}
    call |= {"return_lse": True, "gradients": "q,k,v"}
    call["deterministic"] = torch.are_deterministic_algorithms_enabled()
    call["backend"] = backends_for(_needed_for(dropout_p), q if deterministic else None)
    with keeping_dtypes(q.device.type):
        tensors, options = pack(call)
        own_out, own_lse = route.attend(tensors, options)
        check_like("dout", dout, own_out.shape)
        check_like("out", out, own_out.shape)
        check_like("softmax_lse", lse, own_lse.shape)
        dots = _dot(dout, out, layout)
        dout, out, lse = batch.queries(dout), batch.queries(out), batch.queries(lse, -1)

        # The block's share of each row's softmax. A row that sees no key here has none.
        has_keys = own_lse != -torch.inf
        share = _by_token((own_lse - lse).exp(), layout)
        grad_out = (dout * share).where(_by_token(has_keys, layout), 0).to(own_out.dtype)
        # Subtracting first keeps the bits that two large, nearly equal sums would lose.
        grad_lse = _dot(grad_out, own_out.to(own_lse.dtype) - out, layout).where(has_keys, 0)
        dq, dk, dv = attention_backward(
            grad_out, grad_lse, own_out, own_lse, *tensors, **op_settings(tensors, options)
        )
    gradients = batch.restored_queries(dq), batch.restored_keys(dk), batch.restored_keys(dv)
    for buffer, gradient in zip(buffers, gradients, strict=True):
        if buffer is not None:
            buffer.copy_(gradient)
    return dots


def _dropping(dropout_p: float, rng_state: Tensor | None) -> dict[str, Any]:
    if not dropout_p:
        return {}
    if rng_state is None:
        raise ValueError(f"dropout_p={dropout_p} needs the rng_state that forward gave, got None")
    return {"dropout": dropout_p, "seed": rng_state[0]}


def _needed_for(dropout_p: float) -> Trait | None:
    """The passes may choose different backends, which must then drop the same elements."""
    return Trait.DEFINED_DROPOUT if dropout_p else None


def _dot(a: Tensor, b: Tensor, layout: str) -> Tensor:
    """Of each row, in the shape of lse."""
    dots = as_bhsd(a.to(lse_dtype(a.dtype)) * b, layout).sum(dim=-1)
    return dots[0] if layout == "thd" else dots


def _by_token(x: Tensor, layout: str) -> Tensor:
    """From the shape of lse to one that broadcasts over out."""
    return from_bhsd((x[None] if layout == "thd" else x)[..., None], layout)


def _refuse_float32_in_a_ring(dtype: torch.dtype) -> None:
    """That library copies a buffer with `.to(torch.float32)`, and has us write it again."""
    if dtype == torch.float32 and "ring_flash_attn" in sys.modules:
        raise UnsupportedError(
            "ring-flash-attn would overwrite its own sums of gradients in float32, which "
            "flash-attn refuses too. Use bfloat16, or attnfuse's context_parallel_attention"
        )
