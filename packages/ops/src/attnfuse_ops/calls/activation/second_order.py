"""Second derivatives for a call that runs on one of torch's fused kernels, which have none."""

from typing import Any

import torch
from torch import Tensor

from attnfuse_ops.calls.sdpa_form import Form, copied
from attnfuse_ops.library.route import attend


class TwiceDifferentiable(torch.autograd.Function):
    """Leaves backward to torch's kernel, unless backward is itself being recorded."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, form: Form, *given: Tensor | None) -> Tensor:
        ctx.form = form
        ctx.save_for_backward(*[x if x is None else _as_torch_saves(x) for x in given])
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        is_wanted = ctx.needs_input_grad[2:]
        if not torch.is_grad_enabled():
            return grad_out, None, *[None] * len(is_wanted)
        # One tensor may be q, k and v at once. Each use of it needs a gradient of its own.
        given: list[Any] = [x if x is None else x.view_as(x) for x in ctx.saved_tensors]
        out = ctx.form.result(attend(ctx.form.tensors(*given), ctx.form.options)[0])
        wanted = [x for x, wants in zip(given, is_wanted, strict=True) if wants]
        gradients = iter(torch.autograd.grad(out, wanted, grad_out, create_graph=True))
        return None, None, *[next(gradients) if wants else None for wants in is_wanted]


def _as_torch_saves(x: Tensor) -> Tensor:
    """A boolean mask is converted, and what a GPU's kernel can't read in place is padded."""
    return copied(x) if x.dtype == torch.bool or x.is_inference() else x
