"""The ops' derivatives.

These are Autograd kernels rather than `register_autograd` formulas because forward has to learn
which gradients are wanted: a backend that can't give them must not be chosen. Deciding that here,
and not in the caller, keeps it right for an exported program that is trained later.

`torch.func` runs an Autograd kernel once for each of its levels, as it does torch's own. The
functions here therefore record one level each, and leave the others to the dispatcher.
"""

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from attnfuse_core import Tensors
from attnfuse_ops.library import (
    LIBRARY,
    attention_backward,
    attention_forward,
    training_settings,
)


class _Attention(_SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, settings: dict[str, Any], *flat: Any) -> tuple[Tensor, Tensor]:
        # Autograd turned both modes off for this level, but those below need them.
        with (
            torch.enable_grad(),
            forward_ad._set_fwd_grad_enabled(True),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            out, lse = attention_forward(*Tensors.unflattened(flat), **settings)
        ctx.settings = settings
        ctx.save_for_backward(out, lse, *flat)
        ctx.set_materialize_grads(False)
        if not settings.get("return_lse"):  # The backend was not asked for this gradient.
            ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
        out, lse, *flat = ctx.saved_tensors
        tensors = Tensors.unflattened(flat)
        if grad_out is None:
            grad_out = torch.zeros_like(out)
        results = attention_backward(grad_out, grad_lse, out, lse, *tensors, **ctx.settings)
        gradients = dict(zip(ctx.settings["gradients"].split(","), results, strict=True))
        names = [*Tensors._fields, *(f"bias{index}" for index in range(len(tensors.biases)))]
        return None, *map(gradients.get, names)


class _NoSecondDerivative(_SingleLevelFunction):
    """Passes gradients through, and raises if anyone differentiates them."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        return tuple(gradients)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        refuse_second_derivative()


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError("attnfuse attention has no second derivative")


def any_tangent(tensors: Iterable[Tensor | None]) -> bool:
    return forward_ad._current_level >= 0 and any(
        x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors
    )


def refuse_forward_mode(tensors: Iterable[Tensor | None]) -> None:
    if any_tangent(tensors):
        raise NotImplementedError("attnfuse attention has no forward-mode derivative")


def _record(function: Any, *arguments: Any) -> Any:
    with enable_single_level_autograd_function():
        return function.apply(*arguments)


def _forward(*inputs: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    tensors = Tensors(*inputs)
    if forward_ad._current_level >= 0:
        refuse_forward_mode(tensors.differentiable().values())
    if torch._C._any_requires_grad(*inputs) and (training := training_settings(tensors)):
        # Autograd does not look inside lists.
        return _record(_Attention, settings | training, *tensors.flattened())
    with torch._C._AutoDispatchBelowAutograd():
        return attention_forward(*inputs, **settings)


def _backward(*inputs: Any, **settings: Any) -> list[Tensor]:
    sources = [*inputs[:4], *Tensors(*inputs[4:]).differentiable().values()]
    refuse_forward_mode(sources)
    with torch._C._AutoDispatchBelowAutograd():
        gradients: list[Tensor] = attention_backward(*inputs, **settings)
    if not torch.is_grad_enabled():
        return gradients
    return list(_record(_NoSecondDerivative, gradients, *sources))


LIBRARY.impl("attention_forward", _forward, "Autograd")
LIBRARY.impl("attention_backward", _backward, "Autograd")
