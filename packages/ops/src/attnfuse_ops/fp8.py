"""`attnfuse::attention_fp8`: attention on E4M3 inputs with a scale each, for inference."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import (
    Options,
    Problem,
    Tensors,
    UnsupportedError,
    check_descale,
    check_fp8,
    require,
)
from attnfuse_core.fp8 import dequantized, stand_ins
from attnfuse_ops import library, selection
from attnfuse_ops.autograd import refuse_forward_mode
from attnfuse_ops.checked import describe

attention_fp8 = library.define(
    "attention_fp8", "Tensor descale, ScalarType out_dtype, {call}", "(Tensor, Tensor)"
)


def call_fp8(descale: Any, tensors: Tensors, settings: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """`descale` is as `attention` takes it."""
    device = tensors.q.device
    return attention_fp8(_stacked(descale, device), _out_dtype(device), *tensors, **settings)


def explain_fp8(descale: Any, tensors: Tensors, options: Options) -> selection.Explanation:
    scales, dtype = _stacked(descale, tensors.q.device), _out_dtype(tensors.q.device)
    _refuse_gradients(scales, tensors)
    return explain_fp8_problem(_describe(scales, dtype, tensors, options._asdict()))


def explain_fp8_problem(problem: Problem) -> selection.Explanation:
    explanation = selection.explain_problem(problem)
    if not _is_widened(problem, explanation.backend):
        return explanation
    widened = selection.explain_problem(problem._replace(fp8=False))
    kernel = f"{widened.kernel}, on {problem.dtype} copies"
    return replace(widened, kernel=kernel, refused=explanation.refused)


def _is_widened(problem: Problem, chosen: str) -> bool:
    """Where no kernel reads FP8, a fused one on wider copies still beats the reference."""
    return chosen == "reference" and problem.backend != "reference"


def _out_dtype(device: torch.device) -> torch.dtype:
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return torch.bfloat16


def _stacked(descale: Any, device: torch.device) -> Tensor:
    check_descale(descale, device)
    return torch.stack(
        [
            x.reshape(()).float()
            if isinstance(x, Tensor)
            else torch.full((), x, dtype=torch.float32, device=device)
            for x in descale
        ]
    )


def _describe(
    descale: Tensor, out_dtype: torch.dtype, tensors: Tensors, settings: dict[str, Any]
) -> Problem:
    check_fp8(tensors, descale, out_dtype)
    problem = describe(stand_ins(tensors, out_dtype), settings)
    valid = (descale > 0) & (descale < torch.inf)
    require(valid, "descale must hold positive, finite scales", descale)
    return problem._replace(fp8=True)


def _forward(
    descale: Tensor, out_dtype: torch.dtype, *inputs: Any, **settings: Any
) -> tuple[Tensor, Tensor]:
    tensors = Tensors(*inputs)
    problem = _describe(descale, out_dtype, tensors, settings)
    chosen, _, refused = selection.first_willing(problem)
    if _is_widened(problem, chosen):
        selection.warn_of_copies(out_dtype, refused)
        widened = dequantized(tensors, descale, out_dtype)
        return library.forward_problem(problem._replace(fp8=False), widened)
    out, lse = library.run(problem, "forward_fp8", tensors, descale)
    return out.contiguous(), lse.contiguous()


def _fake(
    descale: Tensor, out_dtype: torch.dtype, *inputs: Any, **settings: Any
) -> tuple[Tensor, Tensor]:
    tensors = Tensors(*inputs)
    check_fp8(tensors, descale, out_dtype)
    return library.forward_fake(*stand_ins(tensors, out_dtype), **settings)


def _refuse_gradients(descale: Tensor, tensors: Tensors) -> None:
    """Autograd would round the gradient of an E4M3 tensor to E4M3, where most of it is zero."""
    named = {"descale": descale, **tensors.differentiable()}
    refuse_forward_mode(named.values())
    if torch.is_grad_enabled() and (wanted := [n for n, x in named.items() if x.requires_grad]):
        raise UnsupportedError(
            f"FP8 attention (descale) has no gradients, but {', '.join(wanted)} requires grad: "
            "use torch.no_grad(), or train on 16-bit q, k and v"
        )


def _autograd(
    descale: Tensor, out_dtype: torch.dtype, *inputs: Any, **settings: Any
) -> tuple[Tensor, Tensor]:
    _refuse_gradients(descale, Tensors(*inputs))
    with torch._C._AutoDispatchBelowAutograd():
        return attention_fp8(descale, out_dtype, *inputs, **settings)


library.LIBRARY.impl("attention_fp8", _forward, "CompositeExplicitAutograd")
library.LIBRARY.impl("attention_fp8", _autograd, "Autograd")
torch.library.register_fake(attention_fp8, _fake, lib=library.LIBRARY)
