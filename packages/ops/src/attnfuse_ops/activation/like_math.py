"""What callers may do with the result of torch's unfused attention, and a fused kernel forbids.

torch multiplies plain matrices where its own kernels refuse a call, as for dropout on a CPU. Its
callers may then write into the output, or differentiate a gradient, as a gradient penalty does.
"""

from typing import Any

import torch
from torch import Tensor

from attnfuse_core import Backend, Options, Problem, Tensors, Trait
from attnfuse_ops.backends import installed_backends
from attnfuse_ops.route import attend
from attnfuse_ops.selection import Choice


def can_replace_math(problem: Problem, choice: Choice) -> bool:
    drops_alike = not problem.dropout or Trait.DEFINED_DROPOUT in choice.backend.traits
    return drops_alike and _reference() is not None


def like_math(tensors: Tensors, options: Options) -> Tensor:
    """The output of `attend`, with both of those freedoms."""
    out = attend(tensors, options)[0]
    return _LikeMath.apply(out, options, *tensors.flattened())


class _LikeMath(torch.autograd.Function):
    """Leaves backward to the fused kernel, unless backward is itself being recorded."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, options: Options, *inputs: Tensor | None) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(*inputs)
        return out.clone()  # The kernel's backward needs the original.

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        is_wanted = ctx.needs_input_grad[2:]
        if not torch.is_grad_enabled():
            return grad_out, None, *[None] * len(is_wanted)
        # One tensor may be q, k and v at once. Each use of it needs a gradient of its own.
        inputs: list[Any] = [x if x is None else x.view_as(x) for x in ctx.saved_tensors]
        tensors, reference = Tensors.unflattened(inputs), _reference()
        assert reference is not None
        out = reference.forward(Problem.of(tensors, ctx.options), tensors).out
        wanted = [x for x, wants in zip(inputs, is_wanted, strict=True) if wants]
        gradients = iter(
            torch.autograd.grad(out, wanted, grad_out, create_graph=True, materialize_grads=True)
        )
        return None, None, *[next(gradients) if wants else None for wants in is_wanted]


def _reference() -> Backend | None:
    backends = installed_backends().values()
    return next((x for x in backends if Trait.QUADRATIC in x.SUPPORT.traits), None)
