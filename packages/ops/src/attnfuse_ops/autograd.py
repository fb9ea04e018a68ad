"""The ops' derivatives.

These are Autograd kernels rather than `register_autograd` formulas because forward has to learn
which gradients are wanted: a backend that can't give them must not be chosen. Deciding that here,
and not in the caller, keeps it right for an exported program that is trained later.

The functions here record one level of `torch.func` each, and leave the others to the dispatcher.
"""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnfuse_core import Options, Tensors
from attnfuse_core.call import RESULTS
from attnfuse_ops import running, torch_private
from attnfuse_ops._native import wants_gradients
from attnfuse_ops.arguments import op_settings
from attnfuse_ops.dispatch import can_skip_dispatcher
from attnfuse_ops.schemas import LIBRARY, attention_backward, attention_forward
from attnfuse_ops.torch_private import SingleLevelFunction, below_autograd

Forward = Callable[[Tensors, Options], tuple[Tensor, Tensor]]


def recorded(forward: Forward, tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    """Calls `forward`, and records it if a gradient may be asked for."""
    if not wants_gradients(tensors) or not (wanted := _wanted(tensors)):
        return forward(tensors, options)
    options = options._replace(**_settings_for(wanted))
    # Autograd needs to know only these. Each further argument would cost it time.
    return _Attention.apply((forward, tensors, options), *wanted.values())


def training_settings(tensors: Tensors) -> dict[str, Any]:
    """The options that autograd fills in. Empty if no gradient will be asked for."""
    wanted = _wanted(tensors) if torch.is_grad_enabled() else {}
    return _settings_for(wanted) if wanted else {}


def _settings_for(wanted: dict[str, Tensor]) -> dict[str, Any]:
    deterministic = torch.are_deterministic_algorithms_enabled()
    return {"gradients": ",".join(wanted), "deterministic": deterministic}


def _wanted(tensors: Tensors) -> dict[str, Tensor]:
    named = tensors.differentiable()
    return {name: x for name, x in named.items() if getattr(x, "requires_grad", False)}


class _Attention(SingleLevelFunction):
    @staticmethod
    def forward(
        ctx: Any, call: tuple[Forward, Tensors, Options], *_: Tensor
    ) -> tuple[Tensor, Tensor]:
        forward, tensors, options = call
        out, lse = forward(tensors, options)
        ctx.options = options
        ctx.save_for_backward(out, lse, *tensors.flattened())
        ctx.set_materialize_grads(False)
        if not options.return_lse:  # The backend was not asked for this gradient.
            ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
        if grad_out is None and grad_lse is None:
            return (None,) * len(ctx.needs_input_grad)
        saved, options = ctx.saved_tensors, ctx.options
        tensors, (out, lse) = Tensors.unflattened(saved[2:]), saved[:2]
        results = torch.zeros_like(out) if grad_out is None else grad_out, grad_lse, out, lse
        if not torch.is_grad_enabled() and can_skip_dispatcher((results, saved[2:])):
            return None, *running.backward(results, tensors, options)
        return None, *attention_backward(*results, *tensors, **op_settings(tensors, options))


class _NoSecondDerivative(SingleLevelFunction):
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
    return torch_private.is_in_forward_mode() and any(
        x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors
    )


def refuse_forward_mode(tensors: Iterable[Tensor | None]) -> None:
    if any_tangent(tensors):
        raise NotImplementedError("attnfuse attention has no forward-mode derivative")


def _forward(*inputs: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    tensors, options = Tensors(*inputs), Options(**settings)
    refuse_forward_mode(tensors.flattened())
    if not wants_gradients(inputs):
        return _next_kernel(tensors, options)
    with torch_private.allow_single_level_functions():
        return recorded(_next_kernel_and_level, tensors, options)


def _next_kernel(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    with below_autograd():
        return attention_forward(*tensors, **op_settings(tensors, options))


def _next_kernel_and_level(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    with torch_private.for_outer_levels():
        return _next_kernel(tensors, options)


def _backward(*inputs: Any, **settings: Any) -> list[Tensor]:
    results, tensors = inputs[: len(RESULTS)], Tensors(*inputs[len(RESULTS) :])
    sources = [*results, *tensors.differentiable().values()]
    refuse_forward_mode(sources)
    with below_autograd():
        gradients: list[Tensor] = attention_backward(*inputs, **settings)
    if not torch.is_grad_enabled():
        return gradients
    with torch_private.allow_single_level_functions():
        return list(_NoSecondDerivative.apply(gradients, *sources))


LIBRARY.impl("attention_forward", _forward, "Autograd")
LIBRARY.impl("attention_backward", _backward, "Autograd")
